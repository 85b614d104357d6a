"""A loopback proxy that can swallow traffic without closing anything."""

import contextlib
import math
import socket
import threading


class Proxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        self._allowances = []
        threading.Thread(target=self._accept, daemon=True).start()

    def swallow(self, after_bytes=0):
        """Each connection that is open now passes this much more from the server, and then nothing either way."""
        for allowance in self._allowances:
            allowance[0] = after_bytes

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                self._allowances.append(allowance := [math.inf])
                for ends in ((client, server, allowance, False), (server, client, allowance, True)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _from_client(self, data):
        return data

    def _carry(self, source, sink, allowance, counted):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if allowance[0] > 0:
                    passed = data[: min(len(data), allowance[0])] if counted else self._from_client(data)
                    allowance[0] -= len(passed) if counted else 0
                    sink.sendall(passed)
        if allowance[0] > 0:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)


class Pooler(Proxy):
    """Drops the wish for replication from a start-up message, as some poolers do, and keeps what clients say."""

    sent = b""

    def _from_client(self, data):
        self.sent += data
        if (wish := b"replication\0database\0") not in data:
            return data
        return (len(data) - len(wish)).to_bytes(4) + data[4:].replace(wish, b"")
