"""/metrics, /healthz and /readyz, all from the latest status. They change nothing, and show no reason or secret."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, get_args

from connector.config.settings import HttpSettings
from connector.errors import BadSetting
from connector.monitoring.http_server import Answer, serve
from connector.state.status import State, Status, TableProblemKind, TableStatus
from connector.state.tables import Phase

log = logging.getLogger(__name__)

READY = ("streaming", "idle", "standing_by")

Gauge = tuple[str, Callable[[Status], float | None]]
GAUGES: dict[str, Gauge] = {
    "lag_bytes": ("WAL that is not yet in Kafka", lambda s: s.lag_bytes),
    "lag_seconds": ("The age of the oldest WAL that is not yet in Kafka", lambda s: s.lag_seconds),
    "catch_up_seconds": ("Seconds until the lag is gone, while it shrinks", lambda s: s.catch_up_seconds),
    "slot_retained_bytes": (
        "WAL that the server keeps for the slot",
        lambda s: s.slot.retained_bytes if s.slot else None,
    ),
    "slot_headroom_bytes": (
        "How much more WAL the slot can keep before it is invalidated",
        lambda s: s.slot.headroom_bytes if s.slot else None,
    ),
    "slot_seconds_left": (
        "Seconds until the slot is invalidated, at the present pace",
        lambda s: s.slot.seconds_left if s.slot else None,
    ),
    "spooled_bytes": ("Undecided transactions in temporary files", lambda s: s.spooled_bytes),
    "oldest_prepared_seconds": (
        "The age of the oldest undecided prepared transaction",
        lambda s: None if s.prepared is None else max((each.age_s for each in s.prepared), default=0),
    ),
    "failover_ready": (
        "Whether the slot would survive a failover; absent if unknown",
        lambda s: {"yes": 1, "no": 0}.get(s.failover.survives if s.failover else ""),
    ),
    "warnings": ("Warnings that `walferry status` shows", lambda s: len(s.warnings)),
    "held_changes": ("Changes that wait in the held topic", lambda s: s.held_changes),
    "held_bytes": ("Their size", lambda s: s.held_bytes),
    "held_limit_bytes": ("The limit for held changes, beyond which the connector stops", lambda s: s.held_limit_bytes),
    "config_rejected": ("1 while the config file has changes that are not in use", lambda s: bool(s.config_error)),
}
TABLE_GAUGES: dict[str, tuple[str, Callable[[TableStatus], float | None]]] = {
    "table_lag_seconds": ("The age of a table's oldest held change, or else the lag", lambda t: t.lag_seconds),
    "table_held_changes": ("A table's changes in the held topic", lambda t: t.held_changes),
    "table_last_event_timestamp_seconds": (
        "When the change of a table's last event committed",
        lambda t: t.last_event_ms and t.last_event_ms / 1000,
    ),
}
COUNTERS = {
    "records": "Records committed to Kafka",
    "commits": "Checkpoints committed to Kafka",
    "restarts": "Reconnects after a server was down",
    "dead_letters": "Rows set aside",
}


def metric_families(status: Status) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    def family(kind: Any, name: str, help_: str, values: dict[str, float | None], label: str = "") -> Any:
        metric = kind(f"walferry_{name}", help_, labels=["connector", label] if label else ["connector"])
        for label_value, value in values.items():
            if value is not None:
                metric.add_metric([status.name, label_value] if label else [status.name], value)
        return metric

    states: dict[str, float | None] = {state: state == status.state for state in get_args(State)}
    yield family(GaugeMetricFamily, "state", "1 for the present state", states, "state")
    for name, (help_, value) in GAUGES.items():
        yield family(GaugeMetricFamily, name, help_, {"": value(status)})
    for name, help_ in COUNTERS.items():
        yield family(CounterMetricFamily, name, help_, {"": getattr(status.counts, name)})
    yield family(
        GaugeMetricFamily, "task_rows", "Rows of a backfill or sweep", {j.job: j.rows for j in status.jobs}, "task"
    )
    estimates: dict[str, float | None] = {job.job: job.estimate for job in status.jobs}
    yield family(
        GaugeMetricFamily,
        "task_rows_estimate",
        "The estimated total of a backfill's or sweep's rows",
        estimates,
        "task",
    )

    counts: dict[str, float | None] = dict.fromkeys(get_args(TableProblemKind), 0)
    counts.update(status.table_problem_counts)
    yield family(GaugeMetricFamily, "table_problems", "Problems of single tables, by kind", counts, "kind")
    named = GaugeMetricFamily(
        "walferry_table_problem", "1 for each problem that the status names", labels=["connector", "table", "kind"]
    )
    # A table can have two problems of one kind, and Prometheus takes a series only once.
    for table, kind in sorted({(problem.table, problem.kind) for problem in status.tables}):
        named.add_metric([status.name, table, kind], 1)
    yield named

    phases: dict[str, float | None] = {phase: status.phase_counts.get(phase, 0) for phase in get_args(Phase)}
    yield family(GaugeMetricFamily, "tables", "Captured tables, by phase", phases, "phase")
    tables = status.by_table
    for name, (help_, of_table) in TABLE_GAUGES.items():
        yield family(GaugeMetricFamily, name, help_, {each.table: of_table(each) for each in tables}, "table")
    yield family(
        CounterMetricFamily, "table_bytes", "Bytes of a table's events", {t.table: t.bytes for t in tables}, "table"
    )
    phase = GaugeMetricFamily("walferry_table_phase", "1 for a table's phase", labels=["connector", "table", "phase"])
    rows = CounterMetricFamily(
        "walferry_table_rows", "A table's rows, by operation", labels=["connector", "table", "op"]
    )
    for each in tables:
        phase.add_metric([status.name, each.table, each.phase], 1)
        for operation, count in each.rows.items():
            rows.add_metric([status.name, each.table, operation], count)
    yield from (phase, rows)


def serve_endpoints(settings: HttpSettings, latest: Callable[[], Status]) -> None:
    if not settings.listen:
        return
    host, _, port = settings.listen.rpartition(":")

    scraped: tuple[Status, Answer] | None = None

    def answer(path: str) -> Answer:
        nonlocal scraped
        status = latest()
        if path != "/metrics":
            return _answer(path, status)
        # Made once for each status, so that a flood of scrapes shares one body and delays no probe.
        if scraped is None or scraped[0] is not status:
            scraped = status, _answer(path, status)
        return scraped[1]

    try:
        serve(host.strip("[]"), int(port), answer)
    except OSError as error:
        problem = f"cannot listen on {settings.listen}: {error.strerror}."
        if "listen" in settings.model_fields_set:
            raise BadSetting(("http", "listen"), problem, "choose another address, or null for none.") from None
        # Nobody asked for this address, and a second connector on the machine should still run.
        log.warning("There are no metrics: Walferry %s Set `http.listen`", problem)


def _answer(path: str, status: Status) -> Answer:
    if path == "/metrics":
        # Imported at the first request, since a start should not wait for it.
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        class Collector:
            def collect(self) -> Iterator[Any]:
                return metric_families(status)

        registry = CollectorRegistry()
        registry.register(Collector())
        ProcessCollector(registry=registry)
        return 200, "text/plain; version=0.0.4; charset=utf-8", generate_latest(registry)
    alive = status.is_present(time.time())  # an unreachable server is no reason to restart this process
    fine = {"/healthz": alive, "/readyz": alive and status.state in READY}.get(path)
    if fine is None:
        return 404, "text/plain", b"There are /metrics, /healthz and /readyz.\n"
    return 200 if fine else 503, "text/plain", f"{status.state}\n".encode()
