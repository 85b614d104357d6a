"""The kernel's counts of what a process has used."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from connector.sandbox.processes import Process


def peak_memory_mb(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def processor_s(*pids: int) -> float:
    """The time that all their present threads have had."""
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    total_ns = 0
    for file in files:
        with suppress(OSError):  # the thread has just ended
            total_ns += int(file.read_text().split()[0])
    return total_ns / 1e9


def core_percents(groups: Sequence[Sequence[int]], seconds: float) -> list[float]:
    """The share of one core that each group of processes uses during so many seconds from now."""
    before = [processor_s(*pids) for pids in groups]
    time.sleep(seconds)
    return [100 * (processor_s(*pids) - earlier) / seconds for pids, earlier in zip(groups, before, strict=True)]
