import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.logs import printable
from connector.model.names import counted

if TYPE_CHECKING:
    from rich.table import Table

    from connector.state.status import Status


def status(
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: Annotated[bool, typer.Option("--json", help="Print each instance's status as one line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the status up to date until Ctrl-C.")] = False,
    tables: Annotated[bool, typer.Option("--tables", help="Also show each table.")] = False,
) -> None:
    """Show how the connector is doing.

    It reads the status from Kafka. It exits 1 if the connector is unhealthy or silent, or if a table is held.
    """
    with command(config) as file:
        from rich.console import Console
        from rich.live import Live

        from connector.commands.status import watch_statuses

        console = Console()
        healthy = False
        shown = None
        live = Live(console=console, auto_refresh=False) if watch and console.is_terminal and not as_json else None
        with suppress(KeyboardInterrupt), live or nullcontext():
            for statuses in watch_statuses(file.settings(), all_tables=tables):
                now = time.time()
                present = [each for each in statuses if each.is_present(now)] or statuses[:1]
                present = present if as_json else _without_replaced(present, now)
                healthy = any(each.is_healthy(now) for each in present)
                if live:
                    live.update(_table(present, now, with_tables=tables), refresh=True)
                elif (present, healthy) != shown and as_json:
                    print("\n".join(each.to_json().decode() for each in present), flush=True)
                elif (present, healthy) != shown:
                    lines = (line for each in present for line in (*_lines(each, now, with_tables=tables), ("", "")))
                    print("\n".join(f"{label:10}{printable(text)}".rstrip() for label, text in lines), flush=True)
                shown = present, healthy
                if not watch:
                    break
        sys.exit(0 if healthy else 1)


def _without_replaced(statuses: list["Status"], now: float) -> list["Status"]:
    """A killed instance's last status says that it runs. Only one can, so it is left out once another does."""
    from connector.state.status import INTERVAL_S

    newest_ms = max((each.ts_ms for each in statuses if each.is_running(now)), default=0)
    return [each for each in statuses if not each.is_running(now) or each.ts_ms > newest_ms - 1500 * INTERVAL_S]


def _table(statuses: list["Status"], now: float, *, with_tables: bool) -> "Table":
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(Column(style="bold"), Column(overflow="fold"), show_header=False)
    for each in statuses:
        fine = each.is_healthy(now) or (each.state == "standing_by" and each.is_present(now))
        styles = {"State": "green" if fine else "red", "Warning": "yellow"}
        for label, text in _lines(each, now, with_tables=with_tables):
            table.add_row(label, Text(printable(text), styles.get(label, "")))
        table.add_section()
    return table


def _lines(status: "Status", now: float, *, with_tables: bool) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal as size

    state = f"silent, and last {status.state}" if status.is_silent(now) else status.state
    yield "Instance", f"{status.name} on {status.instance}, {_span(now - status.ts_ms / 1000)} ago"
    yield "State", state
    yield from (("", line.strip()) for line in (status.reason or "").splitlines())
    if status.lag_bytes is not None:
        catching_up = f", caught up in {_span(status.catch_up_seconds)}" if status.catch_up_seconds else ""
        yield "Lag", f"{size(status.lag_bytes)}, {_span(status.lag_seconds or 0)}{catching_up}"
    if slot := status.slot:
        headroom = "no limit" if slot.headroom_bytes is None else f"room for {size(max(0, slot.headroom_bytes))} more"
        seconds_left = None if slot.seconds_left is None else slot.seconds_left - (now - status.ts_ms / 1000)
        left = "" if seconds_left is None else f", lost in {_span(seconds_left)} at that pace"
        yield "Slot", f"keeps {size(slot.retained_bytes)} of WAL, {headroom}{left}"
        if not status.is_present(now):
            yield (
                "",
                "That figure is old, and the slot may keep more by now: see safe_wal_size in pg_replication_slots.",
            )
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
    if status.phase_counts:
        yield "Tables", ", ".join(f"{count:,} {phase}" for phase, count in sorted(status.phase_counts.items()))
    if status.held_changes:
        yield "Held", f"{counted(status.held_changes, 'change')}, {size(status.held_bytes)}"
    counts = status.counts
    yield (
        "Counts",
        ", ".join(map(counted, (counts.records, counts.commits, counts.restarts), ("record", "commit", "restart"))),
    )
    if counts.dead_letters:
        yield "Warning", f"{counted(counts.dead_letters, 'dead letter')}: see `walferry tail --dead-letters`"
    yield from (("Warning", warning.replace("\n  Fix: ", " Fix: ")) for warning in status.warnings)
    labels = {"withheld": "Left out", "paused": "Paused", "unerased": "Hidden"}
    yield from ((labels[problem.kind], problem.message) for problem in status.tables if problem.kind in labels)
    if unnamed := sum(status.table_problem_counts.values()) - len(status.tables):
        yield "Warning", f"Tables have {counted(unnamed, 'more problem')}: `walferry check` lists them"
    if with_tables:
        yield from (("", line) for line in _table_lines(status, now))


def _table_lines(status: "Status", now: float) -> Iterator[str]:
    from rich.filesize import decimal as size

    if not status.by_table:
        return
    operations = ("insert", "update", "delete", "truncate", "read")
    rows = [
        [
            "Table",
            "Phase",
            *(f"{name.title()}s" for name in operations),
            "Size",
            "Last event",
            "Lag",
            "Held",
            "Waits for",
        ]
    ]
    for each in status.by_table:
        rows.append(
            [
                printable(each.table),
                each.phase,
                *(f"{each.rows.get(name, 0):,}" for name in operations),
                size(each.bytes),
                f"{_span(now - each.last_event_ms / 1000)} ago" if each.last_event_ms else "-",
                "-" if each.lag_seconds is None else _span(each.lag_seconds),
                f"{each.held_changes:,}",
                (each.waits_for or "").partition("\n")[0],
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if unseen := sum(status.phase_counts.values()) - len(status.by_table):
        yield f"{counted(unseen, 'more table')} will be listed in later status records."


def _span(seconds: float) -> str:
    return f"{max(seconds, 0):.0f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))
