"""Errors, sorted by what happens next. Any other exception is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager

SettingPath = tuple[str | int, ...]


class Transient(Exception):
    """Drop the session, back off, and start up again."""


class Reconnect(Transient):
    """Nothing has failed, but the stream must be asked for anew. The instance keeps its lock meanwhile."""


class Reload(Reconnect):
    def __init__(self) -> None:
        super().__init__("Going on with the new config")


class StreamingFailed(Reconnect):
    """PostgreSQL 14 to 18 cannot stream a transaction that alters a table again after rolling one ALTER back."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"PostgreSQL failed to decode a running transaction ({reason}), so streaming is off until the next start"
        )


class SmallTopic(Reconnect):
    def __init__(self, topic: str, limit_bytes: int) -> None:
        super().__init__(f"The topic {topic} takes at most {limit_bytes} bytes at once, so batches must be smaller")
        self.topic = topic


class SchemasLost(Transient):
    """The registry no longer has a schema that events were written with. The next start looks at all topics."""


class MayPass(Transient):
    """It is waited out by a connector that has run. At a start it is more likely a mistake, and stops the process."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix

    @property
    def as_mistake(self) -> "Fatal":
        return Fatal(f"{self.problem.rstrip('.')}.", self.fix)


class NoToken(MayPass):
    pass


class StandbysAreMissing(MayPass):
    """Patroni lets anyone be the synchronous standby until it has a real one. A start waits for that too."""


class OnlyStandby(Transient):
    """The one server that the DSN names is a standby."""


class Stopped(Exception):
    """A stop was requested while the session waited for something."""


class Fatal(Exception):
    """Stop, because another try would end the same way."""

    exit_code = 1
    tables: tuple[str, ...] = ()  # the tables that it is about, if many tables could have the same problem

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    @property
    def each(self) -> list["Fatal"]:
        return [self]

    def __str__(self) -> str:
        return f"{self.problem}\n  Fix: {self.fix}"


class TableError(Fatal):
    """It concerns one table. That table is held, or its backfill fails, unless `on_table_error` is `stop`."""


class TopicRefused(TableError):
    """Kafka does not let us create, describe or write a topic. If it is an internal one, the connector stops."""

    def __init__(self, problem: str, fix: str, topic: str) -> None:
        super().__init__(problem, fix)
        self.topic = topic


class NotRegistered(TableError):
    """Under `register: false`, the registry lacks a schema."""


class Problems(Fatal):
    """Several reasons to stop, reported together so that one round of fixes is enough."""

    def __init__(self, problems: list[Fatal]) -> None:
        super().__init__(problems[0].problem, problems[0].fix)
        self.problems = problems
        self.exit_code = max(problem.exit_code for problem in problems)

    @property
    def each(self) -> list[Fatal]:
        return [each for problem in self.problems for each in problem.each]

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class BadUsage(Fatal):
    """The command line or the config file is wrong."""

    exit_code = 2


class BadSetting(BadUsage):
    """A setting is wrong. The config file adds its own name and the line."""

    def __init__(self, path: SettingPath, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.path = path


class OutdatedConfig(Fatal):
    def __init__(self) -> None:
        super().__init__(
            "Another instance has run with a newer config since this one started, and this one would undo it.",
            "start it again with the present config. If it has that, check this machine's clock.",
        )


class Gap(Fatal):
    """Changes may be missing between what Kafka has and what PostgreSQL can still send."""

    exit_code = 3

    def __init__(self, finding: str, fix: str | None = None) -> None:
        self.finding = finding
        super().__init__(
            f"{finding} Changes may be lost, so nothing more is published.",
            fix
            or "if the config names the wrong server, slot or topic prefix, correct it. Otherwise run `walferry "
            "recover`, and start again: the tables are then backfilled and swept.",
        )


class ServerIsStandby(Fatal):
    def __init__(self) -> None:
        super().__init__(
            "The server is a standby. It does not show which transactions run on its primary, so a backfill could "
            "miss their rows.",
            "connect to the primary. With several hosts in `postgres.dsn` and no target_session_attrs, Walferry "
            "follows it. To spare the primary, name the standby in `postgres.stream_dsn` and `backfill.dsn`.",
        )


class Pooler(Fatal):
    def __init__(self) -> None:
        super().__init__(
            "This address takes no replication command, so it is a connection pooler.",
            "put the server's direct address in `postgres.dsn`. Providers often give the pooler another port, or "
            "`pooler` in its host name.",
        )


class MalformedMessage(Fatal):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"PostgreSQL sent a message that Walferry cannot read: {reason}.",
            "check that nothing between Walferry and the server alters the traffic, and report this "
            "with the server's version. The slot has not moved past the message.",
        )


class BadRow(TableError):
    """One row cannot be published, so `on_bad_row` applies."""


class BadKey(BadRow):
    def __init__(self, column: str, reason: str) -> None:
        super().__init__(
            f'The key column "{column}" cannot be written: {reason}.',
            "set such rows aside with `on_bad_row: dead_letter`, or give the table another `key` and a new `topic`.",
        )


class BadEvent(BadRow):
    """Of an outbox."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, f"{fix}{'; or ' if fix else ''}set such events aside with `on_bad_row: dead_letter`.")


class Incompatible(Exception):
    """The schema registry refuses a schema as the next version of its subject."""


class UnsafeToPublish(Fatal):
    """While this table is published, the application's updates and deletes fail."""


class Unlogged(Fatal):
    """The table's changes are not in WAL for now."""


class Undeliverable(TableError):
    """A change in the stream cannot be published. The catalog may not show why, so the status keeps it for `check`.

    It may be resolved by another config, by `topic` accepting `size_bytes`, or by the registry accepting `schema`.
    """

    def __init__(
        self,
        problem: str,
        fix: str,
        topic: str,
        *,
        size_bytes: int | None = None,
        schema: str | None = None,
        is_of_a_row: bool = False,
    ) -> None:
        super().__init__(problem, fix)
        self.topic = topic
        self.size_bytes = size_bytes
        self.schema = schema
        self.is_of_a_row = is_of_a_row  # so `on_bad_row` applies


class BadCondition(Fatal):
    """PostgreSQL cannot evaluate a backfill's `--where`."""


class TableBusy(Exception):
    """A table cannot be read just now, because of someone's lock. Try again soon."""


class TableLocked(TableBusy):
    """A streamed change waits for that. If it lasts, the table is held."""


class TableDropped(Exception):
    """The table has been dropped."""


@contextmanager
def collecting(problems: list[Fatal]) -> Iterator[None]:
    """Lets the next check run after one has failed."""
    try:
        yield
    except Fatal as error:
        problems.extend(error.each)


def together(problems: list[Fatal]) -> Fatal | None:
    if len(problems) > 1:
        return Problems(problems)
    return problems[0] if problems else None


def raise_all(problems: list[Fatal]) -> None:
    if error := together(problems):
        raise error
