import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, leaving_at_once, log_to_stderr, printable

if TYPE_CHECKING:
    from connector.status import Status


def status(
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: Annotated[bool, typer.Option("--json", help="Print each instance's record, one a line.")] = False,
) -> None:
    """Show the connector's status from Kafka, and exit 1 if it is unhealthy or silent. It needs no database."""
    log_to_stderr()
    with leaving_at_once():
        from connector.config import ConfigFile
        from connector.requests import read_statuses

        statuses, now = read_statuses(ConfigFile(config).settings()), time.time()
        present = [each for each in statuses if each.is_present(now)] or statuses[:1]
        for each in present:
            lines = (f"{label:10}{printable(text)}" for label, text in _lines(each, now))
            print(each.to_json().decode() if as_json else "\n".join(lines) + "\n")
        sys.exit(0 if any(each.is_healthy(now) for each in present) else 1)


def _lines(status: "Status", now: float) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal as size

    state = f"silent, and last {status.state}" if status.is_silent(now) else status.state
    yield "Instance", f"{status.name} on {status.instance}, {_span(now - status.ts_ms / 1000)} ago"
    yield "State", state
    yield from (("", line.strip()) for line in (status.reason or "").splitlines())
    if status.lag_bytes is not None:
        yield "Lag", f"{size(status.lag_bytes)}, {_span(status.lag_seconds or 0)}"
    if slot := status.slot:
        room = "no limit" if slot.headroom_bytes is None else f"room for {size(max(0, slot.headroom_bytes))} more"
        left = "" if slot.seconds_left is None else f", lost in {_span(slot.seconds_left)} at this pace"
        yield "Slot", f"keeps {size(slot.retained_bytes)} of WAL, {room}{left}"
    if status.spooled_bytes:
        yield "Spool", size(status.spooled_bytes)
    for prepared in status.prepared or ():
        yield "Prepared", f"{prepared.gid!r}, undecided for {_span(prepared.age_s)}"
    if failover := status.failover:
        yield "Failover", {"yes": "would be survived", "no": "would not be survived"}.get(failover.survives, "unknown")
        yield from (("", f"missing: {what}") for what in failover.missing)
    for job in status.jobs:
        about = "" if job.estimate is None else f" of about {job.estimate:,}"
        left = "" if job.seconds_left is None else f", {_span(job.seconds_left)} left"
        yield (
            "Job",
            f"{job.job}: " + (f"waits for {job.waits_for}" if job.waits_for else f"{job.rows:,}{about} rows{left}"),
        )
    counts = status.counts
    yield "Counts", f"{counts.records:,} records, {counts.commits:,} commits, {counts.restarts:,} restarts"
    yield from (("Warning", warning) for warning in status.warnings)


def _span(seconds: float) -> str:
    return f"{max(seconds, 0):.0f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))
