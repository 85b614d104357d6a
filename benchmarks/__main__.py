import argparse
import json
import os
import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import shapes, workloads
from benchmarks.contenders import Contender, Debezium, Peeker, RawForwarder, Walferry
from connector.sandbox import Sandbox

POSTGRES_VERSION = 18
FASTEST, EXACT = Debezium(avro=False, exactly_once=False), Debezium(avro=True, exactly_once=True)
IN_THEIR_FORMAT = Walferry("Walferry, format: debezium", {"format": "debezium"})
WITHOUT_HEADERS = Walferry(
    "The same without extended headers", {"format": "debezium", "debezium": {"extended.headers.enabled": False}}
)
IN_JSON: list[Contender] = [
    Walferry("Walferry, encoding: json", {"encoding": "json", "schema_registry": None}),
    *(
        Walferry(f"format: debezium, {name}", {"format": "debezium", "encoding": name, "schema_registry": None})
        for name in ("json", "json-with-schema")
    ),
]
PEEKERS: list[Contender] = [Peeker(f"By SQL, {size:,} messages at a time", {}, size) for size in (30_000, 300_000)]
BACKLOG: list[Contender] = [FASTEST, EXACT, RawForwarder()]
LIVE: list[Contender] = [replace(EXACT, low_latency=True), replace(FASTEST, low_latency=True)]

# The first peer is the one that ratios are taken to.
Workload = Callable[[Sandbox, Sequence[Contender], float], workloads.Results]
WORKLOADS: dict[str, tuple[Workload, list[Contender]]] = {
    "drain": (workloads.drain, BACKLOG),
    "formats": (workloads.drain, [IN_THEIR_FORMAT, WITHOUT_HEADERS, *IN_JSON]),
    "peek": (workloads.drain, PEEKERS),
    "oltp": (workloads.oltp, BACKLOG),
    "snapshot": (workloads.snapshot, [FASTEST, EXACT]),
    "huge": (workloads.huge, []),
    "replay": (workloads.replay, []),
    "verify": (workloads.verify, []),
    "latency": (workloads.latency, LIVE),
    "crash": (workloads.crash, LIVE),
    "standby": (workloads.standby, []),
    **{each.__name__: (each, []) for each in (shapes.idle, shapes.columns, shapes.large, shapes.toast, shapes.pair)},
    "tables": (shapes.tables, []),  # last, since its topics leave the broker busy
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Runs Walferry beside Debezium.")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each workload's size")
    parser.add_argument("--alone", action="store_true", help="run no peer, as when tuning")
    parser.add_argument("--json", type=Path, help="also write the figures to this file, for benchmarks.pictures")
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
            results = workload(sandbox, [Walferry(), *([] if arguments.alone else peers)], arguments.scale)
            console.print(f"\n{name}: {workload.__doc__}", _table(results), highlight=False)
            if arguments.json:
                everything[name] = dict(results)
                arguments.json.write_text(json.dumps(everything, indent=1) + "\n")


def _table(results: workloads.Results) -> Table:
    peer = results[1][1] if len(results) > 1 else {}
    table = Table("", *results[0][1], box=box.MARKDOWN)
    for title, figures in results:
        cells = []
        for unit, figure in figures.items():
            ratio = f" ({figure / peer[unit]:.2f}x)" if peer.get(unit) else ""
            cells.append(
                f"{figure:,.{0 if figure >= 100 or unit == workloads.DOUBLED else 1 if figure >= 1 else 2}f}{ratio}"
            )
        table.add_row(title, *cells)
    return table


if __name__ == "__main__":
    main()
