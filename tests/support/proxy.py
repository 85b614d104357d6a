"""A loopback proxy that can cut, delay or swallow traffic."""

import contextlib
import math
import socket
import threading
import time


class Link:
    """One client's connection, and ours to the server for it."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.allowance = math.inf  # bytes from the server, after which nothing passes either way
        self.asked = {}  # for a proxy that matches answers to requests

    def cut(self):
        for each in (self.client, self.server):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self.delay_s = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.links = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def swallow(self, after_bytes=0):
        """Each connection that is open now passes this much more from the server, and then nothing either way."""
        for link in (links := self.links.copy()):
            link.allowance = after_bytes
        return links

    def cut(self, links=None):
        for link in self.links.copy() if links is None else links:
            link.cut()
            self.links.discard(link)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    link = Link(client, socket.create_connection(("127.0.0.1", self.target_port)))
                except OSError:
                    client.close()
                    continue
                self.links.add(link)
                for from_server in (False, True):
                    threading.Thread(target=self._carry, args=(link, from_server), daemon=True).start()

    def _read(self, source):
        return source.recv(65536)

    def _from_client(self, link, data):
        return data

    def _from_server(self, link, data):
        return data

    def _carry(self, link, from_server):
        source, sink = (link.server, link.client) if from_server else (link.client, link.server)
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := self._read(source):
                if self.delay_s:
                    time.sleep(self.delay_s)
                if link.allowance > 0 and from_server:
                    data = self._from_server(link, data)[: min(link.allowance, 1 << 30)]
                    link.allowance -= len(data)
                    sink.sendall(data)
                elif link.allowance > 0:
                    sink.sendall(self._from_client(link, data))
        if link.allowance > 0:
            self.cut([link])


class Pooler(Proxy):
    """Drops the wish for replication from a start-up message, as some poolers do, and keeps what clients say."""

    sent = b""

    def _from_client(self, link, data):
        self.sent += data
        if (wish := b"replication\0database\0") not in data:
            return data
        return (len(data) - len(wish)).to_bytes(4) + data[4:].replace(wish, b"")
