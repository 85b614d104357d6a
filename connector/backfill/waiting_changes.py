"""The streamed changes of a table without a key that wait for its backfill. They outlast a run that starts again."""

from connector.model.records import RecordsByXid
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

    def begin(self, transaction: TransactionInfo) -> None:
        self.since = self.since or transaction

    def add(self, records: RecordsByXid, *, are_inserts: bool) -> None:
        """Call after `begin`."""
        self._file = self._file or FrameFile(self._directory)
        with on_disk():
            self._file.append(frame(0, records))
        self.are_inserts &= are_inserts

    def take(self) -> list[tuple[RecordsByXid, int]]:
        """The oldest records, with their size in the file. Only one batch, so that Kafka's pace bounds memory."""
        if not self._file:
            return []
        taken = []
        stop = min(self._file.size, self._taken_to + BATCH_BYTES)
        with on_disk():
            while (start := self._taken_to) < stop:
                _, records, self._taken_to = self._file.read(start)
                taken.append((records, self._taken_to - start))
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
