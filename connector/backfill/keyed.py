"""The backfill of a table with a key: chunk after chunk, in the key's order.

A chunk joins once the stream has everything that its snapshot saw, so it never runs ahead of an older change.
It leaves out the keys that later changes, already streamed, have touched (backfill/window.py), so it never undoes
a newer one. Its cursor is stored in the same Kafka transaction as its rows.

If we die here: the chunks in flight are read again, and none that was committed is.

Shown by tests/system/backfill/test_keyed.py and tests/system/backfill/test_under_load.py.
"""

from functools import partial

from connector import ports
from connector.backfill.task import PAGE_BYTES_MAX, PAGE_ROWS_FIRST, BackfillTask, next_page_rows
from connector.backfill.workers import Chunk, Steps
from connector.model.reads import Cursor, Page, RowQuery
from connector.model.records import Record
from connector.model.tables import RowType, Table
from connector.model.wal import Snapshot
from connector.tables.encoders import TableEncoder


class KeyedBackfill(BackfillTask):
    _streamed_row_type: RowType | None = None

    def steps(self) -> Steps:
        yield from self.barrier.wait()
        cursor, rows_max = self.job.cursor, PAGE_ROWS_FIRST
        while True:
            rows_max = min(rows_max, self.site.page_rows_max())
            chunk, page = yield from self._read(partial(self._read_page, cursor, rows_max))
            self.site.worker.put(chunk)
            self.site.pace(len(page.lines))
            cursor, rows_max = page.cursor, next_page_rows(rows_max, page.lines)
            del chunk, page
            yield True
            if cursor is None:
                return

    def admit(self, encoder: TableEncoder, xid: int, records: list[Record]) -> bool:
        self._streamed_row_type = encoder.row_type
        if not self.cancelled and not self.site.window.note(self.topic, xid, (record[2] or b"" for record in records)):
            self.cancel()
        return True

    def _read_page(self, cursor: Cursor | None, rows_max: int, reading: ports.TableSnapshot) -> tuple[Chunk, Page]:
        row_query, snapshot, read_at = self._row_query(reading.table), reading.snapshot, self.site.clock.time()
        if self.estimate is None:
            self._begin_measuring(reading.estimate(row_query, cursor))
        page = reading.page(row_query, cursor, rows_max, PAGE_BYTES_MAX)
        join = partial(self._join, reading.table, row_query, snapshot, page, read_at)
        return Chunk(self, join, snapshot, sum(map(len, page.lines)), low_watermark=snapshot), page

    def _join(self, table: Table, row_query: RowQuery, snapshot: Snapshot, page: Page, read_at: float) -> None:
        stale = self.site.window.unseen_by(snapshot, self.topic)
        if stale and self._streamed_row_type not in (None, table.row_type):
            self.cancel()  # the stream may have a later schema already
            return
        sent = self._send_rows(table, row_query, page.lines, read_at, stale)
        if self.cancelled:
            return
        self.job = self.job.model_copy(update={"cursor": page.cursor, "rows": self.job.rows + sent})
        if page.cursor:
            self.site.captures.advance(self.capture, self.job)
        else:
            self._finish()
