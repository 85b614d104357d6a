"""The replication connection: the instance's lock, slot commands, the stream and its status updates.

The slot moves only by `confirm`. Every other status update has a flush position of 0, which moves
nothing, and a write position of what was received, which lets the server shut down without waiting for
Kafka. A separate thread sends those, so they go on while the pipeline is blocked.

If we die here: the slot is at or behind the checkpoint, and the server releases the lock.

Shown by tests/system/runtime/test_outages.py.
"""

import re
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psycopg
from psycopg import pq, sql

from connector import pgoutput
from connector.config.settings import PostgresSettings
from connector.errors import Gap, StreamingFailed, Transient
from connector.model.server import FAILOVER_SINCE, ServerIdentity, StreamOptions, Timeline
from connector.model.wal import Lsn
from connector.postgres import instance_lock, receive_buffer
from connector.postgres.connect import classified, connect
from connector.postgres.copy_data import take_copy_data

RECEIVE_BYTES_MAX = 256 << 10
TRICKLE_BYTES = 32 << 10
STATUS_INTERVAL_S_MAX = 1.0
DEFAULT_TIMEOUT_MS = 60_000
STOP_S = 1.0
_UNDEFINED_OBJECT = "42704"
_NOT_IN_PREREQUISITE_STATE = "55000"
_INTERNAL_ERROR = "XX000"


class Replication:
    def __init__(self, settings: PostgresSettings) -> None:
        self.connection = connect(settings, replication=True)
        self.settings = settings
        self.endpoint = self.connection.endpoint
        self.is_on_standby = self.connection.info.parameter_status("in_hot_standby") == "on"
        self._pgconn = self.connection.pgconn
        self._lock = threading.Lock()  # libpq serves one thread at a time
        self._closed = threading.Event()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._streaming = False
        self._in_progress_too = False  # the server also sends transactions that have not ended
        self._received_lsn = 0
        self._heard_at = 0.0
        self._timeout_s = 0.0
        self._skipped: str | None = None
        self.is_trickling = False  # the last `receive` found little

    def try_lock(self, name: str, *, has_reserved: bool = False) -> bool:
        return instance_lock.try_lock(self.connection, name, has_reserved=has_reserved)

    def identify(self) -> ServerIdentity:
        ((system_id, timeline, flush_lsn, database),) = self.connection.rows("IDENTIFY_SYSTEM")
        return ServerIdentity(
            system_id, self._history(int(timeline)), database, Lsn.parse(flush_lsn), self.connection.version
        )

    def create_slot(self, name: str, still_waiting: Callable[[], None], *, two_phase: bool) -> int:
        """The server first waits for running transactions. Meanwhile `still_waiting` is called."""
        version = self.connection.version
        options = ["SNAPSHOT 'nothing'"]
        if two_phase:
            options.append("TWO_PHASE")
        if version >= FAILOVER_SINCE and not self.is_on_standby:
            options.append("FAILOVER")
        listed = f"({', '.join(options)})" if version >= 15 else "NOEXPORT_SNAPSHOT"
        command = sql.SQL("CREATE_REPLICATION_SLOT {} LOGICAL pgoutput " + listed)
        with classified():
            try:
                result = self._command(command.format(sql.Identifier(name)), still_waiting)
            except BaseException:
                # Without a cancel, the server would finish the slot later, and keep WAL that nobody reads.
                with suppress(psycopg.Error):
                    self.connection.cancel_safe(timeout=STOP_S)
                raise
            if result.status != pq.ExecStatus.TUPLES_OK:
                raise psycopg.errors.error_from_result(result)
            self.connection.last_result()
        return Lsn.parse((result.get_value(0, 1) or b"").decode())

    def drop_slot(self, name: str) -> None:
        self.connection.rows(sql.SQL("DROP_REPLICATION_SLOT {}").format(sql.Identifier(name)))

    def enable_failover(self, slot: str) -> None:
        self.connection.rows(sql.SQL("ALTER_REPLICATION_SLOT {} (FAILOVER true)").format(sql.Identifier(slot)))

    def start(self, slot: str, publication: str, lsn: int, options: StreamOptions) -> None:
        connection = self.connection
        timeout_ms = connection.value("SELECT setting::int FROM pg_settings WHERE name = 'wal_sender_timeout'")
        if not timeout_ms:
            # A server that is busy decoding answers only after half of this timeout, and never if it is 0.
            timeout_ms = DEFAULT_TIMEOUT_MS
            connection.rows("SET wal_sender_timeout = %s", timeout_ms)
        self._timeout_s = timeout_ms / 1000
        self._in_progress_too = options.streaming
        asked = [f"proto_version '{3 if options.two_phase else 2}'"]
        asked += [f"{name} 'on'" for name, wanted in options._asdict().items() if wanted]
        command = sql.SQL("START_REPLICATION SLOT {} LOGICAL {} (" + ", ".join(asked) + ", publication_names {})")
        names = sql.Identifier(publication).as_string().replace("'", "''")
        if connection.info.parameter_status("server_encoding") == "SQL_ASCII":
            # The server would end a UTF-8 stream at the first byte that is not UTF-8.
            connection.rows("SET client_encoding = 'SQL_ASCII'")
        connection.widen_buffer()
        connection.add_notice_handler(self._notice)
        self._heard_at = time.monotonic()
        with classified():
            receive_buffer.shrink_if_near(self._pgconn.socket)
            result = self._command(
                command.format(sql.Identifier(slot), sql.SQL(str(Lsn(lsn))), sql.SQL(f"'{names}'")),
                self._check_silence,
            )
            if result.status != pq.ExecStatus.COPY_BOTH:
                raise self._stream_error(result)
        self._streaming = True
        threading.Thread(target=self._keep_alive, name="status", daemon=True).start()

    def receive(self) -> list[bytes]:
        """The messages that have arrived, without waiting."""
        messages: list[bytes] = []
        free_bytes = RECEIVE_BYTES_MAX
        read_bytes = None
        with self._lock, classified():
            while True:
                size_bytes, ended = take_copy_data(self._pgconn, messages, free_bytes)
                if ended:
                    self._streaming = False
                    raise self._stream_error(self.connection.next_result(self._check_silence))
                free_bytes -= size_bytes
                if free_bytes <= 0:
                    break
                waiting_bytes = receive_buffer.waiting_bytes(self._pgconn.socket)
                if read_bytes is not None and waiting_bytes < TRICKLE_BYTES:
                    break
                self._pgconn.consume_input()
                read_bytes = (read_bytes or 0) + waiting_bytes
        self.is_trickling = free_bytes > 0 and (read_bytes or 0) < TRICKLE_BYTES
        if self._skipped:
            raise _publication_missing(self._skipped)
        if messages:
            self._heard_at = time.monotonic()
            self._received_lsn = max(self._received_lsn, pgoutput.wal_start(messages[-1]))
        else:
            self._check_silence()
        return messages

    def wait(self, timeout_s: float, *, for_messages: bool) -> None:
        """Returns early on `wake`."""
        poll = select.poll()
        poll.register(self._woken, select.POLLIN)
        if for_messages:
            with classified():
                poll.register(self._pgconn.socket, select.POLLIN)
        for ready, _ in poll.poll(timeout_s * 1000):
            if ready == self._woken.fileno():
                self._woken.recv(4096)
            else:
                self._heard_at = time.monotonic()  # part of a large message also shows that the server is alive

    def wake(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")

    def answer(self, keepalive: pgoutput.Keepalive) -> None:
        self._received_lsn = max(self._received_lsn, keepalive.wal_end)
        if keepalive.reply_requested:
            self._send_status(0)

    def confirm(self, lsn: int) -> None:
        """Lets the server forget everything below `lsn`."""
        self._send_status(lsn)

    def stop_streaming(self) -> None:
        """Ends the stream so that the server reads the last confirmation. Gives up after STOP_S.

        The server may go on sending a large transaction for longer than that.
        """
        self._closed.set()
        deadline = time.monotonic() + STOP_S
        with self._lock, suppress(psycopg.Error):
            if not self._streaming:
                return
            self._pgconn.put_copy_end()
            while time.monotonic() < deadline and (size := self._pgconn.get_copy_data(1)[0]) >= 0:
                if not size:
                    self.connection.pump(0.05)
            # The slot is released before the command's result is sent.
            while time.monotonic() < deadline and self._pgconn.is_busy():
                self.connection.pump(0.05)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self.connection.close()
        self._woken.close()
        self._waker.close()

    def _history(self, present: int) -> tuple[Timeline, ...]:
        """Each line of the history file has a parent timeline, and the LSN at which the next one left it."""
        content = b""
        if present > 1:
            with classified():  # bypasses psycopg, since older servers call the content bytea and send it raw
                result = self._command(sql.SQL("TIMELINE_HISTORY {}").format(present), self.connection.deadline(30))
                if result.status != pq.ExecStatus.TUPLES_OK:
                    raise psycopg.errors.error_from_result(result)
                self.connection.last_result()
            content = result.get_value(0, 1) or b""
        lines = re.findall(r"^\s*(\d+)\s+(\w+/\w+)", content.decode(errors="replace"), re.MULTILINE)
        numbers = [*(int(parent) for parent, _ in lines), present]
        begins = [0, *(Lsn.parse(lsn) for _, lsn in lines)]
        return tuple(map(Timeline, numbers, begins))

    def _keep_alive(self) -> None:
        while not self._closed.wait(min(STATUS_INTERVAL_S_MAX, self._timeout_s / 5)):
            with suppress(Transient):  # `receive` will meet the same fault
                self._send_status(0, reply_requested=True)

    def _send_status(self, flushed: int, *, reply_requested: bool = False) -> None:
        written = max(self._received_lsn, flushed)
        now_us = time.time_ns() // 1000
        with self._lock, classified():
            if not self._closed.is_set():
                self._pgconn.put_copy_data(
                    pgoutput.status_update(written, flushed, now_us, reply_requested=reply_requested)
                )
                self._pgconn.flush()

    def _check_silence(self) -> None:
        if time.monotonic() - self._heard_at > self._timeout_s:
            raise Transient(f"PostgreSQL has been silent for {self._timeout_s:g} s")

    def _command(self, command: sql.Composed, while_waiting: Callable[[], None]) -> pq.abc.PGresult:
        self._pgconn.send_query(command.as_string().encode())
        if result := self.connection.next_result(while_waiting):
            return result
        raise Transient("PostgreSQL gave no answer")

    def _notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # Where older servers fail on a publication that did not exist yet, 18 warns and skips the change.
        if notice.sqlstate == _NOT_IN_PREREQUISITE_STATE and notice.source_file == "pgoutput.c":
            self._skipped = notice.message_primary

    def _stream_error(self, result: pq.abc.PGresult | None) -> Exception:
        if result is None or result.status != pq.ExecStatus.FATAL_ERROR:
            return Transient("PostgreSQL ended the stream, as it does when it shuts down")
        error = psycopg.errors.error_from_result(result)
        message = error.diag.message_primary or ""
        if error.sqlstate == _UNDEFINED_OBJECT and "pgoutput" in (error.diag.context or ""):
            return _publication_missing(message)
        if error.sqlstate in (_UNDEFINED_OBJECT, _NOT_IN_PREREQUISITE_STATE):
            return Transient(f"PostgreSQL: {message}")  # the next start reads the slot's state, and says why
        if error.sqlstate == _INTERNAL_ERROR and self._in_progress_too:
            return StreamingFailed(message)
        if error.sqlstate == "22P05":
            return Gap(
                f"A row holds a character that the database's encoding does not define ({message}), and the stream "
                "cannot pass it. Correct the row first."
            )
        return error


def _publication_missing(message: str) -> Gap:
    return Gap(f"The publication did not exist when a change was written ({message}), and no slot can decode that.")
