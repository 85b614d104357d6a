"""A task's side in the pipeline's thread: turns a chunk into records, at the place where the stream stands."""

from collections.abc import Container, Iterator, Sequence

from connector import pgoutput, ports
from connector.delivery.batcher import Batcher
from connector.delivery.position import PositionTracker
from connector.errors import BadRow
from connector.events.copy_rows import EncodedRows, ReadPosition, UnpositionedRows, encode_rows, with_position
from connector.model.records import RECORDS_PER_CALL, Record, record_bytes
from connector.model.tables import Table
from connector.model.timing import Clock
from connector.model.wal import TransactionInfo
from connector.tables.captures import Capture
from connector.tables.counts import READ
from connector.tables.dead_letters import BadRowHandler
from connector.tables.encoder_factory import TableEncoder
from connector.tables.encoders import EncoderCache
from connector.tables.outbox_topics import OutboxTopics


class ChunkMerger:
    def __init__(
        self,
        encoders: EncoderCache,
        bad_rows: BadRowHandler,
        outbox_topics: OutboxTopics,
        batcher: Batcher,
        tracker: PositionTracker,
        writer: ports.Writer,
        clock: Clock,
    ) -> None:
        self._encoders = encoders
        self._bad_rows = bad_rows
        self._outbox_topics = outbox_topics
        self._batcher = batcher
        self._tracker = tracker
        self._writer = writer
        self._clock = clock

    def encoder(self, capture: Capture, table: Table) -> TableEncoder:
        return self._encoders.for_read(capture, table)

    def next_position(self, read_at: float) -> ReadPosition:
        tracker = self._tracker
        ordinal = tracker.count_read()
        transaction = TransactionInfo(
            None, int(read_at * 1e6), tracker.epoch, tracker.confirm_lsn, tracker.previous_lsn
        )
        return ReadPosition(transaction, ordinal, int(self._clock.time() * 1000))

    def send(self, records: Sequence[Record], size_bytes: int | None = None) -> None:
        self._batcher.add(records, size_bytes)

    def send_rows(
        self,
        encoder: TableEncoder,
        lines: list[bytes],
        ahead: UnpositionedRows | None,
        read_at: float,
        skipped_keys: Container[bytes],
    ) -> int:
        """Sends an `r` event for each line of a COPY. Returns how many. `ahead` is what a worker has made of them."""
        position = self.next_position(read_at)
        transaction, ordinal, _ = position
        records: list[Record] = []
        size_bytes = 0
        if ahead and ahead.plan is encoder.plan:
            slices = with_position(encoder.transcoder, ahead, position, skipped_keys)
        else:
            slices = self._encoded(encoder, lines, position, skipped_keys)
        # In slices, since the records of a slice that is small enough need not be measured one by one.
        for encoded in slices:
            for line, error in encoded.bad_rows:
                row = pgoutput.copy_row(line, encoder.plan.width)
                self._bad_rows.bad_row(encoder, row, error, transaction, 0, ordinal)
            if encoded.size_bytes > self._bad_rows.harmless_bytes:
                kept = self._bad_rows.without_large(encoder, encoded.records, transaction, 0, ordinal)
                if len(kept) < len(encoded.records):
                    encoded.records = kept
                    encoded.size_bytes = sum(map(record_bytes, kept))
            records += encoded.records
            size_bytes += encoded.size_bytes
        self._batcher.add(records, size_bytes)
        encoder.capture.counts.add(READ, len(records), size_bytes, transaction.ts_us)
        return len(records)

    def _encoded(
        self, encoder: TableEncoder, lines: list[bytes], position: ReadPosition, skipped_keys: Container[bytes]
    ) -> Iterator[EncodedRows]:
        for at in range(0, len(lines), RECORDS_PER_CALL):
            some = lines[at : at + RECORDS_PER_CALL]
            if encoder.outbox:
                self._outbox_topics.forget_routes(encoder)
                some = [line for line in some if self._has_topic(encoder, line, position)]
            yield encode_rows(encoder.transcoder, some, position, skipped_keys)

    def _has_topic(self, encoder: TableEncoder, line: bytes, position: ReadPosition) -> bool:
        row = pgoutput.copy_row(line, encoder.plan.width)
        try:
            self._outbox_topics.open_for(encoder, row)
        except BadRow as error:
            self._bad_rows.bad_row(encoder, row, error, position.transaction, 0, position.ordinal)
            return False
        return True

    def truncate_event(self, encoder: TableEncoder, read_at: float) -> Record:
        transaction, ordinal, now_ms = self.next_position(read_at)
        records: list[Record] = []
        encoder.transcoder.truncate(transaction, 0, ordinal, now_ms, records)
        return records[0]

    def request_commit(self) -> int:
        """Returns the number of the commit that will cover all records so far."""
        return self._batcher.request_commit()

    def is_committed(self, number: int) -> bool:
        """Any thread may ask."""
        return self._writer.commits >= number
