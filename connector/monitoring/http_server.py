"""A small HTTP server whose memory and threads do not depend on what its clients do.

One thread serves all connections, and never waits for any of them. Each connection gets one answer, and has a limit
on its bytes and its time. When there are too many, the oldest is closed: a probe sends its request at once, so it
is answered however many idle connections there are.

Shown by tests/unit/monitoring/test_http_server.py.
"""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus

import h11

log = logging.getLogger(__name__)

CONNECTIONS_MAX = 128
REQUEST_BYTES_MAX = 32 << 10
CONNECTION_S_MAX = 10.0

Answer = tuple[int, str, bytes]  # the status code, the content type and the body


@dataclass
class _Client:
    deadline: float
    http: h11.Connection = field(
        default_factory=lambda: h11.Connection(h11.SERVER, max_incomplete_event_size=REQUEST_BYTES_MAX)
    )
    received_bytes: int = 0
    is_answered: bool = False
    unsent: list[memoryview] = field(default_factory=list)


def serve(host: str, port: int, answer: Callable[[str], Answer]) -> None:
    """Answers each GET by its path, until the process ends. Raises OSError if it cannot listen."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    threading.Thread(target=_Server(listener, answer).run, name="http", daemon=True).start()


class _Server:
    def __init__(self, listener: socket.socket, answer: Callable[[str], Answer]) -> None:
        self._listener = listener
        self._answer = answer
        self._clients: dict[socket.socket, _Client] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, listener)

    def run(self) -> None:
        while True:
            for key, _ in self._selector.select(self._close_overdue()):
                if key.data is self._listener:
                    self._accept()
                elif key.data in self._clients:
                    self._serve(key.data)

    def _close_overdue(self) -> float | None:
        """Returns the seconds until the next deadline."""
        while self._clients:
            connection, client = next(iter(self._clients.items()))
            seconds_left = client.deadline - time.monotonic()
            if seconds_left > 0:
                return seconds_left
            self._close(connection)
        return None

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            time.sleep(0.1)  # out of file descriptors: the listener stays ready, and the loop would spin
            return
        if len(self._clients) >= CONNECTIONS_MAX:
            self._close(next(iter(self._clients)))
        connection.setblocking(False)
        self._clients[connection] = _Client(time.monotonic() + CONNECTION_S_MAX)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _serve(self, connection: socket.socket) -> None:
        client = self._clients[connection]
        try:
            if client.unsent:
                self._send(connection, client)
            else:
                self._receive(connection, client)
        except BlockingIOError:
            pass
        except OSError:  # a client that disconnects is not worth a log line
            self._close(connection)
        except Exception:
            log.exception("An HTTP request failed. This is a bug in Walferry; please report it")
            self._close(connection)

    def _receive(self, connection: socket.socket, client: _Client) -> None:
        data = connection.recv(4096)
        client.received_bytes += len(data)
        # Some input is read even after the answer: closing on unread input would reset the connection, and the
        # client would lose the answer.
        if not data or client.received_bytes > 2 * REQUEST_BYTES_MAX:
            self._close(connection)
        elif not client.is_answered and (answer := self._answer_if_complete(client.http, data)):
            client.is_answered = True
            client.unsent = _serialized(client.http, answer)
            self._selector.modify(connection, selectors.EVENT_WRITE, connection)

    def _answer_if_complete(self, http: h11.Connection, data: bytes) -> Answer | None:
        http.receive_data(data)
        try:
            request = http.next_event()
        except h11.RemoteProtocolError as error:
            return error.error_status_hint, "text/plain", b""
        if not isinstance(request, h11.Request):
            return None
        if request.method != b"GET":
            return HTTPStatus.NOT_IMPLEMENTED, "text/plain", b""
        return self._answer(request.target.decode().partition("?")[0])

    def _send(self, connection: socket.socket, client: _Client) -> None:
        sent = connection.send(client.unsent[0])
        client.unsent[0] = client.unsent[0][sent:]
        client.unsent = [part for part in client.unsent if part]
        if not client.unsent:
            connection.shutdown(socket.SHUT_WR)
            self._selector.modify(connection, selectors.EVENT_READ, connection)

    def _close(self, connection: socket.socket) -> None:
        del self._clients[connection]
        self._selector.unregister(connection)
        connection.close()


def _serialized(http: h11.Connection, answer: Answer) -> list[memoryview]:
    """The body is not copied, so slow clients can share one."""
    code, content_type, body = answer
    headers = [("Content-Type", content_type), ("Content-Length", str(len(body))), ("Connection", "close")]
    head = http.send(h11.Response(status_code=code, reason=HTTPStatus(code).phrase, headers=headers))
    return [memoryview(head), memoryview(body)]
