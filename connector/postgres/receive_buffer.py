"""The kernel's receive buffer of the replication connection.

The walsender calls `send` for each message. While our buffer is full, such a call only appends to the server's own
buffer, which takes half the time. So a small buffer, and a pause whenever a backlog only trickles in, make the server
faster. But no more than one buffer can come in each round trip, so it is small only for a server that is very near.

Shown by tests/unit/postgres/test_receive_buffer.py, and by the benchmarks.
"""

import fcntl
import os
import socket
import struct
import sys
import termios

SMALL_BYTES = 128 << 10  # with less than two of loopback's 64 kB segments, the sender can stall on a timer
NEAR_US = 50  # as on the same machine, where that buffer still carries 2 GB a second

_SHORTEST_ROUND_TRIP_US = struct.Struct("=148xI")  # tcpi_min_rtt in Linux's tcp_info


def shrink_if_near(descriptor: int) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        if 0 < _round_trip_us(connection) <= NEAR_US:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_BYTES)


def waiting_bytes(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def _round_trip_us(connection: socket.socket) -> int:
    """0 if it is not known."""
    if sys.platform != "linux" or connection.family == socket.AF_UNIX:
        return 0
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SHORTEST_ROUND_TRIP_US.size)
    return int(_SHORTEST_ROUND_TRIP_US.unpack(info.ljust(_SHORTEST_ROUND_TRIP_US.size, b"\0"))[0])
