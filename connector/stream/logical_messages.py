"""Turns the messages that applications write with pg_logical_emit_message into records.

A streamed transaction does not say which savepoint a message belongs to, so it would keep one that was rolled
back. That is why `messages` turns streaming off.

Shown by tests/system/stream/test_messages.py.
"""

from connector.config import Settings
from connector.delivery.position import PositionTracker
from connector.errors import BadEvent
from connector.events.envelopes.native.envelope import message_source
from connector.events.metadata import MetadataEncoder
from connector.events.outbox_message import OutboxMessageReader
from connector.events.partitioner import partition_of
from connector.model.records import Record, with_headers
from connector.model.wal import TransactionInfo
from connector.pgoutput import Message
from connector.tables.dead_letters import BadRowHandler
from connector.tables.outbox_topics import OutboxTopics

ALL = "*"
SOURCE = "message"


class LogicalMessages:
    def __init__(
        self,
        settings: Settings,
        encoder: MetadataEncoder | None,
        outbox_topics: OutboxTopics,
        database: str,
        tracker: PositionTracker,
        bad_rows: BadRowHandler,
    ) -> None:
        """`encoder` is for those that are no outbox events."""
        self._encoder = encoder
        self._prefixes = frozenset(settings.messages)
        self._outbox = settings.outbox_messages
        self._outbox_prefixes = frozenset(self._outbox.prefixes if self._outbox else ())
        self._outbox_reader = OutboxMessageReader(settings) if self._outbox else None
        self._outbox_topics = outbox_topics
        self._database = database
        self._tracker = tracker
        self._bad_rows = bad_rows

    def records(self, message: Message, transaction: TransactionInfo, now_ms: int) -> list[Record]:
        """Empty for a message that is not wanted, or is delivered already. `transaction` is the open transaction.

        The caller tells the tracker of a non-transactional message, once that is sure to be published.
        """
        tracker = self._tracker
        lsn = message.lsn
        is_event = not self._outbox_prefixes.isdisjoint((message.prefix, ALL))
        if not is_event and self._prefixes.isdisjoint((message.prefix, ALL)):
            return []
        if not (tracker.message(lsn) if message.transactional else lsn > tracker.confirm_lsn):
            return []
        if not message.transactional:
            transaction = TransactionInfo(None, now_ms * 1000, tracker.epoch, lsn, previous_lsn=lsn)
            lsn = 0
        if is_event:
            record = self._outbox_record(message, transaction, lsn)
        else:
            assert self._encoder
            source = message_source(self._database, transaction, lsn)
            record = self._encoder.record(source=source, transaction=transaction, now_ms=now_ms, **message._asdict())
        return [record] if record and self._bad_rows.admits_message(record, message.prefix, transaction, lsn) else []

    def _outbox_record(self, message: Message, transaction: TransactionInfo, lsn: int) -> Record | None:
        assert self._outbox and self._outbox_reader
        try:
            route, key, value, headers = self._outbox_reader.event(message.content)
            topic, partitions = self._outbox_topics.open_for_message(route)
        except BadEvent as error:
            self._bad_rows.bad_message(self._outbox.topic, message.prefix, error, transaction, lsn)
            return None
        return with_headers((topic, value, key, 0 if key is None else partition_of(key, partitions)), headers)
