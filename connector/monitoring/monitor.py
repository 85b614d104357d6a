"""Publishes the status. One thread asks PostgreSQL and another tells Kafka, so that neither can silence the other."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable

from connector.config import Settings
from connector.kafka.client import Clients
from connector.kafka.status import StatusWriter
from connector.monitoring.health import Health, Probe, slot_warnings
from connector.monitoring.http import serve_endpoints
from connector.monitoring.metrics import ProcessMetrics
from connector.postgres.probe import Prober
from connector.state.status import INTERVAL_S
from connector.state.topics import InternalTopics

log = logging.getLogger(__name__)

LAST_PROBE_S, FINAL_STATUS_S = 0.2, 0.6
STALE_PROBE_S = 3 * INTERVAL_S


class Monitor:
    def __init__(self, settings: Settings, metrics: ProcessMetrics) -> None:
        self.settings = settings  # replaced when they are read again
        self._metrics = metrics
        self._health = Health(settings.name, f"{socket.gethostname()}:{os.getpid()}")
        self._probe: tuple[float, Probe | None] = 0.0, None
        self._probe_is_due, self._probed = threading.Event(), threading.Event()
        self._ending = False
        self._said: set[str] = set()
        self._status = self._health.status(time.time(), metrics.process_stats(), None)
        serve_endpoints(settings.http, lambda: self._status)
        self._publisher = self._thread(self._publish_on)
        self._thread(self._probe_on)

    def publish_final_status(self) -> None:
        self._probed.clear()
        self._probe_is_due.set()
        self._probed.wait(LAST_PROBE_S)  # whoever is paged wants to know how long the slot will last
        self._ending = True
        self._metrics.changed.set()
        self._publisher.join(FINAL_STATUS_S)

    def _probe_on(self) -> None:
        prober = Prober()
        while True:
            self._probe_is_due.wait(INTERVAL_S)
            self._probe_is_due.clear()
            probe = prober.probe(self.settings) if self._metrics.reached_postgres.is_set() else None
            self._probe = time.monotonic(), probe
            self._probed.set()
            self._metrics.changed.set()

    def _publish_on(self) -> None:
        metrics, settings, writer, last_phase = self._metrics, None, None, None
        while True:
            metrics.changed.wait(INTERVAL_S + 1)  # each probe sets it
            metrics.changed.clear()
            ending, process, (probed_at, probe) = self._ending, metrics.process_stats(), self._probe
            if process.phase.stats and process.phase != last_phase:
                self._probe_is_due.set()
            if not writer or not settings or settings.kafka != self.settings.kafka:
                settings = self.settings
                writer = StatusWriter(Clients(settings), InternalTopics.under(settings.topic_prefix).status)
            last_phase, probe = process.phase, probe if time.monotonic() - probed_at < STALE_PROBE_S else None
            self._status = self._health.status(time.time(), process, probe)
            if process.phase.stats and probe:
                self._log_news(probe)
            writer.send(self._status)
            if ending:
                return

    def _log_news(self, probe: Probe) -> None:
        lines = dict.fromkeys(slot_warnings(probe), logging.WARNING)
        if probe.failover:
            lines[probe.failover.in_words] = logging.INFO
        for line in lines.keys() - self._said:
            log.log(lines[line], "%s", line)
        self._said = set(lines)

    @staticmethod
    def _thread(work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, name="monitor", daemon=True)
        thread.start()
        return thread
