"""The parts that keep what a Kafka transaction will store, put together around one checkpoint."""

from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.runtime.connections import Links
from connector.state.checkpoint import Checkpoint
from connector.state.tables import TopicState
from connector.tables.captures import Captures
from connector.tables.catalog_watcher import CatalogWatcher
from connector.tables.discovery import Discoverer
from connector.tables.provisioning import Provisioner


class Books:
    def __init__(self, links: Links, checkpoint: Checkpoint, states: list[TopicState]) -> None:
        self._links = links
        writer, records_max = links.writer, links.settings.kafka.max_transaction_records
        self.tracker = tracker = PositionTracker(checkpoint)
        self.batcher = Batcher(
            tracker, links.own, writer.send, records_max=records_max, open_s_max=writer.timeout_s / 4
        )
        self.journal = Journal(self.batcher, tracker, links.own, links.clock)
        keeps = links.settings.on_truncate == "ignore"
        self.captures = Captures(states, self.batcher, tracker, links.own, self.journal, keeps_truncated_rows=keeps)

    def watch(self, discoverer: Discoverer, provisioner: Provisioner) -> CatalogWatcher:
        links = self._links
        return CatalogWatcher(
            links.settings,
            discoverer,
            provisioner,
            self.captures,
            self.journal,
            self.tracker,
            links.facts,
            links.writer.batch_bytes,
        )

    def commit(self) -> None:
        """Returns once the broker has acknowledged it."""
        self.batcher.commit(self._links.clock.monotonic())
        self._links.await_writer()
