"""Publishes the status. One thread probes PostgreSQL and another writes to Kafka, so neither can block the other."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import cache

from connector import ports
from connector.config.current import CurrentSettings
from connector.monitoring.by_table import IN_METRICS_MAX, Rotation
from connector.monitoring.endpoints import serve_endpoints
from connector.monitoring.health import Health, ProcessStats, slot_warnings, with_tables
from connector.monitoring.metrics import ProcessMetrics
from connector.state.status import INTERVAL_S, Failover, Status

log = logging.getLogger(__name__)

FINAL_PROBE_S = 0.2
FINAL_STATUS_S = 0.6
STALE_PROBE_S = 3 * INTERVAL_S


class Monitor:
    def __init__(
        self, settings: CurrentSettings, metrics: ProcessMetrics, prober: ports.Prober, writer: ports.StatusWriter
    ) -> None:
        self._settings = settings
        self._metrics = metrics
        self._prober = prober
        self._writer = writer
        self._health = Health(settings.value.name, f"{socket.gethostname()}:{os.getpid()}")
        self._probe: tuple[float, ports.Probe | None] = 0.0, None  # with when it was taken
        self._probe_is_due = threading.Event()
        self._probed = threading.Event()
        self._is_ending = False
        self._rotation = Rotation()
        self._logged: set[str] = set()
        process = metrics.process_stats()
        self._latest = _for_endpoints(self._health.status(time.time(), process, None), process)
        serve_endpoints(settings.value.http, lambda: self._latest())
        self._publisher = _start_thread(self._keep_publishing)
        _start_thread(self._keep_probing)

    def publish_final_status(self) -> None:
        self._probed.clear()
        self._probe_is_due.set()
        self._probed.wait(FINAL_PROBE_S)  # whoever is paged wants to know how long the slot will last
        self._is_ending = True
        self._metrics.changed.set()
        self._publisher.join(FINAL_STATUS_S)

    def _keep_probing(self) -> None:
        while True:
            self._probe_is_due.wait(INTERVAL_S)
            self._probe_is_due.clear()
            probe = self._prober.probe(self._settings.value) if self._metrics.reached_postgres.is_set() else None
            self._probe = time.monotonic(), probe
            self._probed.set()
            self._metrics.changed.set()

    def _keep_publishing(self) -> None:
        last_phase = None
        while True:
            self._metrics.changed.wait(INTERVAL_S + 1)  # each probe sets it
            self._metrics.changed.clear()
            is_last = self._is_ending
            process = self._metrics.process_stats()
            probed_at, probe = self._probe
            if time.monotonic() - probed_at >= STALE_PROBE_S:
                probe = None
            is_streaming = process.phase.stats is not None
            if is_streaming and process.phase != last_phase:
                self._probe_is_due.set()
            last_phase = process.phase
            status = self._health.status(time.time(), process, probe)
            status = status.model_copy(update={"held_limit_bytes": self._settings.value.max_held_bytes})
            self._latest = _for_endpoints(status, process)
            if is_streaming and probe:
                self._log_changes(probe, status.failover)
            chosen = self._rotation.take(process.by_table.phases)
            self._writer.send(self._settings.value, with_tables(status, process, chosen))
            if is_last:
                return

    def _log_changes(self, probe: ports.Probe, failover: Failover | None) -> None:
        """Logs each slot warning and failover assessment once, when it begins to apply."""
        levels = dict.fromkeys(slot_warnings(probe), logging.WARNING)
        if failover:
            levels[failover.in_words] = logging.INFO
        for line in levels.keys() - self._logged:
            log.log(levels[line], "%s", line)
        self._logged = set(levels)


def _for_endpoints(status: Status, process: ProcessStats) -> Callable[[], Status]:
    """Its tables are added only if someone asks."""
    return cache(lambda: with_tables(status, process, range(min(len(process.by_table.phases), IN_METRICS_MAX))))


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="monitor", daemon=True)
    thread.start()
    return thread
