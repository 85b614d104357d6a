"""Turns the stream's messages into records in the outbox. This is the hot loop."""

from connector import pgoutput, ports
from connector.core.journal import Journal
from connector.core.outbox import Outbox
from connector.core.progress import ALREADY_DELIVERED, Progress
from connector.errors import BadKey, Fatal, MalformedMessage
from connector.model import Lsn, Stamp
from connector.pgoutput import BEGIN, COMMIT, DELETE, INSERT, ROW_HEAD, TAG_AT, TUPLES_AT, UPDATE, XLOG_DATA
from connector.routing import Router

BACKLOG_US = 250_000


class Dispatcher:
    def __init__(
        self,
        stream: ports.Stream,
        progress: Progress,
        outbox: Outbox,
        router: Router,
        journal: Journal,
        clock: ports.Clock,
        until_lsn: int | None,
    ) -> None:
        self._stream = stream
        self._progress = progress
        self._outbox = outbox
        self._router = router
        self._journal = journal
        self._clock = clock
        self._until_lsn = 1 << 64 if until_lsn is None else until_lsn
        self._stamp = Stamp(None, 0, progress.epoch, 0)
        self.in_backlog = False

    @property
    def arrived(self) -> bool:
        """Whether each transaction that committed before `--until` has been dispatched."""
        return self._progress.confirm_lsn >= self._until_lsn

    def dispatch(self, messages: list[bytes]) -> None:
        progress, outbox, transcoders = self._progress, self._outbox, self._router.transcoders
        now, now_ms = self._clock.monotonic(), int(self._clock.time() * 1000)
        for message in messages:
            tag = message[TAG_AT] if len(message) >= TUPLES_AT and message[0] == XLOG_DATA else None
            if tag in (INSERT, UPDATE, DELETE):
                if outbox.full:
                    outbox.make_room(now)
                lsn, oid = ROW_HEAD.unpack_from(message)
                if (ordinal := progress.change(lsn)) == ALREADY_DELIVERED:
                    continue
                if transcoder := transcoders.get(oid) or self._router.transcoder(oid):
                    try:
                        outbox.grew(transcoder.change(message, self._stamp, lsn, ordinal, now_ms, outbox.records))
                    except (BadKey, MalformedMessage) as error:
                        raise self._placed(error, oid, lsn) from None
            elif tag == BEGIN:
                sent_us, commit_lsn, commit_us, xid = pgoutput.begin(message)
                if commit_lsn >= self._until_lsn:
                    progress.passed(commit_lsn)
                    return
                progress.begin(commit_lsn)
                self._stamp = Stamp(xid, commit_us, progress.epoch, commit_lsn)
                self.in_backlog = sent_us - commit_us > BACKLOG_US  # both by the server's clock
            elif tag == COMMIT:
                progress.commit(pgoutput.commit_end_lsn(message))
                outbox.end_transaction(now)
            else:
                self._rare(tag, message, now, now_ms)

    def _rare(self, tag: int | None, message: bytes, now: float, now_ms: int) -> None:
        if message[0] == pgoutput.KEEPALIVE:
            keepalive = pgoutput.keepalive(message)
            self._progress.passed(keepalive.wal_end)
            self._stream.answer(keepalive)
        elif tag == pgoutput.RELATION:
            self._router.announce_relation(pgoutput.relation(message))
        elif tag == pgoutput.TYPE:
            self._router.announce_type(pgoutput.type_(message))
        elif tag == pgoutput.TRUNCATE:
            if self._outbox.full:
                self._outbox.make_room(now)
            self._truncate(pgoutput.truncate(message), now_ms)
        elif tag != pgoutput.ORIGIN:
            raise MalformedMessage(f"it has the unknown tag {message[TAG_AT : TAG_AT + 1]!r}")

    def _truncate(self, truncate: pgoutput.Truncate, now_ms: int) -> None:
        if (ordinal := self._progress.change(truncate.lsn)) == ALREADY_DELIVERED:
            return
        for oid in truncate.oids:
            capture, transcoder = self._router.capture(oid), self._router.transcoder(oid)
            if not (capture and transcoder):
                continue
            state = capture.state
            if state.key:
                message = f"{state.table} was truncated, and {state.topic} still has its rows"
            else:
                message = f"{state.table} was truncated"
                self._outbox.grew(transcoder.truncate(self._stamp, truncate.lsn, ordinal, now_ms, self._outbox.records))
            self._journal.note("truncate", state.table, message)

    def _placed(self, error: Fatal, oid: int, lsn: int) -> Fatal:
        capture = self._router.capture(oid)
        assert capture
        return Fatal(f"{capture.state.table}, at {Lsn(lsn)}: {error.problem}", error.fix)
