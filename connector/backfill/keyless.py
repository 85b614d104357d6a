"""The backfill of a table without a key: a `t` event, and then all rows of one snapshot.

Meanwhile the table's streamed changes wait in a file. Those that the snapshot saw are in its rows, and are
dropped. The others follow the last row.

If we die here: the job still stands, and begins again with a `t` and a snapshot that has all that waited.

Shown by tests/system/test_backfill.py.
"""

from collections.abc import Generator, Iterator
from functools import partial

from connector.backfill.disk import HeldRecords
from connector.backfill.feed import Piece, Steps
from connector.backfill.run import PAGE_BYTES_MAX, Gate, Run, Site
from connector.captures import Capture
from connector.errors import Busy, Gone
from connector.model import Record, Selection, Snapshot, Table
from connector.routing import Route
from connector.state import Job

LOOKOUT_S = 0.2


class KeylessRun(Run):
    def __init__(self, site: Site, capture: Capture, job: Job, gate: Gate) -> None:
        super().__init__(site, capture, job, gate)
        self._held = HeldRecords(site.settings.spool.directory)
        self._finished = False
        self._looked_out_at = 0.0

    def steps(self) -> Steps:
        yield from self.gate.wait()
        # So that the long read does not hold its lock while the stream catches up.
        yield from self._meet_stream(lambda: None)
        while True:
            while self.site.long_read:
                yield False
            self.site.long_read = self
            try:
                snapshot = yield from self._read_all()
                break
            except (Busy, Gone):
                pass
            finally:
                self.site.long_read = None
            yield from self._wait_for_lock()
        self.site.feed.put(Piece(self, partial(self._release, snapshot), snapshot))

    def admit(self, route: Route, xid: int, records: list[Record]) -> bool:
        if not self._finished:
            self._held.extend(xid, records)
        return self._finished

    def close(self) -> None:
        super().close()
        self._held.close()

    def _read_all(self) -> Generator[bool, None, Snapshot]:
        site, read_at = self.site, self.site.clock.time()
        with site.long_rows.reading(self.oid) as reading:
            table, snapshot, selection = reading.table, reading.snapshot, self._selection(reading.table)
            self._locked_out = False
            site.feed.put(
                Piece(self, partial(self._begin, table, read_at, reading.estimate(selection, None)), snapshot)
            )
            for batch in reading.everything(selection, PAGE_BYTES_MAX // 2):
                for lines in _cut(batch, site.page_rows_max()):
                    while not site.may_read():
                        self._look_out()
                        yield False
                    join = partial(self._join, table, selection, lines, read_at)
                    site.feed.put(Piece(self, join, snapshot, sum(map(len, lines))))
                    site.pace(len(lines))
                    self._look_out()
                    yield True
        return snapshot

    def _look_out(self) -> None:
        if (now := self.site.clock.monotonic()) - self._looked_out_at >= LOOKOUT_S:
            self._looked_out_at = now
            self.site.long_rows.give_way()

    def _begin(self, table: Table, read_at: float, estimate: int) -> None:
        self.job = self.job.model_copy(update={"rows": 0})
        self._begin_measuring(estimate)
        if self.site.settings.format == "debezium" and self.capture.state.value_schema_id is None:
            return  # its consumers expect no `t`, and the topic is empty
        stamp, ordinal, now_ms = self._stamp(read_at)
        records: list[Record] = []
        self.site.router.route_for_read(self.capture, table).transcoder.truncate(stamp, 0, ordinal, now_ms, records)
        self.site.outbox.add(records)

    def _join(self, table: Table, selection: Selection, lines: list[bytes], read_at: float) -> None:
        sent = self._send_rows(table, selection, lines, read_at, set())
        self.job = self.job.model_copy(update={"rows": self.job.rows + sent})

    def _release(self, snapshot: Snapshot) -> None:
        """A batch at a time, so that Kafka's pace bounds the memory."""
        if held := self._held.take(PAGE_BYTES_MAX):
            self.site.outbox.add([record for xid, record in held if not snapshot.sees(xid)])
        if self._held.is_empty:
            self._finished = True
            self._finish()
        else:
            self.site.feed.put_again(Piece(self, partial(self._release, snapshot)))


def _cut(lines: list[bytes], size: int) -> Iterator[list[bytes]]:
    return (lines[at : at + size] for at in range(0, len(lines), size))
