"""The backfill of a table with a key: chunk after chunk, in the key's order.

A chunk is merged once the stream has everything that its snapshot saw, so it never runs ahead of an older change.
It leaves out the keys that later changes, already streamed, have touched (window.py), so it never undoes a newer
one. Its cursor is stored in the same Kafka transaction as its rows.

If we die here: the chunks in flight are read again, and none that was committed is.

Shown by tests/system/backfill/test_keyed.py and tests/system/backfill/test_under_load.py.
"""

from dataclasses import dataclass
from functools import partial

from connector import ports
from connector.backfill.chunk_reader import PAGE_BYTES_MAX, PAGE_ROWS_FIRST, next_page_rows
from connector.backfill.task import BackfillTask
from connector.backfill.window import DedupWindow
from connector.backfill.workers import Chunk, Steps
from connector.model.reads import Cursor, Page, RowQuery
from connector.model.tables import RowType, Table
from connector.model.wal import KeysByXid, Snapshot
from connector.tables.encoder_factory import TableEncoder


@dataclass(eq=False, kw_only=True)
class KeyedBackfill(BackfillTask):
    window: DedupWindow

    def __post_init__(self) -> None:
        super().__post_init__()
        self._streamed_row_type: RowType | None = None

    def steps(self) -> Steps:
        yield from self.barrier.wait()
        cursor = self.job.cursor
        rows_max = PAGE_ROWS_FIRST
        while True:
            rows_max = min(rows_max, self.reader.rows_max)
            chunk, page = yield from self._read(partial(self._read_page, cursor, rows_max))
            self.reader.put(chunk)
            self.reader.pace(len(page.lines))
            cursor = page.cursor
            rows_max = next_page_rows(rows_max, page.lines)
            del chunk, page  # so that the rows are freed once they are merged
            yield True
            if cursor is None:
                return

    def _read_page(self, cursor: Cursor | None, rows_max: int, reading: ports.TableSnapshot) -> tuple[Chunk, Page]:
        query = self._row_query(reading.table)
        snapshot = reading.snapshot
        read_at = self.clock.time()
        if not self._meter.has_begun:
            self._begin_measuring(reading.estimate(query, cursor))
        page = reading.page(query, cursor, rows_max, PAGE_BYTES_MAX)
        merge = partial(self._merge, reading.table, query, snapshot, page, read_at)
        return Chunk(self, merge, snapshot, sum(map(len, page.lines)), low_watermark=snapshot), page

    # In the pipeline's thread

    def observe(self, encoder: TableEncoder, keys: KeysByXid) -> None:
        self._streamed_row_type = encoder.row_type
        if not self.cancelled and not self.window.note(self.destination, keys):
            self.cancel()

    def _merge(self, table: Table, query: RowQuery, snapshot: Snapshot, page: Page, read_at: float) -> None:
        stale_keys = self.window.unseen_by(snapshot, self.destination)
        if stale_keys and self._streamed_row_type not in (None, table.row_type):
            self.cancel()  # the stream may have a later schema already
            return
        self._send_rows(table, query, page.lines, read_at, stale_keys)
        if self.cancelled:
            return
        self.job = self.job.model_copy(update={"cursor": page.cursor})
        if page.cursor:
            self.captures.advance_job(self.capture, self.job)
        else:
            self.captures.finish_job(self.capture, self.job)
