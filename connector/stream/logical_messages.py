"""Carries what applications write with pg_logical_emit_message.

A streamed transaction does not say which savepoint a message belongs to, so it would keep one that was rolled
back. That is why `messages` turns streaming off.

Shown by tests/system/test_messages.py.
"""

from collections.abc import Callable, Collection

from connector.delivery.position import Progress
from connector.events.envelopes.native.schema import native_source
from connector.events.metadata import Encoder
from connector.model.names import TableName
from connector.model.records import Record
from connector.model.wal import Stamp
from connector.pgoutput import Message

ALL, SOURCE = "*", "message"


class Messages:
    def __init__(
        self,
        encoder: Encoder,
        prefixes: Collection[str],
        database: str,
        progress: Progress,
        admits: Callable[[Record, str, Stamp, int], bool],
    ) -> None:
        self._encoder = encoder
        self._prefixes = frozenset(prefixes)
        self._database = database
        self._progress = progress
        self._admits = admits

    def records(self, message: Message, stamp: Stamp, now_ms: int) -> list[Record]:
        """None for a message that is not wanted, or is delivered already. `stamp` is of the open transaction.

        The caller counts a non-transactional one, once it is sure to go out.
        """
        progress, lsn = self._progress, message.lsn
        if self._prefixes.isdisjoint((message.prefix, ALL)):
            return []
        if not (progress.message(lsn) if message.transactional else lsn > progress.confirm_lsn):
            return []
        if not message.transactional:
            stamp, lsn = Stamp(None, now_ms * 1000, progress.epoch, lsn, previous_lsn=lsn), 0
        source = native_source(self._database, TableName("", ""), stamp, lsn, 0)
        record = self._encoder.record(source=source, stamp=stamp, now_ms=now_ms, **message._asdict())
        return [record] if self._admits(record, message.prefix, stamp, lsn) else []
