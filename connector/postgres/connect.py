"""Opens connections with fixed session settings and a query deadline. Their errors become Transient or Fatal."""

import os
import re
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import abc, pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from connector import cloud_tokens
from connector.config.settings import PostgresSettings
from connector.errors import BadSetting, Fatal, OnlyStandby, Pooler, Transient

VERSION_MIN = 14
QUERY_DEADLINE_S = 30.0
# The server ends a session that is silent for this long in a transaction, or that reads nothing of what is sent.
SILENCE_S_MAX = 15.0

# Each of these changes the text of a value, and a server, database or role may set any of them.
SPELLING = {
    "DateStyle": "ISO, MDY",
    "TimeZone": "UTC",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "search_path": "pg_catalog",
    "quote_all_identifiers": "off",
    "standard_conforming_strings": "on",
}
_BEHAVIOUR = {
    "client_min_messages": "warning",
    "default_transaction_isolation": "read committed",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "jit": "off",
    "row_security": "off",  # an error, where rows would otherwise be hidden
    # With keepalives, the server notices that an instance has vanished, and releases its lock.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}
_DEFAULTS = {"application_name": "walferry", "connect_timeout": 10, "target_session_attrs": "primary"}

NO_REPLICATION = r"permission denied to start WAL sender|superuser or replication role|rds_replication"
_LOGIN_FAILED = r"(password|PAM|IAM \w+( account)?) authentication failed|no password supplied|access token"
_TOKEN_FIXES = {
    "aws-rds-iam": "allow this IAM role rds-db:connect, GRANT rds_iam to the user, and set "
    "rds.iam_auth_for_replication to 1 in the parameter group.",
    "gcp": "turn the flag cloudsql.iam_authentication on, add the account as an IAM user, and put it in the DSN.",
    "azure": "add the identity as a Microsoft Entra role of the server, and name that role in `postgres.dsn`.",
}
# libpq gives no SQLSTATE for a failed connection, so these patterns match the message. Each maps to its fix.
_REFUSALS = {
    _LOGIN_FAILED: "correct the user or the password.",
    r"no pg_hba.conf entry|pg_hba.conf rejects": "allow this user and host in pg_hba.conf.",
    r'(database|role) ".*" does not exist|not permitted to log in': "correct `postgres.dsn`.",
    NO_REPLICATION: "ALTER ROLE ... REPLICATION; or what `walferry check` prints for your provider.",
    r"certificate verify failed|root certificate file": "name the server's certificate authority with `sslrootcert`.",
    r"does not match host name": "connect by a name that the server's certificate has.",
    r"private key file|certificate authentication failed|valid client certificate": "correct `sslcert` and `sslkey`.",
    r"permission denied for database": "GRANT CONNECT on the database to this user.",
    r"invalid (integer|\w+) value|invalid port number|server does not support SSL": "correct `postgres.dsn`.",
}
IDLE_TOO_LONG = "25P03"
# SQLSTATE prefixes of transient errors: connection, rollback, resources, object in use, lock not available,
# operator intervention, system error.
_TRANSIENT_STATES = ("08", "40", "53", "55006", "55P03", "57", "58", IDLE_TOO_LONG)
LOCKED_OR_RENAMED = ("55P03", "40P01", "42P01", "3F000")

_WAITERS = "SELECT pid FROM pg_locks WHERE NOT granted AND {} = ANY (pg_blocking_pids(pid))"


class Connection(psycopg.Connection[tuple[Any, ...]]):
    money_digits: int
    pid: int  # a proxy can make up the one that libpq knows
    own_search_path: str  # what the server, the database, the role or the DSN gave the session, before ours
    may_have_our_slot: bool
    is_pooler_safe: bool
    _prepared_names: frozenset[str] = frozenset()
    _heartbeat: tuple[threading.Thread, threading.Event] | None = None

    def wait(self, gen: abc.PQGen[abc.RV], interval: float = 0.1, timeout: float | None = None) -> abc.RV:
        # Without a timeout, a query would wait for ever on a network that silently drops its packets.
        return super().wait(gen, interval, timeout or QUERY_DEADLINE_S)

    def rows(self, query: abc.QueryNoTemplate, *parameters: Any) -> list[tuple[Any, ...]]:
        with classified():
            cursor = self.execute(query, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def value(self, query: abc.QueryNoTemplate, *parameters: Any) -> Any:
        return self.rows(query, *parameters)[0][0]

    def prepare_once(self, name: str, query: str) -> None:
        """`name` has the types of the parameters too."""
        if name not in self._prepared_names:
            self.rows(f"PREPARE {name} AS {query}")
            self._prepared_names |= {name}

    def waiters_for(self, other: "Connection") -> list[int]:
        """The processes that wait for a lock which `other` holds. `other` may be this connection."""
        holder = "pg_backend_pid()" if other is self else other.pid
        return [pid for (pid,) in self.rows(_WAITERS.format(holder))]

    def start_heartbeat(self) -> None:
        """Keeps the open transaction alive while this process runs, until someone waits for one of its locks."""
        if not self._heartbeat:
            stop = threading.Event()
            thread = threading.Thread(target=self._beat, args=[stop], name="heartbeat", daemon=True)
            self._heartbeat = thread, stop
            thread.start()

    def stop_heartbeat(self) -> None:
        if self._heartbeat:
            thread, stop = self._heartbeat
            self._heartbeat = None
            stop.set()
            thread.join()

    def _beat(self, stop: threading.Event) -> None:
        # The connection's owner meets the same failure with its next statement.
        with suppress(psycopg.Error, Transient):
            while not stop.wait(SILENCE_S_MAX / 5):
                with self.lock:
                    if self.pgconn.transaction_status != pq.TransactionStatus.INTRANS:
                        continue
                    self.pgconn.send_query(_WAITERS.format("pg_backend_pid()").encode())
                    waiters = self.last_result()
                if not waiters or waiters.ntuples:
                    return

    def close(self) -> None:
        self.stop_heartbeat()
        super().close()

    def widen_buffer(self) -> None:
        """Grows libpq's input buffer with one large message.

        Until then libpq reads 16 kB at a time, and each wait for more can lose the GIL to another thread.
        """
        self.rows("SELECT repeat(' ', 500000)")

    def pump(self, timeout_s: float) -> bool:
        """Sends pending output and reads input, for commands that bypass psycopg. False if the wait timed out.

        Where there may be a heartbeat, hold `lock` to send such a command, and to take its last result.
        """
        sending = self.pgconn.flush()
        poll = select.poll()
        poll.register(self.pgconn.socket, select.POLLIN | (select.POLLOUT if sending else 0))
        ready = bool(poll.poll(timeout_s * 1000))
        self.pgconn.consume_input()
        return ready

    def next_result(self, while_waiting: Callable[[], None]) -> pq.abc.PGresult | None:
        while self.pgconn.is_busy():
            if not self.pump(0.5):
                while_waiting()
        return self.pgconn.get_result()

    def last_result(self) -> pq.abc.PGresult | None:
        last = None
        deadline = self.deadline(QUERY_DEADLINE_S)
        while result := self.next_result(deadline):
            last = result
        return last

    @staticmethod
    def deadline(seconds: float) -> Callable[[], None]:
        """Returns a function that raises Transient once `seconds` have passed."""
        due = time.monotonic() + seconds

        def check() -> None:
            if time.monotonic() > due:
                raise Transient(f"PostgreSQL has not answered for {seconds:g} s")

        return check

    @property
    def endpoint(self) -> dict[str, Any]:
        """The address of the server that this connection reached, whichever hosts the DSN lists."""
        return {"host": self.info.host, "hostaddr": self.info.hostaddr, "port": self.info.port}

    @property
    def version(self) -> int:
        return self.info.server_version // 10000


def parse_dsn(settings: PostgresSettings) -> dict[str, Any]:
    try:
        options: dict[str, Any] = conninfo_to_dict(settings.dsn.get_secret_value())
    except psycopg.ProgrammingError:
        # libpq's message quotes the string, password and all.
        raise BadSetting(
            ("postgres", "dsn"),
            "is not a connection string that libpq can read.",
            "write postgresql://user@host:5432/database, and put the password in `postgres.password`.",
        ) from None
    if "@" in options.get("host", "")[1:] or not re.fullmatch(r"[\d,]*", options.get("port", "")):
        raise BadSetting(
            ("postgres", "dsn"),
            "has no valid host and port. A password with `@` or `/` in it causes this.",
            "put the password in `postgres.password`.",
        )
    options.pop("replication", None)
    if settings.password is not None:
        options["password"] = settings.password.get_secret_value()
    return options


def without_password(settings: PostgresSettings) -> tuple[str, bool]:
    """The DSN in a form that may be shown, and whether a password was given."""
    options = parse_dsn(settings)
    public = {name: value for name, value in options.items() if name not in ("password", "sslpassword")}
    dsn = settings.dsn.get_secret_value()
    if "password" in options and "://" in dsn:
        dsn = re.sub(r"(://[^:@/]*):[^@/]*@", r"\1@", dsn, count=1)
    return dsn if conninfo_to_dict(dsn) == public else make_conninfo("", **public), "password" in options


def connect(
    settings: PostgresSettings,
    *,
    replication: bool = False,
    endpoint: dict[str, Any] | None = None,
    pooler_safe: bool = False,
) -> Connection:
    """A `pooler_safe` connection stays in one read-only transaction, so a pooler passes none of its settings on."""
    options = {**_DEFAULTS, **parse_dsn(settings), **(endpoint or {}), "client_encoding": "UTF8"}
    if replication:
        options["replication"] = "database"
    if settings.auth:
        options["password"] = _token(settings.auth, options)
        # These give a mode of their own, which may be stricter.
        has_mode = options.keys() & {"sslmode", "service"} or os.environ.keys() & {"PGSSLMODE", "PGSERVICE"}
        if not has_mode and options.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) != "system":
            options["sslmode"] = "require"
    try:
        # A replication connection takes no bound parameters, so the client binds them.
        connection = Connection.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.ClientCursor, **options
        )
    except psycopg.Error as error:
        reason = _one_line(error)
        if "unsupported startup parameter" in reason:
            raise Pooler from None
        refusals = {_LOGIN_FAILED: _TOKEN_FIXES[settings.auth]} if settings.auth else {}
        for symptom, fix in (*refusals.items(), *_REFUSALS.items()):
            if re.search(symptom, reason):
                raise Fatal(f"PostgreSQL refused the connection: {reason}", fix) from None
        has_one_server = "," not in f"{options.get('host')}{options.get('port')}"
        if has_one_server and "hot standby mode" in reason:
            raise OnlyStandby("PostgreSQL is a standby") from None
        if has_one_server:  # its further tries say the same again
            reason = reason.partition(" Multiple connection attempts failed")[0]
        raise Transient(f"Cannot connect to PostgreSQL: {reason}") from None
    connection.is_pooler_safe = pooler_safe
    connection.may_have_our_slot = not settings.stream_dsn
    try:
        if replication:
            _check_direct(connection)
        if pooler_safe:
            connection.rows("BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY")
        _prepare(connection, _timeouts(replication=replication), for_transaction=pooler_safe)
        if pooler_safe:
            connection.start_heartbeat()
    except BaseException:
        connection.close()
        raise
    return connection


def _token(auth: str, options: dict[str, Any]) -> str:
    host, user = options.get("host", ""), options.get("user")
    if not (host and user) or (auth == "aws-rds-iam" and "," in f"{host}{options.get('port')}"):
        problem = "needs a user and a host for `auth`, and for RDS only one host, since a token names it."
        raise BadSetting(("postgres", "dsn"), problem, "write postgresql://user@host:5432/database.")
    port = str(options.get("port") or 5432).partition(",")[0]
    return cloud_tokens.for_postgres(auth, host, int(port or 5432), user)


def sqlstate_of(error: Exception) -> str | None:
    """The SQLSTATE of the psycopg error that caused `error`, if one did."""
    return error.__cause__.sqlstate if isinstance(error.__cause__, psycopg.Error) else None


def passes(error: psycopg.Error) -> bool:
    """Whether the error is transient. One without a SQLSTATE counts as a connection failure."""
    return (error.sqlstate or _TRANSIENT_STATES[0]).startswith(_TRANSIENT_STATES)


@contextmanager
def classified() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        if passes(error):
            raise Transient(f"PostgreSQL: {_one_line(error)}") from error
        fix = error.diag.message_hint or "correct what the server reports."
        if error.sqlstate == "25006":
            fix = "turn default_transaction_read_only off for this role, or set `postgres.manage_publication: false`."
        if error.sqlstate == "42501":
            fix = "connect as a role that owns the tables, has CREATE on the database, and has REPLICATION."
        raise Fatal(f"PostgreSQL refused: {_one_line(error)} (SQLSTATE {error.sqlstate}).", fix) from error


def _check_direct(connection: Connection) -> None:
    """Refuses a pooler. Call it before any setting or lock, which a pooler would pass on to the application."""
    try:
        connection.rows("IDENTIFY_SYSTEM")
    except Fatal as error:
        raise Pooler() if sqlstate_of(error) == "42601" else error from None


def _timeouts(*, replication: bool) -> dict[str, str]:
    """The timeouts by which the server ends a silent session.

    A server that is blocked in sending obeys only `tcp_user_timeout`. The replication connection does not set that,
    since its stream may stay unread while Kafka is slow.
    """
    silence_ms = str(int(SILENCE_S_MAX * 1000))
    timeouts = {"idle_in_transaction_session_timeout": silence_ms}
    return timeouts if replication else timeouts | {"tcp_user_timeout": silence_ms}


def _prepare(connection: Connection, timeouts: dict[str, str], *, for_transaction: bool) -> None:
    if connection.version < VERSION_MIN:
        raise Fatal(f"This is PostgreSQL {connection.version}.", f"upgrade to {VERSION_MIN} or later.")
    connection.money_digits, connection.own_search_path, connection.pid = connection.rows(
        "SELECT pg_catalog.scale(1::pg_catalog.money::numeric), pg_catalog.current_setting('search_path'),"
        " pg_catalog.pg_backend_pid()"
    )[0]
    wanted = SPELLING | _BEHAVIOUR | timeouts
    connection.rows(
        "SELECT pg_catalog.set_config(name, value, %s)"
        " FROM ROWS FROM (pg_catalog.unnest(%s::text[]), pg_catalog.unnest(%s::text[])) AS wanted (name, value)"
        " WHERE pg_catalog.current_setting(name, true) IS NOT NULL",
        for_transaction,
        list(wanted),
        list(wanted.values()),
    )
    actual = dict(connection.rows("SELECT name, current_setting(name) FROM unnest(%s::text[]) name", list(SPELLING)))
    if actual != SPELLING:
        raise Fatal(
            "PostgreSQL did not keep this session's settings, so values could be misread.",
            "connect to the server directly, not through a pooler.",
        )


def _one_line(error: psycopg.Error) -> str:
    return " ".join((error.diag.message_primary or str(error)).split())
