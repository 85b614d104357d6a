"""Verifies one table after another, and asks for repairs."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from connector import ports
from connector.commands.verify import report
from connector.commands.verify.comparison import Comparison
from connector.commands.verify.diff import Faults
from connector.commands.verify.report import Verdict
from connector.commands.verify.wait import ConnectorWaiter, Inconclusive
from connector.config import Settings, TableSettings
from connector.delivery import resume
from connector.errors import Fatal
from connector.events.formats import format_of
from connector.kafka.client import Clients
from connector.kafka.commands import send_command
from connector.kafka.state_store import StateStore
from connector.model.names import counted
from connector.model.reads import JobProgress
from connector.model.server import ServerIdentity
from connector.model.wal import Lsn
from connector.runtime.connections import Connections
from connector.runtime.wiring import discoverer, keyed_source
from connector.state.commands import Command
from connector.state.tables import CaptureState
from connector.tables import losses, selection
from connector.tables.logs import why_rows_are_kept
from connector.tempfiles import check_directory

log = logging.getLogger(__name__)

KEYS_BYTES_MAX = 300_000  # the keys of a repair command must fit in one Kafka record
JOURNALLED_KEYS = 20

_NOT_TAKEN = "the connector has not taken the request"

Show = Callable[[list[JobProgress]], None]


def verify(settings: Settings, table: str | None, *, repair: bool, wait_s: float, show: Show) -> Iterator[Verdict]:
    check_directory(settings.spool.directory)
    with closing(Connections(settings)) as connections:
        registry = connections.registry()
        postgres = connections.postgres()
        kafka = connections.kafka()
        identity = postgres.identify()
        postgres.stream.close()  # it takes up a WAL sender
        _check_connector(settings, identity, kafka.store)
        tables = discoverer(settings, postgres, kafka, registry)
        waiter = ConnectorWaiter(settings.slot, postgres.server, postgres.publication, kafka.store, tables, wait_s)

        def verdict_of(destination: str) -> Verdict:
            primary = connections.table_reader(postgres)
            has_key = waiter.states[destination].key  # counting equal rows needs an exact snapshot
            comparison = Comparison(
                waiter.states[destination],
                format_=format_of(settings),
                primary=primary,
                source=keyed_source(settings, connections, postgres, primary) if has_key else primary,
                topic_reader=kafka.reader,
                registry=registry,
                waiter=waiter,
                directory=settings.spool.directory,
                show=show,
            )
            try:
                return _verdict(settings, registry, waiter, destination, comparison)
            finally:
                show([])

        if not waiter.is_running:
            log.warning("The connector is not running, so only tables that have not changed since can be verified")
        states = [state for state in waiter.states.values() if state.captured]
        if table:
            states = selection.captured(table, states, absent_too=True)
        logs = [state for state in states if state.log_reason]
        for state in logs:
            reason = f"its topic is a log: {state.log_reason}"
            if len(logs) == len(states):
                yield Verdict(str(state.table), state.topic, "unverified", reason)
            else:
                log.info("%s is skipped, since %s", state.table, reason)
        for destination in sorted(state.destination for state in states if not state.log_reason):
            verdict = verdict_of(destination)
            if repair and verdict.repairable:
                unfinished = _request_repair(kafka.clients, kafka.store, waiter, destination, verdict)
                verdict = _after_repair(verdict, unfinished or verdict_of(destination))
            yield verdict
        if not table:
            for match, reason in waiter.uncaptured():
                yield Verdict(str(match.name), match.topic, "unverified", reason)


def _check_connector(settings: Settings, identity: ServerIdentity, store: StateStore) -> None:
    if not (checkpoint := store.checkpoint(to_log_end=False)):
        raise Fatal(f"The connector {settings.name} has never run.", "start it with `walferry run`.")
    resume.assess(checkpoint, settings, identity).raise_first()
    if checkpoint.config_fingerprint not in (None, resume.config_fingerprint(settings)):
        raise Fatal(
            "The connector last ran with another config, so its topics would differ from what this one asks.",
            "verify with the connector's own config, or start the connector with this one first.",
        )


def _verdict(
    settings: Settings,
    registry: ports.SchemaRegistry,
    waiter: ConnectorWaiter,
    destination: str,
    comparison: Comparison,
) -> Verdict:
    table, topic = str(waiter.states[destination].table), waiter.states[destination].topic
    try:
        found = comparison.run()
    except Inconclusive as error:
        return Verdict(table, topic, "unverified", str(error))
    if not found and (unreadable := _unreadable(registry, waiter.states[destination], comparison)):
        return Verdict(table, topic, "unverified", unreadable)
    kept = 0
    if _keeps_rows(settings, comparison.entry, waiter.states[destination]):
        kept, found.extra = found.extra.count, Faults()
    found.missing.count += comparison.unwritable_rows
    verdict = Verdict(
        table,
        topic,
        "different" if found else "equal",
        position=str(Lsn(comparison.snapshot.high_lsn)),
        rows=comparison.rows,
        overtaken=found.overtaken,
        kept=kept,
        missing=report.named(found.missing, comparison.plan),
        extra=report.named(found.extra, comparison.plan),
        differing=report.named(found.differing, comparison.plan),
    )
    command = _repair(verdict, waiter.states[destination].id)
    repairable = bool(found) and (command.keys != () or command.sweep)
    return replace(verdict, notes=list(_notes(settings, verdict, comparison)), repairable=repairable)


def _unreadable(registry: ports.SchemaRegistry, state: CaptureState, comparison: Comparison) -> str | None:
    """Returns why consumers cannot read the topic's keys or older events, even though its latest events are right."""
    if any(lost.key for lost in losses.in_registry([state], registry)):
        return f"consumers cannot read its keys. {losses.key_schema_is_lost(state).problem}"
    if ids := sorted(comparison.lost_schema_ids):
        return (
            f"consumers cannot read its older events, since the registry has lost the schema {ids[0]}. Its latest "
            "events are right. To remove the older ones before compaction, delete the topic: it is then filled again"
        )
    return None


def _notes(settings: Settings, verdict: Verdict, comparison: Comparison) -> Iterator[str]:
    lacks = verdict.missing.count or verdict.differing.count
    has_dead_letters = settings.on_bad_row == "dead_letter"
    keeper = f"on_truncate: {comparison.entry.on_truncate or settings.on_truncate}"
    if comparison.entry.drops_deletes:
        keeper = "deletes: drop"
    if "delete" in comparison.entry.skipped_operations:
        keeper = "skipped_operations"
    causes = {
        f"{counted(verdict.overtaken, 'key')} changed meanwhile, and could not be judged.": verdict.overtaken,
        "The table has no key, so rows are counted and not named.": verdict.faults and not comparison.plan.key,
        f"The key of {counted(comparison.unwritable_rows, 'row')} cannot be written.": comparison.unwritable_rows,
        "The registry has lost the schema of some events.": comparison.lost_schema_ids,
        "Kafka has removed the topic's oldest records.": verdict.faults and comparison.has_lost_its_start,
        "`backfill` is off, so rows that never changed were not sent.": lacks and not comparison.entry.backfill,
        "Rows may have been set aside: see `walferry tail --dead-letters`.": lacks and has_dead_letters,
        f"The topic has {counted(verdict.kept, 'more row')}, as `{keeper}` allows.": verdict.kept,
        "The topic is gone. The connector makes it again when it runs.": comparison.topic_is_gone,
        "Another producer has written to the topic, and no repair can reach its keys.": any(
            each.foreign for each in verdict.extra.keys
        ),
    }
    return (note for note, holds in causes.items() if holds)


def _request_repair(
    clients: Clients, store: StateStore, waiter: ConnectorWaiter, destination: str, verdict: Verdict
) -> Inconclusive | None:
    """Waits for the repair. Returns why it is not finished, if it is not."""
    log.info("Repairing %s: %s", verdict.topic, verdict.finding)
    key = send_command(clients, store.names.commands, _repair(verdict, waiter.states[destination].id).to_json())
    try:
        waiter.until(lambda: _NOT_TAKEN if store.has_open_command(key) else None)
        waiter.wait_idle(destination, anew=True)
    except Inconclusive as error:
        return error
    return None


def _after_repair(verdict: Verdict, outcome: Inconclusive | Verdict) -> Verdict:
    if isinstance(outcome, Inconclusive):
        return replace(verdict, reason=f"The repair is queued, and not finished: {outcome}")
    if outcome.outcome == "equal":
        return replace(verdict, outcome="repaired")
    return replace(verdict, reason=f"After the repair: {outcome.reason or outcome.finding}")


def _keeps_rows(settings: Settings, entry: TableSettings, state: CaptureState) -> bool:
    ignores_truncate = bool(why_rows_are_kept(entry, state, settings.on_truncate))
    return entry.drops_deletes or (ignores_truncate and state.keeps_rows is not False)


def _repair(verdict: Verdict, capture_id: str) -> Command:
    keeps_rows = bool(verdict.kept)
    keys = tuple(tuple(each.key.values()) for each in (*verdict.missing.keys, *verdict.differing.keys))
    all_named = len(keys) == verdict.missing.count + verdict.differing.count
    keyless = not any(named.keys for named in verdict.faults.values())
    whole = not keeps_rows if keyless else not all_named or len(str(keys)) > KEYS_BYTES_MAX
    foreign = sum(each.foreign for each in verdict.extra.keys)

    def describe(kind: str, named: report.Named) -> str:
        shown = [
            json.dumps(", ".join(each.key.values())[:100], ensure_ascii=False)[1:-1]
            for each in named.keys[:JOURNALLED_KEYS]
        ]
        if len(shown) < named.count:
            shown.append("...")
        return f"{named.count:,} {kind}" + ("" if keyless else f" ({'; '.join(shown)})")

    return Command(
        command="repair",
        captures=(capture_id,),
        keys=None if whole else keys,
        sweep=not (keyless or keeps_rows) and verdict.extra.count > foreign,
        finding=f"at {verdict.position}, " + ", ".join(describe(*fault) for fault in verdict.faults.items()),
    )
