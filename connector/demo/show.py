"""The demo's six steps, as they appear on the screen."""

import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.panel import Panel
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from connector.demo import audit, shop
from connector.events.transcoder import COMPILED
from connector.sandbox import Sandbox
from connector.sandbox.processes import Process

SHOW_EVERY_S = 0.9
_OPS = {"c": ("insert", "green"), "u": ("update", "yellow"), "d": ("delete", "red")}
_CONFIG = """\
name: shop
postgres:
  dsn: {dsn}
tables: [public.customers, public.orders]
kafka:
  bootstrap_servers: {brokers}
schema_registry:
  url: {registry}
"""

_ACCEPTING = "{table: public.customers, columns: {postcode: {accept_type: text}}}"

console = Console(highlight=False)


def show(seconds: int, *, keep: bool) -> bool:
    """Whether nothing was lost or doubled."""
    _act(1, "Starting PostgreSQL, Kafka and a schema registry, private and on loopback")
    with Sandbox() as sandbox:
        store = shop.Shop(sandbox.postgres.connect())
        config = sandbox.supervisor.folder / "walferry.yaml"
        text = _CONFIG.format(dsn=sandbox.postgres.dsn(), brokers=sandbox.kafka.address, registry=sandbox.registry.url)
        config.write_text(text)
        _act(
            2, f"walferry run, on the {'compiled' if COMPILED else 'reference'} transcoder. This is all of its config:"
        )
        console.print(Panel(Syntax(text.strip(), "yaml", background_color="default"), expand=False, border_style="dim"))
        connector = _start(sandbox, config)

        topics = [f"shop.public.{table}" for table in shop.TABLES]
        with closing(audit.Listener(sandbox.kafka.address, sandbox.registry.url, topics)) as listener:
            _act(3, "The shop opens. Some of the events, as a stock Avro consumer decodes them:")
            store.open()
            _watch(listener, seconds * 0.35)

            _act(4, f"kill -9 {connector.pid}, in the middle of trade")
            connector.end(signal.SIGKILL)
            before = store.change_count()
            _watch(listener, seconds * 0.125, quietly=True)
            console.print(f"    The shop made {store.change_count() - before:,} changes meanwhile. Starting it again:")
            connector = _start(sandbox, config)
            _watch(listener, seconds * 0.2)

            _act(5, f"A migration that would break consumers: {shop.BREAKING_MIGRATION}")
            _hold(store, connector, listener, seconds * 0.2)
            console.print("    The consumers are ready, so the config gets this entry. It reloads by itself:")
            console.print(f"      {_ACCEPTING}", style="bold", markup=False)
            config.write_text(text.replace("public.customers", _ACCEPTING))
            _catch_up(store, connector, listener)
            _watch(listener, seconds * 0.125)

            _act(6, "The shop closes. Counting the topics against the database's own ledger:")
            store.close()
            connector.end(signal.SIGTERM)
            _spawn(sandbox, config, "--until", "now").finish("deliver the last changes")
            listener.read_to_the_end()
            verdict = audit.judge(listener.events, store.changes(), {table: store.rows(table) for table in shop.TABLES})
            _print_verdict(verdict)
            if keep:
                _stay(sandbox, config, listener)
    return verdict.exact


def _act(number: int, title: str) -> None:
    console.print(f"\n[bold cyan]{number}/6[/] [bold]{title}[/]")


def _spawn(sandbox: Sandbox, config: Path, *options: str) -> Process:
    return sandbox.supervisor.spawn("walferry", [sys.executable, "-m", "connector", "run", "-c", config, *options])


def _start(sandbox: Sandbox, config: Path) -> Process:
    connector = _spawn(sandbox, config)
    connector.wait_until(lambda: "Streaming" in connector.output(), "the connector to start")
    if "sweeps to do" in connector.output():
        connector.wait_until(lambda: "No backfill or sweep is left" in connector.output(), "the first backfill")
    return connector


def _hold(store: shop.Shop, connector: Process, listener: audit.Listener, seconds: float) -> None:
    store.migrate()
    connector.wait_until(lambda: "is held" in connector.output(), "the hold")
    console.print("    Walferry holds [bold]customers[/], and keeps its changes in Kafka. The orders flow on:")
    _watch(listener, 0.5, quietly=True)
    orders = listener.change_count("orders")
    _watch(listener, seconds)
    waiting = store.change_count("customers") - listener.change_count("customers")
    flowed = listener.change_count("orders") - orders
    console.print(f"    {flowed:,} changes of orders have arrived meanwhile, and {waiting:,} of customers wait.")


def _catch_up(store: shop.Shop, connector: Process, listener: audit.Listener) -> None:
    committed = store.change_count("customers")

    def has_caught_up() -> bool:
        listener.poll(0.1)
        return listener.change_count("customers") >= committed

    connector.wait_until(has_caught_up, "the held changes")
    console.print("    The held changes are replayed in order, and customers has caught up:")


def _watch(listener: audit.Listener, seconds: float, *, quietly: bool = False) -> None:
    """Shows one event now and then, of the kind that was shown longest ago."""
    deadline, shown_at = time.monotonic() + seconds, dict.fromkeys(_OPS, 0.0)
    while (now := time.monotonic()) < deadline:
        fresh = [event for event in listener.poll(0.1) if event.op in _OPS]
        if fresh and not quietly and now - max(shown_at.values()) >= SHOW_EVERY_S:
            event = min(reversed(fresh), key=lambda each: shown_at[each.op])
            shown_at[event.op] = now
            _print_event(event)


def _print_event(event: audit.Event) -> None:
    line = Text.assemble("    ", _OPS[event.op], f"  {event.table:<9} ", (f"id={event.id:<5}", "bold"))
    for name, value in (event.row or {}).items():
        if name not in ("id", "revision"):
            line.append(f" {name}=", "dim").append(
                f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)
            )
    console.print(line, no_wrap=True, overflow="ellipsis")


def _print_verdict(verdict: audit.Count) -> None:
    table = Table.grid(padding=(0, 3))
    table.add_column()
    table.add_column(justify="right", style="bold")
    labels = ("Changes committed", "Events received", "Lost", "Doubled", "Rows that differ after replay")
    for label, count in zip(labels, verdict, strict=True):
        table.add_row(label, f"{count:,}")
    title, style = ("Exactly once", "green") if verdict.exact else ("NOT exactly once", "red")
    console.print(Panel(table, title=title, border_style=style, expand=False, padding=(0, 2)))


def _stay(sandbox: Sandbox, config: Path, listener: audit.Listener) -> None:
    _start(sandbox, config)
    console.print("\nEverything stays up until Ctrl-C. Change a row, and its event appears here:")
    statement = "INSERT INTO customers (name, city) VALUES ('You', 'Here')"
    psql = sandbox.postgres.programs / "psql"
    console.print(f'  {psql} {sandbox.postgres.dsn()} -c "{statement}"\n', soft_wrap=True, markup=False)
    try:
        while True:
            for event in listener.poll(0.1):
                if event.op in _OPS:
                    _print_event(event)
    except KeyboardInterrupt:
        console.print("Clearing up.")
