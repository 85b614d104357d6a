import socket

import pytest

from connector.postgres import receive_buffer


def size_of(connection):
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)


@pytest.mark.parametrize(("near_us", "is_set"), [(10**6, True), (0, False)])
def test_it_is_small_only_if_the_round_trip_is_short(monkeypatch, near_us, is_set):
    monkeypatch.setattr(receive_buffer, "NEAR_US", near_us)
    monkeypatch.setattr(receive_buffer, "SMALL_BYTES", 5000)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        before = size_of(client)
        receive_buffer.shrink_if_near(client.fileno())
        assert size_of(client) == (2 * 5000 if is_set else before)  # the kernel doubles it for its own records


def test_a_unix_socket_keeps_its_size_and_shows_what_waits():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        before = size_of(ours)
        receive_buffer.shrink_if_near(ours.fileno())
        theirs.sendall(b"12345")
        assert (size_of(ours), receive_buffer.waiting_bytes(ours.fileno())) == (before, 5)
