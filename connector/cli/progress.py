"""Shows how far backfills and sweeps are: as bars on a terminal, and as log lines otherwise."""

import logging
import sys
import time
from collections.abc import Callable
from datetime import timedelta

from connector.cli.logs import printable
from connector.model.reads import JobProgress

log = logging.getLogger(__name__)

LINE_INTERVAL_S = 5.0
SHOWN_MAX = 10


def progress_display() -> Callable[[list[JobProgress]], None]:
    return _Bars().show if sys.stderr.isatty() else _Lines().show


def in_words(job: JobProgress) -> str:
    if job.blocked_by:
        return f"waits for {job.blocked_by}"
    done = f"{job.rows:,} rows" if job.estimate is None else f"{job.rows:,} of about {job.estimate:,} rows"
    if job.seconds_left is None:
        return done
    return f"{done}, {job.rows_per_second:,.0f} a second, {timedelta(seconds=round(job.seconds_left))} left"


def _largest(jobs: list[JobProgress]) -> list[JobProgress]:
    return sorted(jobs, key=lambda job: -(job.estimate or 0))[:SHOWN_MAX]


class _Lines:
    def __init__(self) -> None:
        self._quiet_since = time.monotonic()

    def show(self, jobs: list[JobProgress]) -> None:
        if jobs and time.monotonic() - self._quiet_since < LINE_INTERVAL_S:
            return
        self._quiet_since = time.monotonic()
        for job in _largest(jobs):
            if not job.blocked_by:  # a blocked job's wait is logged separately
                log.info("The %s: %s", job.description, in_words(job))


class _Bars:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)

    def show(self, jobs: list[JobProgress]) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if not jobs:
            self._live.stop()
            return
        bars = Table.grid(padding=(0, 2))
        for job in _largest(jobs):
            bars.add_row(
                Text(printable(job.description)),
                ProgressBar(job.estimate or None, job.rows, width=20),
                Text(printable(in_words(job))),
            )
        self._live.start()
        self._live.update(bars, refresh=True)
