"""Carries what applications write with pg_logical_emit_message.

A streamed transaction does not say which savepoint a message belongs to, so it would keep one that was rolled
back. That is why `messages` turns streaming off.

Shown by tests/system/test_messages.py.
"""

from collections.abc import Collection

from connector.avro.own import Encoder
from connector.core.progress import Progress
from connector.model import Record, Stamp
from connector.pgoutput import Message


class Messages:
    def __init__(self, encoder: Encoder, prefixes: Collection[str], database: str, progress: Progress) -> None:
        self._encoder = encoder
        self._prefixes = frozenset(prefixes)
        self._database = database
        self._progress = progress

    def records(self, message: Message, stamp: Stamp, now_ms: int) -> list[Record]:
        """None for a message that is not wanted, or is delivered already. `stamp` is of the open transaction.

        The caller counts a non-transactional one, once it is sure to go out.
        """
        progress, lsn = self._progress, message.lsn
        if message.prefix not in self._prefixes:
            return []
        if not (progress.message(lsn) if message.transactional else lsn > progress.confirm_lsn):
            return []
        if not message.transactional:
            stamp, lsn = Stamp(None, now_ms * 1000, progress.epoch, lsn), 0
        source = {
            "db": self._database,
            "schema": "",
            "table": "",
            "txId": stamp.xid,
            "ts_us": stamp.ts_us,
            "epoch": stamp.epoch,
            "commit_lsn": stamp.commit_lsn,
            "lsn": lsn,
            "ordinal": 0,
        }
        return [self._encoder.record(source=source, **message._asdict())]
