import argparse
import json
import os
import platform
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import network, shapes, workloads
from benchmarks.contenders import TABLE, Backfilling, Contender, Copier, Debezium, Discarder, Peeker, Release, Walferry
from connector.sandbox import Sandbox

POSTGRES_VERSION = 18
LAST_RELEASE = "ba96952"
FASTEST, EXACT = Debezium(avro=False, exactly_once=False), Debezium(avro=True, exactly_once=True)
IN_THEIR_FORMAT = Walferry("Walferry, format: debezium", {"format": "debezium"})
IN_JSON = Walferry("Walferry, encoding: json", {"encoding": "json", "schema_registry": None})
THEIR_JSON, WITH_SCHEMAS = (
    Walferry(f"Walferry, format: debezium, {name}", {"format": "debezium", "encoding": name, "schema_registry": None})
    for name in ("json", "json-with-schema")
)
OUTBOX = {"route_by": "active", "topic": f"{{prefix}}.{TABLE}", "key": "account", "payload": "details"}
FEATURES: list[Contender] = [
    Walferry("With transaction events", {"transaction_events": True}),
    Walferry("As flat rows", {"flatten": True}),
    Walferry("As an outbox", {"tables": [{"table": TABLE, "outbox": OUTBOX | {"headers": ["token"]}}]}),
    Walferry(
        "As Debezium's outbox, in JSON with the payload expanded",
        {**THEIR_JSON.settings, "tables": [{"table": TABLE, "outbox": OUTBOX | {"payload_format": "expanded"}}]},
    ),
    Backfilling("While the table is backfilled"),
    Walferry(
        "With a masked column",
        {"mask_secret": "s" * 32, "tables": [{"table": TABLE, "columns": {"email": {"mask": "hash"}}}]},
    ),
]
# How a reader reads changes the walsender's cost, and no one way always wins. The ceiling is the best of these.
DISCARDERS = [
    Discarder(f"Discarding, {buffer_kb} kB buffer, {sleep_ms} ms pauses", buffer_kb << 10, sleep_ms / 1000)
    for buffer_kb, sleep_ms in ((64, 20), (128, 10), (128, 30))
]
PEEKERS: list[Contender] = [Peeker(f"By SQL, {size:,} messages at a time", {}, size) for size in (30_000, 300_000)]
BACKLOG: list[Contender] = [FASTEST, *DISCARDERS, IN_JSON, Release(LAST_RELEASE)]
LIVE: list[Contender] = [replace(EXACT, low_latency=True), replace(FASTEST, low_latency=True)]

Workload = Callable[[Sandbox, Sequence[Contender], float], workloads.Results]
WORKLOADS: dict[str, tuple[Workload, list[Contender]]] = {
    "drain": (workloads.drain, BACKLOG),
    "formats": (workloads.drain, [replace(FASTEST, with_schemas=True), WITH_SCHEMAS, THEIR_JSON, IN_THEIR_FORMAT]),
    "features": (workloads.drain, FEATURES),
    "peek": (workloads.drain, PEEKERS),
    "oltp": (workloads.oltp, BACKLOG),
    "snapshot": (workloads.snapshot, [FASTEST, EXACT, Copier()]),
    "far_snapshot": (network.far_snapshot, [Walferry("Walferry, 4 workers", {"backfill": {"workers": 4}})]),
    "cluster": (network.cluster, [FASTEST]),
    "toast": (shapes.toast, [Release(LAST_RELEASE)]),
    "huge": (workloads.huge, []),
    "replay": (workloads.replay, []),
    "verify": (workloads.verify, []),
    "latency": (workloads.latency, LIVE),
    "backfill_latency": (workloads.backfill_latency, []),
    "crash": (workloads.crash, LIVE),
    "standby": (workloads.standby, []),
    **{each.__name__: (each, []) for each in (shapes.idle, shapes.columns, shapes.large, shapes.pair)},
    # Last, since their topics leave the broker busy:
    "tables": (shapes.tables, []),
    "most_tables": (shapes.most_tables, []),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Runs Walferry beside Debezium.")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each workload's size")
    parser.add_argument("--runs", type=int, default=3, help="how often each contender runs")
    parser.add_argument("--alone", action="store_true", help="run no peer, as when tuning")
    parser.add_argument("--without", action="append", default=[], help="leave out peers with this in their titles")
    parser.add_argument("--json", type=Path, help="also write the medians to this file, for benchmarks.pictures")
    arguments, everything = parser.parse_args(), {}
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")

    console = Console(width=None if sys.stdout.isatty() else 200)
    console.print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, scale {arguments.scale:g}"
    )
    with Sandbox(POSTGRES_VERSION, full_speed=True) as sandbox:
        print("Warming the broker up, so that the first contender does not pay for it", file=sys.stderr)
        workloads.drain(sandbox, [Walferry()] * 6, min(arguments.scale, 0.5))
        for name in arguments.workloads or WORKLOADS:
            print(name, file=sys.stderr)
            workload, peers = WORKLOADS[name]
            peers = [peer for peer in peers if not any(text in peer.title for text in arguments.without)]
            contenders = [Walferry(), *([] if arguments.alone else peers)]
            runs = _alternating(partial(workload, sandbox), contenders, arguments.runs, arguments.scale)
            console.print(f"\n{name}: {workload.__doc__}", _table(runs), highlight=False)
            if arguments.json:
                everything[name] = {title: _medians(figures) for title, figures in runs.items()}
                arguments.json.write_text(json.dumps(everything, indent=1) + "\n")


def _alternating(
    workload: Callable[[Sequence[Contender], float], workloads.Results],
    contenders: list[Contender],
    count: int,
    scale: float,
) -> dict[str, list[workloads.Figures]]:
    """Each round runs all contenders, and another begins, so that a slow minute or a cold cache is nobody's alone."""
    runs: dict[str, list[workloads.Figures]] = {}
    for round_ in range(count):
        first = round_ * len(contenders) // count
        for title, figures in workload(contenders[first:] + contenders[:first], scale):
            runs.setdefault(title, []).append(figures)
    return runs


def _medians(runs: list[workloads.Figures]) -> workloads.Figures:
    return {unit: statistics.median(run[unit] for run in runs) for unit in runs[0]}


def _table(runs: dict[str, list[workloads.Figures]]) -> Table:
    """Each cell has the median, its ratio to the first row's, and the range."""
    first = _medians(next(iter(runs.values())))
    table = Table("", *first, box=box.MARKDOWN)
    for title, its_runs in runs.items():
        cells = []
        for unit, median in _medians(its_runs).items():
            figures = [run[unit] for run in its_runs]
            ratio = f" = {median / first[unit]:.2f}x" if first.get(unit) else ""
            cells.append(f"{_number(median)}{ratio} ({_number(min(figures))} to {_number(max(figures))})")
        table.add_row(title, *cells)
    return table


def _number(figure: float) -> str:
    return f"{figure:,.{0 if figure >= 100 or not figure else 1 if figure >= 10 else 2}f}"


if __name__ == "__main__":
    main()
