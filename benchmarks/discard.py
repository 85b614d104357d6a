"""The ceiling: reads the stream's socket, looks at nothing, and prints how many seconds its second half took."""

import socket
import sys
import time
from bisect import bisect_left

import psycopg

ENDED_AFTER_S = 1.5
KEEPALIVES_BYTES_MAX = 200


def discard(dsn: str, name: str, buffer_bytes: int, sleep_s: float) -> float:
    connection = psycopg.connect(dsn, replication="database", autocommit=True, options="-c wal_sender_timeout=0")
    stream = socket.fromfd(connection.pgconn.socket, socket.AF_INET, socket.SOCK_STREAM)
    if buffer_bytes:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
    options = f"proto_version '2', publication_names '{name}'"
    connection.pgconn.send_query(f"START_REPLICATION SLOT {name} LOGICAL 0/0 ({options})".encode())
    room = bytearray(1 << 20)
    totals, times = [0], [time.monotonic()]
    while len(totals) == 1 or time.monotonic() - times[-1] < ENDED_AFTER_S:
        try:
            if (size := stream.recv_into(room, 0, socket.MSG_DONTWAIT)) > KEEPALIVES_BYTES_MAX:
                totals.append(totals[-1] + size)
                times.append(time.monotonic())
            if size < buffer_bytes / 4:
                time.sleep(sleep_s)
        except BlockingIOError:
            time.sleep(sleep_s)
    return times[-1] - times[bisect_left(totals, totals[-1] / 2)]


if __name__ == "__main__":
    print(discard(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])))
