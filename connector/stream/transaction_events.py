"""Transaction events: where each source transaction begins and ends, and how many events it had.

The fast path makes those of ordinary transactions itself, with the same bytes.

They go through the batcher like rows. When a transaction is cut, its counts so far go into the checkpoint.

Shown by tests/system/stream/test_messages.py.
"""

import json

from connector.delivery.batcher import Batcher
from connector.delivery.position import PositionTracker
from connector.events.metadata import MetadataEncoder, transaction_fields
from connector.model.records import with_headers
from connector.model.wal import TransactionInfo
from connector.pgoutput import TransactionEnd

HELD_HEADER = "walferry.held"


class TransactionEvents:
    def __init__(
        self, encoder: MetadataEncoder, batcher: Batcher, tracker: PositionTracker, *, shows_prepared: bool
    ) -> None:
        self.encoder = encoder
        self._batcher = batcher
        self._tracker = tracker
        self._shows_prepared = shows_prepared
        self._transaction = TransactionInfo(None, 0, 0, 0)
        self._gid: str | None = None
        self._is_new = False

    def begin(self, transaction: TransactionInfo, gid: str | None, *, is_new: bool) -> None:
        """BEGIN waits for the first event, so that a transaction on other tables leaves no trace."""
        self._transaction = transaction
        self._gid = gid if self._shows_prepared else None
        self._is_new = is_new

    @property
    def are_ordinary(self) -> bool:
        """Whether the fast path would write the same for the open transaction."""
        return self._tracker.counts is not None or (self._is_new and self._gid is None)

    def retime(self, ts_us: int) -> None:
        self._transaction = self._transaction._replace(ts_us=ts_us)

    def with_orders(self, transaction: TransactionInfo, source: str) -> TransactionInfo:
        """`transaction` with the counts of its events so far: of all sources, and of `source`."""
        counts = self._tracker.counts or {}
        return transaction._replace(orders=(sum(counts.values()), counts.get(source, 0)))

    def count(self, source: str, events: int, lsn: int) -> None:
        """Counts events. Call it before they are added to the batcher, since it may add BEGIN."""
        if events:
            self._begin(lsn)
            if (counts := self._tracker.counts) is not None:
                counts[source] = counts.get(source, 0) + events

    def count_held(self, table: str, lsn: int) -> None:
        """END names the tables whose share of the transaction is held."""
        self._begin(lsn)
        if self._tracker.counts is not None and table not in self._tracker.held_tables:
            self._tracker.held_tables += (table,)

    def end(self, end_lsn: int) -> None:
        if self._gid is not None:
            self._begin(end_lsn)  # a prepared transaction gets BEGIN and END even if it has no events
        if self._tracker.counts is not None:
            self._add_event("END", self._tracker.counts, end_lsn)

    def outside_transaction(self, status: str, end: TransactionEnd) -> None:
        if self._shows_prepared and self._tracker.published_alone(end.end_lsn):
            record = self.encoder.record(status=status, txId=end.xid, gid=end.gid, ts_us=end.time_us)
            self._batcher.add([record])

    def _begin(self, lsn: int) -> None:
        if self._is_new and self._tracker.counts is None:
            self._tracker.counts = {}
            self._add_event("BEGIN", None, lsn)

    def _add_event(self, status: str, counts: dict[str, int] | None, lsn: int) -> None:
        held = self._tracker.held_tables if status == "END" else ()
        fields = transaction_fields(status, self._transaction, lsn, counts) | {"gid": self._gid, "held": held}
        record = self.encoder.record(**fields)
        if held:  # Debezium's schema has no field for them
            record = with_headers(record, [(HELD_HEADER, json.dumps(held).encode())])
        self._batcher.add([record])
