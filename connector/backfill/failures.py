"""The jobs that a fault of their table has stopped. Such a job stays stored, and is tried again from where it was."""

from collections.abc import Iterator
from dataclasses import dataclass

from connector.config import Settings
from connector.delivery.journal import Journal
from connector.errors import TableError
from connector.model.timing import Clock
from connector.state.status import TableProblem
from connector.state.tables import Job
from connector.tables import jobs
from connector.tables.captures import Capture
from connector.tables.holds import stops_connector

FIRST_RETRY_S = 3.0
RETRY_S_MAX = 300.0


@dataclass
class _Failure:
    capture: Capture
    job: Job  # as it was stored then
    error: TableError
    pause_s: float
    retry_at: float | None  # None while it is being tried again
    discovered_lsn: int

    @property
    def message(self) -> str:
        description = jobs.description(self.job, self.capture.state.table)
        return f"The {description} has failed, and will be tried again. {self.error}"


class JobFailures:
    def __init__(self, settings: Settings, journal: Journal, clock: Clock) -> None:
        self._settings = settings
        self._journal = journal
        self._clock = clock
        self._by_serial: dict[int, _Failure] = {}

    @property
    def errors(self) -> list[TableError]:
        """Of the jobs that are still to do."""
        failures = self._by_serial.items()
        return [each.error for serial, each in failures if any(job.serial == serial for job in each.capture.state.jobs)]

    @property
    def problems(self) -> Iterator[TableProblem]:
        """Any thread may ask."""
        for failure in list(self._by_serial.values()):
            yield TableProblem(table=str(failure.capture.state.table), kind="failed", message=failure.message)

    def must_stop(self, error: TableError) -> bool:
        return stops_connector(self._settings, error)

    def is_resting(self, job: Job) -> bool:
        failure = self._by_serial.get(job.serial)
        return failure is not None and failure.retry_at is not None

    def add(self, capture: Capture, serial: int, error: TableError) -> None:
        earlier = self._by_serial.get(serial)
        if not (job := next((job for job in capture.state.jobs if job.serial == serial), None)):
            return
        pause_s = min(2 * earlier.pause_s, RETRY_S_MAX) if earlier else FIRST_RETRY_S
        failure = _Failure(capture, job, error, pause_s, self._clock.monotonic() + pause_s, capture.discovered_lsn)
        self._by_serial[serial] = failure
        self._journal.note_once("backfill_failed", capture.state.table, failure.message)

    def take_due(self) -> list[str]:
        """The destinations with a job to try again. DDL on its table, such as a grant, makes a job due at once."""
        now = self._clock.monotonic()
        destinations = []
        for serial, failure in list(self._by_serial.items()):
            capture = failure.capture
            job = next((job for job in capture.state.jobs if job.serial == serial), None)
            if not job or job.ranges != failure.job.ranges or not capture.published:
                del self._by_serial[serial]
                destinations.append(capture.state.destination)
            elif failure.retry_at is not None and (
                now >= failure.retry_at or capture.discovered_lsn != failure.discovered_lsn
            ):
                failure.retry_at = None
                destinations.append(capture.state.destination)
        return destinations
