"""`walferry init`: a first config for a database, with the tables that can be captured as they are."""

import json
import re
from collections.abc import Sequence
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

from pydantic import SecretStr
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from connector.commands.offline import Offline
from connector.commands.split import divide
from connector.config import Settings
from connector.config.settings import NAME, PostgresSettings
from connector.config.writing import WithReferences, add_comment, dump, name_part
from connector.errors import BadSetting, BadUsage, Fatal, collecting
from connector.model.names import counted
from connector.model.tables import Table
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect, without_password
from connector.tables import eligibility, selection
from connector.tables.discovered import Purpose
from connector.tables.discovery import Discoverer

LISTED_MAX = 8  # tables listed by name for one schema; a schema with more gets a pattern
_PARTITIONED = "partitioned: dropping a partition deletes its rows downstream, unless it has `on_truncate: ignore`"


class Events(NamedTuple):
    """The settings that depend on what reads the topics."""

    format: str
    encoding: str
    debezium: dict[str, str]


class Part(NamedTuple):
    name: str
    config: str
    table_count: int
    share_of_writes: float | None


class FirstConfigs:
    """It reads the database once, when it is made."""

    def __init__(self, dsn: str, name: str | None, brokers: str, registry: str | None, events: Events) -> None:
        if registry and events.encoding != "avro":
            raise BadUsage("--registry is only for Avro.", "leave it out, or choose other --readers.")
        if not dsn.strip():
            raise BadUsage("The DSN is empty.", "write it as postgresql://user@host:5432/database.")
        if name is not None and not re.fullmatch(NAME, name):
            raise BadUsage(
                f"--name: {name!r} is not allowed.", "use up to 63 letters, digits, dots, hyphens and underscores."
            )
        settings = PostgresSettings(dsn=SecretStr(dsn))
        try:
            self._public_dsn, self._has_password = without_password(settings)
        except BadSetting as error:
            raise BadUsage(
                f"The DSN {error.problem}", "write postgresql://user@host:5432/database, and set PGPASSWORD."
            ) from None
        with closing(connect(settings, pooler_safe=True)) as connection:
            name = name or re.sub(r"[^A-Za-z0-9_-]", "_", connection.info.dbname).lstrip("_-") or "walferry"
            discovered = _discover(Catalog(connection), name, settings, events)
            may_create = connection.value("SELECT has_database_privilege(current_database(), 'CREATE')")
            self._writes = Catalog(connection).writes()
        self._dsn, self._name, self._brokers, self._registry, self._events = dsn, name, brokers, registry, events
        self._tables = [table for table, _ in discovered]
        self._unfit = {table.oid: problems[0] for table, problems in discovered if problems}
        self._fit = [table for table in self._tables if table.oid not in self._unfit]
        self._manages = may_create and all(table.may_publish for table in self._fit)

    def whole(self) -> str:
        config = self._start(self._name)
        config["tables"] = _included(self._tables, self._unfit, manages=self._manages)
        if self._unfit:
            config["exclude_tables"] = _excluded(self._tables, self._unfit)
            add_comment(
                config,
                "exclude_tables",
                "these cannot be captured yet. Remove one, and `walferry check` prints its fix",
            )
        return self._finished(config)

    def split(self, count: int) -> list[Part]:
        """Each names its tables one by one, so that no two can ever capture the same."""
        if count > len(self._fit):
            raise BadUsage(
                f"--split {count}: the database has only {counted(len(self._fit), 'table')} that can be captured.",
                "choose a smaller number. Without --split, the config says what keeps the others out.",
            )
        if not re.fullmatch(NAME, f"{self._name}-{count}"):
            raise BadUsage(f"The name {self._name} has no room for a number.", "choose a shorter one with --name.")
        shares = divide(self._fit, self._writes, count)
        all_writes = sum(share.writes for share in shares)
        parts = []
        for number, share in enumerate(shares, 1):
            config = self._start(name := f"{self._name}-{number}")
            entries = config["tables"] = CommentedSeq()
            for table in share.tables:
                _append(entries, _entry(table), comment=_PARTITIONED if _is_partitioned(table) else None)
            add_comment(config, "tables", "add each new table to one of the connectors")
            if any(table.info.parents for table in self._tables):
                config["include_descendants"] = False
            route = {"regex": re.escape(name) + r"\.(.+)", "topic": f"{self._name}.{{1}}", "rename_schemas": "all"}
            config["topic_routes"] = [route]
            add_comment(config, "topic_routes", "so that a table keeps its topic if it moves to another connector")
            text = self._finished(config)
            parts.append(Part(name, text, len(share.tables), share.writes / all_writes if all_writes else None))
        return parts

    @property
    def left_out(self) -> list[str]:
        return [problem.problem for problem in self._unfit.values()]

    def _start(self, name: str) -> CommentedMap:
        config = CommentedMap(name=name)
        config.yaml_set_start_comment("Try it with `walferry check`, and then `walferry run`.")
        topics = "the topics" if name == self._name else "the connector's own topics"
        add_comment(config, "name", f"names the slot, the publication and {topics}; unique in the Kafka cluster")
        postgres = config["postgres"] = CommentedMap(dsn=self._public_dsn)
        if self._has_password:
            postgres["password"] = WithReferences("${PGPASSWORD}")
            add_comment(postgres, "password", "or ${file:/run/secrets/postgres}")
        if not self._manages:
            postgres["manage_publication"] = False
            add_comment(postgres, "manage_publication", "this role cannot make it: `walferry check` prints the SQL")
        if "sslpassword" in self._dsn:
            reminder = "Add the key's password to the DSN again, as sslpassword=${SSL_PASSWORD}"
            if self._manages:
                config.yaml_set_comment_before_after_key("tables", before=reminder, indent=2)
            else:
                postgres.yaml_set_comment_before_after_key("manage_publication", before=reminder, indent=2)
        return config

    def _finished(self, config: CommentedMap) -> str:
        events = self._events
        if events.format != "native":
            config["format"] = events.format
        if events.debezium:
            config["debezium"] = events.debezium
        if events.encoding != "avro":
            config["encoding"] = events.encoding
            add_comment(config, "encoding", "it cannot change later")
        config["kafka"] = {"bootstrap_servers": self._brokers}
        config.yaml_set_comment_before_after_key("kafka", before="sequences: [owned]")
        if events.encoding == "avro":
            config["schema_registry"] = {"url": self._registry or "http://localhost:8081"}
        return dump(config).removesuffix("\n")


def _discover(
    catalog: Catalog, name: str, postgres: PostgresSettings, events: Events
) -> list[tuple[Table, list[Fatal]]]:
    """Each table with what a first start would hold against it, as far as the catalog alone can tell."""
    settings = Settings.model_validate(
        {
            "name": name,
            "postgres": postgres,
            "tables": [{"table": "*.*", "backfill": False}],
            "include_descendants": False,
            "kafka": {"bootstrap_servers": "offline"},
            "schema_registry": {"url": "http://offline"} if events.encoding == "avro" else None,
            **{setting: value for setting, value in events._asdict().items() if value},
        }
    )
    offline = Offline()
    discoverer = Discoverer(settings, offline, catalog, offline, offline, offline, offline)
    roots = [info for info in catalog.listing() if info.is_table and not info.ancestors][: selection.TABLES_MAX]
    discovery = discoverer.discover({}, Purpose.FIRST_START, among=roots)
    found = {}
    for each in (*discovery.tables, *discovery.refused):
        assert each.table
        if each.table.may_publish:  # for the others, an administrator has to act anyway
            with collecting(each.problems):
                eligibility.check_readable(each.table)
        found[each.table.oid] = each.table, each.problems
    return [found[info.oid] for info in roots if info.oid in found]


def _included(tables: Sequence[Table], unfit: dict[int, Fatal], *, manages: bool) -> CommentedSeq:
    later = "those that are made later" if manages else "later ones once they are added to the publication"
    entries = CommentedSeq()
    for schema, group in groupby(tables, lambda table: table.name.schema):
        fit = [table for table in group if table.oid not in unfit]
        if len(fit) > LISTED_MAX:
            for table in filter(_is_partitioned, fit):
                _append(entries, _entry(table), comment=_PARTITIONED)
            _append(entries, f"{name_part(schema)}.*", comment=f"{len(fit)} tables, and {later}")
            continue
        for table in fit:
            _append(entries, _entry(table), comment=_PARTITIONED if _is_partitioned(table) else None)
    if not entries:
        _append(entries, "public.*", comment=f"all tables, and {later}")
    return entries


def _excluded(tables: Sequence[Table], unfit: dict[int, Fatal]) -> CommentedSeq:
    entries = CommentedSeq()
    for table in tables:
        if problem := unfit.get(table.oid):
            # The problem quotes names, and a newline in one would end the comment.
            _append(entries, _entry(table), comment=json.dumps(problem.problem)[1:-1])
    return entries


def _append(entries: CommentedSeq, entry: str, *, comment: str | None) -> None:
    list.append(entries, entry)  # CommentedSeq's own `append` sorts all earlier comments each time
    if comment:
        add_comment(entries, len(entries) - 1, comment)


def _is_partitioned(table: Table) -> bool:
    return table.info.kind == "p"


def _entry(table: Table) -> str:
    return ".".join(map(name_part, table.name))
