"""The streamed changes of a table without a key that wait for its backfill. They outlast a run that starts again."""

from connector.model.records import Record
from connector.model.wal import TransactionInfo
from connector.tempfiles import FrameFile, frame, on_disk

BATCH_BYTES = 4 << 20


class WaitingChanges:
    def __init__(self, directory: str | None) -> None:
        self._directory = directory
        self._file: FrameFile | None = None
        self._taken_to = 0
        self.since: TransactionInfo | None = None  # of the oldest change; None while there are none
        self.are_inserts = True

    def add(self, transaction: TransactionInfo, records: list[Record], *, is_insert: bool) -> None:
        self._file = self._file or FrameFile(self._directory)
        with on_disk():
            for record in records:
                self._file.append(frame(transaction.xid or 0, record))
        self.since = self.since or transaction
        self.are_inserts &= is_insert

    def take(self) -> list[tuple[int, Record]]:
        """The oldest records, each with its transaction's id. Only one batch, so that Kafka's pace bounds memory."""
        if not self._file:
            return []
        taken = []
        stop = min(self._file.size, self._taken_to + BATCH_BYTES)
        with on_disk():
            while self._taken_to < stop:
                xid, record, self._taken_to = self._file.read(self._taken_to)
                taken.append((xid, record))
        if self._taken_to == self._file.size:
            self.close()
        return taken

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        self._taken_to = 0
        self.since = None
        self.are_inserts = True
