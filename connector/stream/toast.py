"""Fetches the TOAST values that an update left unchanged, which PostgreSQL does not send.

The value is read from the table, and only once the change's transaction is visible: before that, the table
would give an older value. The value may be newer than the change. The event's remark says so, and the newer change
follows in the stream. If the row is gone, a later event deletes the key. If the column has changed, or might be a
hidden column under another name, the whole row is backfilled. So the last event of a live key is complete.

In a backlog, values are read in batches, and each batch is read while the one before it is encoded.

Shown by tests/system/stream/test_toast.py.
"""

import logging
from collections.abc import Iterable
from itertools import islice, tee

from connector import ports
from connector.delivery.position import PositionTracker
from connector.errors import TableBusy, TableDropped, TableLocked
from connector.state.tables import Job
from connector.stream.toast_prefetcher import ToastPrefetcher
from connector.stream.toast_reads import FETCH_BYTES_MAX, Fetched, Values, read_values
from connector.tables.captures import Captures
from connector.tables.encoder_factory import TableEncoder

log = logging.getLogger(__name__)

FETCH_ROWS_FIRST = 16
PREFETCH_WAIT_S = 0.05
QUIET_TRIES = 3


class ToastFetcher:
    def __init__(
        self,
        rows: ports.TableReader,
        prefetcher: ToastPrefetcher,
        stream: ports.Stream,
        captures: Captures,
        tracker: PositionTracker,
    ) -> None:
        self._tracker = tracker
        self._rows = rows
        self._prefetcher = prefetcher
        self._stream = stream
        self._captures = captures
        self._fetched: dict[str, Fetched] = {}  # the last of each destination, the oldest first
        self._rows_max: dict[str, int] = {}
        self._durable_lsn = 0
        self._waits = 0  # how often the current row has had to wait

    def forget(self) -> None:
        self._fetched = {}
        self._prefetcher.take()

    def fetch(self, encoder: TableEncoder, xid: int, message: bytes, later: Iterable[bytes]) -> Values:
        """The values that the message lacks. Those of `later` messages are read ahead.

        Raises TableBusy, with what it waits for, if the values cannot be read yet.
        """
        if not (encoder.plan.key and encoder.may_fetch):
            return {}
        fetched = self._fetched.get(encoder.destination)
        if not (fetched and _serves(fetched, encoder, xid, message)):
            fetched = None  # so that its values are freed
            try:
                fetched = self._next_batch(encoder, xid, message, later)
            except TableDropped:
                self._waits = 0
                return {}
            except TableBusy as busy:
                if self._waits == QUIET_TRIES:
                    log.warning("To complete a row of %s, the stream waits for %s", encoder.capture.state.table, busy)
                self._waits += 1
                raise
            self._waits = 0
        if not fetched.is_durable:
            self._check_durable(fetched.snapshot.high_lsn)
            fetched.is_durable = True
        return fetched.values[message]

    def at_hand(self, encoder: TableEncoder, xid: int, message: bytes) -> Values | None:
        """For the fast path: what `fetch` would return without asking the server."""
        fetched = self._fetched.get(encoder.destination)
        if fetched and fetched.is_durable and _serves(fetched, encoder, xid, message):
            return fetched.values[message]
        return None

    def _next_batch(self, encoder: TableEncoder, xid: int, message: bytes, later: Iterable[bytes]) -> Fetched:
        # With several tables by turns, the next batch of this one is far off.
        is_alone = next(reversed(self._fetched), encoder.destination) == encoder.destination
        self._fetched.pop(encoder.destination, None)
        while self._prefetcher.is_reading(message):
            self._stream.wait(PREFETCH_WAIT_S, for_messages=False)
        fetched = self._prefetcher.take()
        while not (fetched and _serves(fetched, encoder, xid, message)):
            fetched = None
            later, ahead = tee(later)
            rows_max = self._rows_max.get(encoder.destination, FETCH_ROWS_FIRST)
            fetched = self._read(encoder, xid, [message, *islice(ahead, rows_max - 1)], rows_max)
            self._rows_max[encoder.destination] = fetched.next_rows
        self._keep(fetched)
        if self._prefetcher.is_free and is_alone:
            unread = (each for each in later if each not in fetched.values)
            if messages := list(islice(unread, fetched.next_rows)):
                self._prefetcher.request(encoder, messages, fetched.next_rows)
        return fetched

    def _read(self, encoder: TableEncoder, xid: int, messages: list[bytes], rows_max: int) -> Fetched:
        try:
            with self._rows.reading(encoder.row_type.oid) as reading:
                if reading.snapshot.sees_however_old(xid):
                    return read_values(encoder, encoder.transcoder, reading, messages, rows_max)
        except TableBusy as lock:
            raise TableLocked(str(lock) or f"a lock on {encoder.capture.state.table}") from None
        raise TableBusy("its transaction to become visible, as when a synchronous standby is away")

    def _keep(self, fetched: Fetched) -> None:
        capture, destination = fetched.encoder.capture, fetched.encoder.destination
        self._tracker.fetched(capture.state.id, fetched.snapshot.high_lsn)
        if fetched.keys_to_backfill:
            self._captures.plan_jobs(capture, Job(keys=fetched.keys_to_backfill, requested=True))
        self._rows_max[destination] = fetched.next_rows
        others = self._fetched
        while sum(each.size_bytes for each in others.values()) > FETCH_BYTES_MAX:
            del others[next(iter(others))]
        self._fetched = others | {destination: fetched}

    def _check_durable(self, lsn: int) -> None:
        """Raises TableBusy until the WAL is flushed up to `lsn`, since a crash can undo a commit that is visible."""
        if lsn > self._durable_lsn:
            if not self._rows.is_durable(lsn):
                raise TableBusy("the WAL to be flushed")
            self._durable_lsn = lsn


def _serves(fetched: Fetched, encoder: TableEncoder, xid: int, message: bytes) -> bool:
    return fetched.encoder is encoder and message in fetched.values and fetched.snapshot.sees_however_old(xid)
