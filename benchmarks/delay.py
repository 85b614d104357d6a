"""A loopback proxy that delays each direction by half a round trip: delay.py MS PORT:TARGET_PORT..."""

import select
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress

LOOPBACK = "127.0.0.1"
READ_BYTES = 1 << 20
IN_FLIGHT_BYTES = 4 << 20  # as a TCP window would allow


def carry(source: socket.socket, sink: socket.socket, delay_s: float) -> None:
    in_flight: deque[tuple[float, bytes]] = deque()
    size_bytes, has_ended = 0, False
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while in_flight or not has_ended:
            timeout_s = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
            sources = [] if has_ended or size_bytes >= IN_FLIGHT_BYTES else [source]
            if select.select(sources, [], [], timeout_s)[0]:
                data = source.recv(READ_BYTES)
                in_flight.append((time.monotonic() + delay_s, data))
                size_bytes += len(data)
                has_ended = not data
                if len(in_flight) > 2:  # a stream of small messages would otherwise cost more here than in its reader
                    time.sleep(delay_s / 4)
            while in_flight and in_flight[0][0] <= time.monotonic():
                data = in_flight.popleft()[1]
                sink.sendall(data)
                size_bytes -= len(data)
    for each in (source, sink):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def serve(port: int, target_port: int, delay_s: float) -> None:
    with socket.create_server((LOOPBACK, port)) as listener:
        print("listening", flush=True)
        while True:
            client, _ = listener.accept()
            with suppress(OSError):
                server = socket.create_connection((LOOPBACK, target_port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=carry, args=(*ends, delay_s), daemon=True).start()


if __name__ == "__main__":
    for pair in sys.argv[2:]:
        threading.Thread(target=serve, args=(*map(int, pair.split(":")), float(sys.argv[1]) / 2000)).start()
