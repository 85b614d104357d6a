"""Ends a sandbox's processes and removes its folder once the owner is gone, however it went.

Runs as a script. Standard input carries `PID SIGNAL` for each process started, and `PID 0` for each
that has ended. The input closes when the owner exits or is killed.
"""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

PATIENCE_S = 3


def send(pid: int, number: int) -> bool:
    try:
        os.killpg(pid, number)
    except OSError:
        return False
    return True


def main(folder: str) -> None:
    signals: dict[int, int] = {}
    for line in sys.stdin:
        pid, number = map(int, line.split())
        signals[pid] = number
    running = [pid for pid, number in signals.items() if number and send(pid, number)]
    deadline = time.monotonic() + PATIENCE_S
    while running and time.monotonic() < deadline:
        time.sleep(0.02)
        # SIGCONT both probes a process and lets a frozen one act on its signal.
        running = [pid for pid in running if send(pid, signal.SIGCONT)]
    for pid in running:
        send(pid, signal.SIGKILL)
    # The owner's threads may still be writing a server's files, until they find the folder gone.
    deadline = time.monotonic() + PATIENCE_S
    while Path(folder).exists() and time.monotonic() < deadline:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
