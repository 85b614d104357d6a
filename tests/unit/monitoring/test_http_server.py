"""The endpoints run in a process of their own, so that its threads and memory can be counted."""

import http.client
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from connector.monitoring.http_server import CONNECTIONS_MAX
from connector.sandbox.processes import free_port
from tests.support.waiting import DEADLINE_S, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SERVER = """
import sys
from connector.monitoring import http_server

def answer(path):
    return 200, "text/plain", LARGE if path == "/large" else path.encode()

LARGE = b"x" * (16 << 20)
http_server.CONNECTION_S_MAX = float(sys.argv[2])
http_server.serve("127.0.0.1", int(sys.argv[1]), answer)
print(flush=True)
sys.stdin.read()
"""
UNFINISHED = b"GET /healthz HTTP/1.1\r\nHost: here\r\n"


class Server:
    def __init__(self, pid, port, stack):
        self._process = Path(f"/proc/{pid}")
        self._port = port
        self._stack = stack

    def connect(self):
        return self._stack.enter_context(socket.create_connection(("127.0.0.1", self._port), DEADLINE_S))

    def get(self, path):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=DEADLINE_S)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read()

    def figure(self, name):
        lines = (self._process / "status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))

    def open_files(self):
        return len(list((self._process / "fd").iterdir()))


@contextmanager
def running(connection_s=DEADLINE_S * 2):
    port = free_port()
    command = [sys.executable, "-c", SERVER, str(port), str(connection_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process, ExitStack() as stack:
        assert process.stdout.readline()
        yield Server(process.pid, port, stack)


def test_headers_that_never_end_take_neither_memory_nor_threads():
    with running() as server:
        memory_kb = server.figure("VmHWM")
        for _ in range(30):
            with suppress(ConnectionError):
                server.connect().sendall(UNFINISHED + (b"A: " + b"a" * 60_000 + b"\r\n") * 99)
        assert server.get("/healthz") == b"/healthz"
        assert server.figure("Threads") == 2
        assert server.figure("VmHWM") - memory_kb < 10_000


def test_a_probe_is_answered_while_too_many_slow_clients_hang_on():
    with running() as server:
        files = server.open_files()
        for _ in range(3 * CONNECTIONS_MAX):
            server.connect().sendall(UNFINISHED)
        assert server.get("/healthz?verbose") == b"/healthz"
        assert server.open_files() - files <= CONNECTIONS_MAX
        assert server.figure("Threads") == 2


def test_clients_that_do_not_read_share_one_body_and_hold_up_nobody():
    with running() as server:
        memory_kb = server.figure("VmHWM")
        for _ in range(10):
            server.connect().sendall(b"GET /large HTTP/1.0\r\n\r\n")
        assert len(server.get("/large")) == 16 << 20
        assert server.figure("VmHWM") - memory_kb < 10_000


def test_a_connection_ends_in_time_whether_it_is_silent_or_trickles():
    def is_closed(connection):
        try:
            connection.send(b"a")
        except ConnectionError:
            return True
        return False

    with running(connection_s=0.3) as server:
        assert server.connect().recv(1) == b""
        trickling = server.connect()
        trickling.sendall(UNFINISHED)
        wait_for(lambda: is_closed(trickling), "the server to close the connection")


def test_each_request_gets_the_status_that_http_has_for_it():
    statuses = {
        b"GET /healthz HTTP/1.0\r\n\r\n": b"200",
        b"GET /healthz HTTP/1.0\n\n": b"200",
        b"POST /healthz HTTP/1.0\r\nContent-Length: 1\r\n\r\na": b"501",
        b"HEAD /healthz HTTP/1.0\r\n\r\n": b"501",
        b"\x16\x03\x01 the start of TLS": b"400",
        b"GET /\xff HTTP/1.0\r\n\r\n": b"400",
        UNFINISHED + b"A: " + b"a" * 40_000: b"431",
    }
    with running() as server:
        for request, status in statuses.items():
            connection = server.connect()
            connection.sendall(request)
            assert connection.recv(4096).split()[1] == status
