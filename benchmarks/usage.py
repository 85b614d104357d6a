"""The kernel's counts of what a process has used."""

import time
from collections.abc import Sequence
from pathlib import Path

from connector.sandbox.processes import Process


def peak_memory_mb(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def core_percents(groups: Sequence[Sequence[int]], seconds: float) -> list[float]:
    """The share of one core that each group of processes uses during so many seconds from now."""

    def used_s(pids: Sequence[int]) -> float:
        files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    before = list(map(used_s, groups))
    time.sleep(seconds)
    return [100 * (used_s(pids) - earlier) / seconds for pids, earlier in zip(groups, before, strict=True)]
