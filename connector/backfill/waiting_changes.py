"""The streamed changes of a table without a key that wait for its backfill. They outlast a run that starts again."""

from connector.backfill.spill import HeldRecords
from connector.model.records import Record
from connector.model.wal import TransactionInfo

BATCH_BYTES = 4 << 20


class WaitingChanges:
    def __init__(self, directory: str | None) -> None:
        self._directory = directory
        self._held: HeldRecords | None = None
        self.since: TransactionInfo | None = None  # of the oldest; None while there are none
        self.are_inserts = True

    def add(self, transaction: TransactionInfo, records: list[Record], *, is_insert: bool) -> None:
        self._held = self._held or HeldRecords(self._directory)
        self._held.extend(transaction.xid or 0, records)
        self.since = self.since or transaction
        self.are_inserts &= is_insert

    def take(self) -> list[tuple[int, Record]]:
        """The oldest, each with its transaction's id: one batch, so that Kafka's pace bounds the memory."""
        taken = self._held.take(BATCH_BYTES) if self._held else []
        if self._held and self._held.is_empty:
            self.close()
        return taken

    def close(self) -> None:
        if self._held:
            self._held.close()
        self._held, self.since, self.are_inserts = None, None, True
