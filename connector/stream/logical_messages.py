"""Turns the messages that applications write with pg_logical_emit_message into records.

A streamed transaction does not say which savepoint a message belongs to, so it would keep one that was rolled
back. That is why `messages` turns streaming off.

Shown by tests/system/stream/test_messages.py.
"""

from collections.abc import Collection

from connector.delivery.position import PositionTracker
from connector.events.envelopes.native.envelope import message_source
from connector.events.metadata import MetadataEncoder
from connector.model.records import Record
from connector.model.wal import TransactionInfo
from connector.pgoutput import Message
from connector.tables.dead_letters import BadRowHandler

ALL = "*"
SOURCE = "message"


class LogicalMessages:
    def __init__(
        self,
        encoder: MetadataEncoder,
        prefixes: Collection[str],
        database: str,
        tracker: PositionTracker,
        bad_rows: BadRowHandler,
    ) -> None:
        self._encoder = encoder
        self._prefixes = frozenset(prefixes)
        self._database = database
        self._tracker = tracker
        self._bad_rows = bad_rows

    def records(self, message: Message, transaction: TransactionInfo, now_ms: int) -> list[Record]:
        """Empty for a message that is not wanted, or is delivered already. `transaction` is the open transaction.

        The caller tells the tracker of a non-transactional message, once that is sure to be published.
        """
        tracker = self._tracker
        lsn = message.lsn
        if self._prefixes.isdisjoint((message.prefix, ALL)):
            return []
        if not (tracker.message(lsn) if message.transactional else lsn > tracker.confirm_lsn):
            return []
        if not message.transactional:
            transaction = TransactionInfo(None, now_ms * 1000, tracker.epoch, lsn, previous_lsn=lsn)
            lsn = 0
        source = message_source(self._database, transaction, lsn)
        record = self._encoder.record(source=source, transaction=transaction, now_ms=now_ms, **message._asdict())
        return [record] if self._bad_rows.admits_message(record, message.prefix, transaction, lsn) else []
