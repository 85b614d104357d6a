"""What a backfill and a sweep of a table without a key share: one read of all its rows, in one snapshot."""

from collections.abc import Callable, Generator, Iterator

from connector import ports
from connector.backfill.task import PAGE_BYTES_MAX, BackfillTask
from connector.errors import TableBusy, TableDropped
from connector.model.reads import RowQuery

GIVE_WAY_EVERY_S = 0.2


class FullScanTask(BackfillTask):
    _gave_way_at = 0.0

    def _try_long_read(
        self, read: Callable[[ports.TableSnapshot], Generator[bool]]
    ) -> Generator[bool, None, Exception | None]:
        """Call only while `site.long_read` is free. Returns what made it give up, if anything did."""
        self.site.long_read = self
        try:
            with self.site.long_rows.reading(self.oid) as reading:
                self._lock = None
                yield from read(reading)
        except (TableBusy, TableDropped) as blocked_by:
            return blocked_by
        finally:
            self.site.long_read = None
        return None

    def _all_rows(self, reading: ports.TableSnapshot, row_query: RowQuery) -> Iterator[list[bytes] | None]:
        """None stands for a step in which no more may be read."""
        site, rows_max = self.site, self.site.page_rows_max()
        for batch in reading.everything(row_query, PAGE_BYTES_MAX // 2):
            for at in range(0, len(batch), rows_max):
                while not site.may_read():
                    self._give_way()
                    yield None
                site.pace(len(lines := batch[at : at + rows_max]))
                yield lines
                self._give_way()
            if not batch:
                self._give_way()
                yield []

    def _give_way(self) -> None:
        if (now := self.site.clock.monotonic()) - self._gave_way_at >= GIVE_WAY_EVERY_S:
            self._gave_way_at = now
            self.site.long_rows.abort_if_blocking()
