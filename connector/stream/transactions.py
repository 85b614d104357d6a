"""Turns the stream into whole, committed transactions in commit order, whichever way PostgreSQL sent them.

The blocks of a running transaction and the rows of a prepared one go to a spool. At the commit they are replayed
between a Begin and a Commit, as if they had come then. So later stages see no difference, positions are the
same either way, and nothing uncommitted leaves this module.

The server does not always say that a savepoint was rolled back: not if its rows had been on the server's disk before
they were streamed. So before a replay, we ask the server for the outcome of each subtransaction.

The server describes a relation only when it thinks that we lack the description. A spooled description may yet be
rolled back, and a replayed one may be older than the current one. So descriptions are numbered as they arrive, a
prepared transaction gets copies of those that it relies on, and after a replay the newest is in force again.

A spool that overflows matters only if its transaction commits. Then everything before that commit is delivered, and
the next session asks for that transaction with streaming off: a non-streaming retry.

If we die here: the spools go, and PostgreSQL sends their transactions again from their first rows.

Shown by tests/unit/stream/test_transactions.py, tests/system/stream/test_streaming.py and
tests/system/stream/test_prepared.py.
"""

import re
from collections.abc import Iterator
from itertools import count, groupby, islice
from operator import itemgetter
from typing import NamedTuple

from connector import pgoutput, ports
from connector.errors import Fatal, Gap, MalformedMessage, Reconnect, Transient
from connector.events.transcoder import tags, without_xids
from connector.model.wal import Lsn
from connector.pgoutput import RELATION, ROW_TAGS, TAG_AT, XID_AT, XID_END
from connector.stream.spool import Spool, SpoolQuota

REPLAY_BYTES_MAX = 256 << 10
SUBXIDS_AT_ONCE = 10_000

_xid_of = itemgetter(slice(XID_AT, XID_END))
_oid_of = _xid_of  # of a row or a Relation outside a block
_NUMBER = pgoutput.SPARE_FIELD
_CHANGES = ROW_TAGS + b"TM"
_PLAIN = _CHANGES + b"BCYOk"
_ALIKE = re.compile(rb"B[BCIUD]*|[IUD]+|.", re.DOTALL)  # tags whose messages are spooled or passed on together


class NonStreamingRetry(NamedTuple):
    """A transaction that overflowed its spool, and is asked for again with streaming off."""

    commit: pgoutput.TransactionEnd
    message: bytes  # its Stream Commit or Commit Prepared


class SpoolOverflow(Reconnect):
    def __init__(self, reason: str, retry: NonStreamingRetry) -> None:
        super().__init__(
            f"The spool cannot hold the transaction that commits at {Lsn(retry.commit.lsn)} ({reason}), "
            "so Walferry asks PostgreSQL to send it again after its commit"
        )
        self.retry = retry


class TransactionAssembler:
    def __init__(
        self,
        stream: ports.Stream,
        server: ports.Server,
        quota: SpoolQuota,
        confirm_lsn: int,
        version: int,
        retry: NonStreamingRetry | None,
        *,
        streams_after_retry: bool,
    ) -> None:
        """`confirm_lsn` is the checkpoint's, and `version` the server's."""
        self._stream = stream
        self._server = server
        self._quota = quota
        self._confirm_lsn = confirm_lsn
        # Before 18, a prepared transaction that changed nothing has a Commit Prepared and no Prepare.
        self._commit_proves_prepare = version >= 18
        self._retry = retry
        self._streams_after_retry = streams_after_retry
        self._spools: dict[int, Spool] = {}
        self._block: Spool | None = None  # between Stream Start and Stream Stop
        self._preparing: tuple[int, Spool, set[bytes]] | None = None  # xid, spool, the relations described in it
        self._direct: int | None = None  # the xid of a prepared transaction that skips the spool: its commit is known
        self._relations: dict[bytes, bytes] = {}  # by OID: the newest Relation message that is in force
        self._numbers = count(1)
        self._batches: Iterator[list[bytes]] = iter(())
        self._peeked: list[bytes] = []
        self._peek_failure: Exception | None = None
        self.drained = True
        self.is_trickling = False

    @property
    def in_block(self) -> bool:
        return bool(self._block or self._preparing)

    def receive(self) -> list[bytes]:
        """Never waits. An empty result may also mean that the messages went to a spool: `drained` tells which."""
        if self._peek_failure:
            raise self._peek_failure
        if self._peeked:
            messages, self._peeked = self._peeked, []
            return messages
        return self._receive()

    def peek(self) -> list[bytes]:
        """What `receive` will return next, as far as it has arrived. An error waits for that call."""
        if not (self._peeked or self._peek_failure):
            try:
                self._peeked = self._receive()
            except (Transient, Fatal) as error:
                self._peek_failure = error
                self.drained = False
        return self._peeked

    def _receive(self) -> list[bytes]:
        if (batch := next(self._batches, None)) is not None:
            self.is_trickling = False
            return batch
        messages = self._stream.receive()
        self.is_trickling = self._stream.is_trickling
        self.drained = not messages
        if not self.in_block and not tags(messages).translate(None, _PLAIN):
            return messages
        self._batches = self._assemble(messages)
        return next(self._batches, [])

    @property
    def spooled_bytes(self) -> int:
        return self._quota.used_bytes

    def confirmed(self, slot_lsn: int) -> None:
        """Ends a non-streaming retry, by a reconnect, when the slot has passed the retried transaction.

        Any earlier, the server would stream that transaction again.
        """
        if self._retry and self._streams_after_retry and slot_lsn >= self._retry.commit.end_lsn:
            raise Reconnect("The transaction that the spool could not hold is delivered, so streaming is on again")

    def close(self) -> None:
        for spool in self._spools.values():
            spool.close()

    def _assemble(self, messages: list[bytes]) -> Iterator[list[bytes]]:
        batch: list[bytes] = []
        size_bytes = 0
        try:
            for run in _ALIKE.finditer(tags(messages)):
                for part in self._take(run[0][:1], messages[run.start() : run.end()]):
                    batch += part
                    size_bytes += sum(map(len, part))
                    if size_bytes >= REPLAY_BYTES_MAX:
                        yield batch
                        batch = []
                        size_bytes = 0
        except (SpoolOverflow, Gap):
            yield batch  # the messages before the error are valid
            raise
        except OSError as error:
            raise Transient(f"Cannot read the spool: {error}") from None
        yield batch

    def _take(self, kind: bytes, run: list[bytes]) -> Iterator[list[bytes]]:
        """Spools or passes on `run`, whose first message has the tag `kind`."""
        if kind in _CHANGES and self._block:
            for xid, changes in groupby(run, _xid_of):
                self._block.write(int.from_bytes(xid), without_xids(list(changes)))
        elif kind in _CHANGES and self._preparing:
            self._spool_prepared(kind, run, *self._preparing)
        elif kind == b"O" and (spool := self._block or (self._preparing[1] if self._preparing else None)):
            spool.write(spool.xid, run)
        elif kind == b"Y" and self._block:
            yield without_xids(run)
        elif kind in _PLAIN:
            yield run
        else:
            for message in run:
                yield from self._act_on(message)

    def _act_on(self, message: bytes) -> Iterator[list[bytes]]:
        match pgoutput.tag(message):
            case pgoutput.RELATION:
                yield self._describe(message)
            case pgoutput.STREAM_START:
                xid, first = pgoutput.stream_start(message)
                self._block = self._open(xid) if first and xid not in self._spools else self._spool(xid)
            case pgoutput.STREAM_STOP:
                self._block = None
            case pgoutput.STREAM_ABORT:
                xid, subxid = pgoutput.stream_abort(message)
                if xid == subxid:
                    self._drop(xid)
                elif xid in self._spools:
                    self._spools[xid].roll_back(subxid)
            case pgoutput.BEGIN_PREPARE:
                yield self._begin_prepare(pgoutput.transaction_end(message).xid)
            case pgoutput.PREPARE | pgoutput.STREAM_PREPARE:
                yield self._prepare(message)
            case pgoutput.STREAM_COMMIT | pgoutput.COMMIT_PREPARED:
                yield from self._commit(message, pgoutput.transaction_end(message))
            case pgoutput.ROLLBACK_PREPARED:
                self._drop(pgoutput.transaction_end(message).xid)
                yield [message]
            case _:
                yield [message]  # an unknown tag: passed on, to be refused after the messages before it

    def _describe(self, message: bytes) -> list[bytes]:
        message = message[: _NUMBER.start] + next(self._numbers).to_bytes(8) + message[_NUMBER.stop :]
        if self._block:
            self._block.write(int.from_bytes(_xid_of(message)), without_xids([message]))
            return []
        if self._preparing:
            xid, spool, described = self._preparing
            described.add(_oid_of(message))
            spool.write(xid, [message])
        self._relations[_oid_of(message)] = message
        return [message]

    def _begin_prepare(self, xid: int) -> list[bytes]:
        retry = self._retry
        if retry and (retry.commit.xid, retry.commit.lsn) == (xid, self._confirm_lsn):
            self._direct = xid
            return [retry.message, pgoutput.as_begin_and_commit(retry.message)[0]]
        self._preparing = xid, self._open(xid), set()
        return []

    def _spool_prepared(self, kind: bytes, run: list[bytes], xid: int, spool: Spool, described: set[bytes]) -> None:
        oids = set(map(_oid_of, run)) if kind in ROW_TAGS else set()
        if kind == b"T":
            oids = {oid.to_bytes(4) for message in run for oid in pgoutput.truncate(message).oids}
        for oid in (oids - described) & self._relations.keys():
            described.add(oid)
            spool.write(xid, [self._relations[oid]])
        spool.write(xid, run)

    def _prepare(self, message: bytes) -> list[bytes]:
        xid = pgoutput.transaction_end(message).xid
        self._preparing = None
        if self._retry and xid == self._direct:
            return [pgoutput.as_begin_and_commit(self._retry.message)[1]]
        if xid not in self._spools:  # the server found it rolled back before it had sent a row
            self._open(xid)
        return [message]

    def _commit(self, message: bytes, commit: pgoutput.TransactionEnd) -> Iterator[list[bytes]]:
        prepared = commit.gid is not None
        delivered = commit.lsn < self._confirm_lsn
        if prepared and commit.xid not in self._spools:
            if self._commit_proves_prepare and not delivered and commit.xid != self._direct:
                raise Gap(
                    f"The prepared transaction {commit.gid!r} committed at {Lsn(commit.lsn)}, and PostgreSQL did "
                    "not send its rows."
                )
            return
        spool = self._spool(commit.xid)
        if spool.overflow and not (prepared and delivered):
            yield [pgoutput.as_keepalive(commit.lsn)]
            raise SpoolOverflow(spool.overflow, NonStreamingRetry(commit, message))
        first, last = pgoutput.as_begin_and_commit(message)
        yield [message, first] if prepared else [first]
        if not spool.overflow:
            yield from self._replay(spool)
        yield [last]
        self._drop(commit.xid)

    def _replay(self, spool: Spool) -> Iterator[list[bytes]]:
        subxids = spool.subxids()
        aborted: set[int] = set()
        while some := set(islice(subxids, SUBXIDS_AT_ONCE)):
            aborted |= self._server.aborted(some)
        replayed: dict[bytes, bytes] = {}
        for subxid, frame in spool.frames():
            # A Relation has a frame to itself. Later rows may rely on it even if its subtransaction was rolled back.
            if frame[0][TAG_AT] == RELATION:
                replayed[_oid_of(frame[0])] = frame[0]
            elif subxid in aborted:
                continue
            yield frame
        for oid, relation in replayed.items():
            if (newest := self._relations.get(oid, relation))[_NUMBER] > relation[_NUMBER]:
                yield [newest]
            else:
                self._relations[oid] = relation

    def _open(self, xid: int) -> Spool:
        self._drop(xid)
        self._spools[xid] = Spool(self._quota, xid)
        return self._spools[xid]

    def _spool(self, xid: int) -> Spool:
        if xid not in self._spools:
            raise MalformedMessage(f"the transaction {xid} goes on, and never began")
        return self._spools[xid]

    def _drop(self, xid: int) -> None:
        if spool := self._spools.pop(xid, None):
            spool.close()
