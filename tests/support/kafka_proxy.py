"""Proxies before a Kafka cluster. They know just enough of the protocol to strike in the middle of a commit."""

import contextlib
import socket
import threading

from tests.support.proxy import Proxy

PRODUCE, FETCH, LIST_OFFSETS, METADATA, FIND_COORDINATOR, DELETE_RECORDS = 0, 1, 2, 3, 10, 21
INIT_PRODUCER_ID, END_TXN = 22, 26


def read_frame(source):
    head = source.recv(4, socket.MSG_WAITALL)
    body = source.recv(int.from_bytes(head), socket.MSG_WAITALL) if len(head) == 4 else b""
    return head + body if body and len(body) == int.from_bytes(head) else b""


class Stray:
    """A request to commit that is held back on its connection, while its client is cut off and sends another."""

    def __init__(self, link, request):
        link.allowance = 0
        self._server, self._request = link.server, request
        self.answered, self.error_code = threading.Event(), None
        with contextlib.suppress(OSError):
            link.client.shutdown(socket.SHUT_RDWR)

    def release(self):
        with contextlib.suppress(OSError):
            self._server.sendall(self._request)


class _BrokerProxy(Proxy):
    def __init__(self, port, cluster):
        self._cluster, self._strays = cluster, {}
        super().__init__(port)

    def _read(self, source):
        frame = read_frame(source)
        if frame and (stray := self._strays.pop(source, None)):
            stray.error_code = int.from_bytes(frame[12:14])  # after the size, the correlation id and the throttle
            stray.answered.set()
        return frame

    def _from_client(self, link, request):
        api = int.from_bytes(request[4:6])
        link.asked[request[8:12]] = api
        if api == END_TXN and (how := self._cluster.take_strike()):
            return self._strike(link, request, how)
        return self._cluster.on_request(api, request)

    def _strike(self, link, request, how):
        if how == "delay the request":
            self._cluster.stray = self._strays[link.server] = Stray(link, request)
        elif how == "lose the request":
            link.cut()
        elif how == "lose the answer":
            link.allowance = 0
            link.client.shutdown(socket.SHUT_RDWR)
            return request
        else:
            link.allowance = 0
            self._cluster.swallowed.add(link)
            return request if how == "swallow the answer" else b""
        return b""

    def _from_server(self, link, answer):
        """Clients connect to where the broker says that it is. A former leader also names the new one."""
        if link.asked.pop(answer[4:8], None) in (METADATA, FIND_COORDINATOR, PRODUCE, FETCH):
            for proxy in self._cluster.proxies:
                real, ours = (b"127.0.0.1" + port.to_bytes(4) for port in (proxy.target_port, proxy.port))
                answer = answer.replace(real, ours)
        return answer


class KafkaProxy:
    STRIKES = ("delay the request", "lose the request", "lose the answer", "swallow the request", "swallow the answer")

    def __init__(self, ports):
        self.proxies = [_BrokerProxy(port, self) for port in ports]
        self.address = ",".join(f"127.0.0.1:{proxy.port}" for proxy in self.proxies)
        self.on_request = lambda api, request: request
        self.stray = self.struck = self._planned = None
        self.swallowed = set()

    def strike_next_commit(self, how):
        self.stray, self.struck, self._planned = None, None, how

    def take_strike(self):
        how, self._planned = self._planned, None
        self.struck = how or self.struck
        return how

    def close(self):
        for proxy in self.proxies:
            proxy.close()
