"""`walferry check`: runs the start-up checks on all three servers. It changes nothing, and stops at no problem."""

import json
import re
import shlex
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from connector import ports
from connector.commands.offline import Offline
from connector.config import Settings
from connector.delivery import resume
from connector.delivery.slot_checks import check_features, check_free, check_lsns, check_two_phase, check_usable
from connector.errors import Fatal, MayPass, OnlyStandby, ServerIsStandby, Transient, collecting
from connector.events.schema import Schema, stored_type
from connector.kafka import logins
from connector.kafka.cluster import Kafka, open_kafka
from connector.kafka.optional_registry import open_registry
from connector.kafka.topics import Topics
from connector.model.names import sql_name
from connector.model.records import WantedTopic
from connector.model.server import FAILOVER_SINCE, ServerIdentity
from connector.monitoring import last_stop
from connector.monitoring.failover import check_failover
from connector.postgres import services
from connector.postgres.catalog import Catalog
from connector.postgres.connect import NO_REPLICATION, Connection, connect
from connector.postgres.probe import Prober
from connector.postgres.publication import Publication
from connector.postgres.sequences import SequenceReader
from connector.postgres.server import ServerQueries
from connector.postgres.standby import check_dsns
from connector.postgres.standby_tables import StandbyTables
from connector.postgres.stream_source import StreamSource, open_stream
from connector.postgres.table_reader import TableReader
from connector.sequences.publisher import published_values
from connector.sequences.selection import SequenceSelection
from connector.state.checkpoint import Checkpoint
from connector.state.snapshots import LatestValues
from connector.state.status import Stop
from connector.state.tables import CaptureState
from connector.state.topics import heartbeat_topic, internal_topics
from connector.tables import losses, problem_groups, schemas
from connector.tables.dead_letters import room_in
from connector.tables.destinations import DestinationChooser
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose
from connector.tables.discovery import Discoverer
from connector.takeover import other_plugin
from connector.takeover.adopt import TopicAdopter
from connector.takeover.preview import Comparison, TakeoverPreview


@dataclass
class Preview:
    table: str
    topic: str
    key: list[str]
    key_schema: Any
    value_schema: Any
    field_types: dict[str, str]
    share: str | None
    log_reason: str | None


@dataclass
class Report:
    problems: list[Fatal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tables: list[Preview] = field(default_factory=list)
    sql: list[str] = field(default_factory=list)
    acls: list[str] = field(default_factory=list)
    takes_over: bool = False
    takeover: list[Comparison] = field(default_factory=list)


class Check:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._report = Report(acls=_acls(settings))
        self._opened = ExitStack()
        # These stay None if their servers do not answer.
        self._kafka: Kafka | None = None
        self._registry: ports.SchemaRegistry | None = None
        self._checkpoint: Checkpoint | None = None
        self._service = services.PLAIN
        self._states: dict[str, CaptureState] = {}
        self._wanted: list[WantedTopic] = internal_topics(settings)

    def run(self) -> Report:
        check_dsns(self._settings)
        if self._settings.kafka.auth == "aws-msk-iam":
            self._report.notes.append("With IAM, MSK ignores ACLs. Allow the same in the role's policy instead.")
        with self._opened:
            for step in (
                self._open_kafka,
                self._open_registry,
                self._postgres,
                self._kafka_topics,
                self._losses,
                self._last_stop,
            ):
                with self._collecting():
                    step()
        self._report.problems = problem_groups.grouped(self._report.problems)
        return self._report

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        with collecting(self._report.problems):
            try:
                yield
            except OnlyStandby:
                raise ServerIsStandby from None
            except MayPass as error:
                raise error.as_mistake from None
            except Transient as error:
                fix = "check that the server is up, and its address in the config."
                if "max_wal_senders" in str(error):
                    fix = f"raise max_wal_senders to some N: {self._service.setting_fix('max_wal_senders', 'N')}"
                raise Fatal(f"{str(error).rstrip('.')}.", fix) from None

    def _open_kafka(self) -> None:
        kafka = self._opened.enter_context(open_kafka(self._settings))
        self._checkpoint = kafka.store.checkpoint(to_log_end=False)
        self._states = kafka.store.states(to_log_end=False) if self._checkpoint else {}
        self._kafka = kafka

    def _open_registry(self) -> None:
        registry = self._opened.enter_context(closing(open_registry(self._settings)))
        registry.reach()
        self._registry = registry
        schemas.check_metadata(self._settings, registry)

    def _kafka_topics(self) -> None:
        if self._kafka:
            self._kafka.topics.check(self._wanted)
            self._report.notes += [f"{warning}." for warning in self._kafka.topics.warnings]

    def _losses(self) -> None:
        if not self._kafka:
            return
        wanted = {topic.name for topic in self._wanted}
        states = [state for state in self._states.values() if state.captured and state.topic in wanted]
        logs = self._kafka.topics.logs([state.topic for state in states])
        for loss in losses.of_topics(states, logs, self._kafka.topics).values():
            self._report.notes.append(f"{loss.message}. The connector will fill it again.")
        written = [state for state in states if state.topic in logs and logs[state.topic].ends]
        if not self._registry:
            return
        for lost in losses.in_registry(written, self._registry):
            fix = "restore the registry with its old ids. Or start the connector, which sends the rows again."
            problem = losses.key_schema_is_lost(lost.state) if lost.key else Fatal(f"{lost}.", fix)
            self._report.problems += problem_groups.about(lost.state.table, [problem])

    def _last_stop(self) -> None:
        """Reports why the last run failed: the stream can hold an undeliverable change that no catalog shows."""
        if not self._kafka:
            return
        statuses = self._kafka.store.statuses()
        self._holds(is_running=any(status.is_running(time.time()) for status in statuses))
        last = next(iter(statuses), None)
        if not last or last.state != "failed":
            return
        if last.stop and self._would_recur(last.stop, self._kafka.topics):
            self._report.problems += problem_groups.about(last.stop.topic, [Fatal(last.stop.problem, last.stop.fix)])
        elif not (last.stop or self._report.problems):
            reason = " ".join((last.reason or "").split())
            self._report.notes.append(f"The last run stopped, with a problem that may be fixed by now: {reason}")

    def _holds(self, *, is_running: bool) -> None:
        """A running connector tries each cause again and again, so what it has stored is still true."""
        has_same_config = self._checkpoint and self._checkpoint.config_fingerprint == resume.config_fingerprint(
            self._settings
        )
        told = {each.problem for each in self._report.problems}
        for state in self._states.values():
            problem, _, fix = (state.reason or "").partition("\n  Fix: ")
            if state.phase != "held":
                self._report.notes += [f"{state.table} is {state.phase}."] if state.hold else []
            elif is_running and has_same_config and problem not in told:
                self._report.problems += problem_groups.about(state.table, [Fatal(problem, fix)])
            else:
                self._report.notes.append(f"{state.table} is held. Its changes are replayed once the cause is gone.")

    def _would_recur(self, stop: Stop, topics: Topics) -> bool:
        if stop.config != last_stop.config_hash(self._settings):
            return False
        if any((stop.problem, stop.fix) == (each.problem, each.fix) for each in self._report.problems):
            return False  # the report already has this problem
        if stop.size_bytes and stop.topic in topics.partition_counts():
            return stop.size_bytes > room_in(topics.smallest_batch_limit([stop.topic]) or 0)
        if stop.avro_schema and self._registry:
            return not self._registry.would_take(f"{stop.topic}-value", stop.avro_schema)
        return True

    def _postgres(self) -> None:
        settings = self._settings
        notes = self._report.notes
        connection = self._opened.enter_context(closing(connect(settings.postgres, pooler_safe=True)))
        server = ServerQueries(connection)
        self._service = server.service
        publication = Publication(connection, settings)
        source = None
        with self._collecting():
            before = server.wal()
            source = self._open_stream(server)
            server = ServerQueries(connection, source.standby)
            check_lsns(before, source.primary, server.wal())
        with self._collecting():
            server.check()
        slot = server.slot(settings.slot)
        if source:
            with self._collecting():
                self._resumption(server, publication, source.primary)
        if source and settings.backfill.dsn:
            with self._collecting(), closing(StandbyTables(settings, source.primary)) as standby:
                standby.check()
                if not standby.is_in_recovery:
                    notes.append("`backfill.dsn` leads to the primary, so backfills read from there.")
        if not slot:
            with self._collecting():
                server.check_room_for_slot()
            writers = list(server.writers(in_any_database=True).values())
            notes += [f"A first start would wait for {writer}." for writer in writers[:3]]
        notes += server.remarks(settings.slot)
        streams_from_primary = not source.standby if source else not settings.postgres.stream_dsn
        if settings.postgres.stream_dsn and streams_from_primary:
            notes.append("`postgres.stream_dsn` leads to the primary, so the slot is there.")
        if streams_from_primary:
            with closing(Prober()) as prober:
                copied = slot.failover if slot else connection.version >= FAILOVER_SINCE
                failover = check_failover(prober.failover_facts(connection, settings, failover_slot=copied))
                notes.append(f"{failover.in_words}.")
        self._tables(connection, server, publication)

    def _open_stream(self, server: ServerQueries) -> StreamSource:
        """Tests the right to replicate by connecting, since hosting providers grant it in different ways."""
        try:
            source = open_stream(self._settings.postgres, self._opened)
        except Fatal as error:
            if re.search(NO_REPLICATION, error.problem):
                raise Fatal(f"The role {server.role()} may not replicate.", server.replication_grant()) from None
            raise
        source.stream.close()  # it takes up a WAL sender
        return source

    def _resumption(self, server: ServerQueries, publication: Publication, identity: ServerIdentity) -> None:
        settings = self._settings
        checkpoint = self._checkpoint
        slot = server.slot(settings.slot)
        check_features(settings, identity)
        if checkpoint:
            # A connector that is running may have advanced the slot since its checkpoint was read.
            is_running = slot and slot.active_pid
            stream_facts = None if is_running else resume.StreamFacts(slot, publication.read(), len(self._states))
            resume.assess(checkpoint, settings, identity, stream_facts).raise_first()
        elif their_name := settings.postgres.debezium_slot:
            self._report.takes_over = True
            other_plugin.checked(their_name, server.slot(their_name), identity.database)
            if slot:
                check_usable(settings.slot, slot, identity.database)
            self._report.notes.append(f"This was checked as a takeover. To go on, {other_plugin.TAKE_OVER_PLUGIN}")
        elif slot and (settings.format == "debezium" or settings.has_outbox) and self._kafka and self._registry:
            check_usable(settings.slot, slot, identity.database)
            self._report.takes_over = True
            self._report.notes.append(
                f"The slot {settings.slot} is there already, so this was checked as a takeover. Stop Debezium, and run "
                "`walferry recover --keep-slot --no-backfill` before `walferry run`."
            )
        elif slot and self._kafka:
            check_free(settings.slot, slot, identity)
            self._report.notes.append(
                f"The slot {settings.slot} is there already. A first start would skip its backlog."
            )
        if slot:
            check_two_phase(settings, identity, slot)

    def _tables(self, connection: Connection, server: ServerQueries, publication: Publication) -> None:
        report = self._report
        kafka = self._kafka
        offline = Offline()
        discoverer = Discoverer(
            self._settings,
            server,
            Catalog(connection),
            publication,
            kafka.topics if kafka else offline,
            kafka.reader if kafka else offline,
            self._registry or offline,
        )
        purpose = Purpose.RUNNING if self._checkpoint else Purpose.FIRST_START
        discovery = discoverer.discover(self._states, Purpose.RECOVERY if report.takes_over else purpose)
        if kafka and self._registry:
            adopter = TopicAdopter(self._settings, server, kafka.topics, kafka.reader, self._registry)
            adopter.adopt(discovery)
            with self._collecting():
                report.takeover += self._takeover_preview(discovery, adopter, kafka, self._registry)
        report.problems += [*discovery.problems, *(problem for each in discovery.skipped.values() for problem in each)]
        report.problems += [problem for each in discovery.tables for problem in each.problems]
        left_out = (message for _, message in (*discovery.doubtful, *discovery.left_out))
        report.notes += [f"{warning}." for warning in (*discovery.warnings, *left_out)]
        for discovered in (*discovery.tables, *discovery.refused):
            problems: list[Fatal] = []
            with self._collecting(), collecting(problems):
                self._preview(discovered)
                discoverer.check_next_change(discovered)
            report.problems += problem_groups.about(discovered.match.name, problems)
        self._wanted += [topic for each in discovery.tables for topic in each.wanted_topics]
        report.sql = list(self._sql(discovery, server, publication, self._sequences(discovery)))

    def _takeover_preview(
        self, discovery: Discovery, adopter: TopicAdopter, kafka: Kafka, registry: ports.SchemaRegistry
    ) -> Iterator[Comparison]:
        taken_over = [(each, each.state) for each in discovery.tables if each.state and each.state.takeover]
        if not (taken_over and self._report.takes_over):
            return
        with closing(TableReader(self._settings, {})) as table_reader:
            preview = TakeoverPreview(self._settings, table_reader, kafka.reader, registry.schema)
            for discovered, state in taken_over:
                if state.is_outbox:
                    yield preview.of_outbox(discovered, kafka.topics.partition_counts())
                else:
                    yield preview.of_table(discovered, adopter.own_ends(discovered, state))

    def _preview(self, discovered: DiscoveredTable) -> None:
        match, mapping = discovered.match, discovered.mapping
        if discovered.table and mapping:
            outbox = match.entry.outbox
            key = [outbox.key] if outbox else match.entry.record_key or [column.name for column in mapping.key]
            key_schema = json.loads(discovered.key_schema or "null")
            types = {each.name: _type_in_short(each.schema) for each in mapping.layout.fields}
            value_schema = json.loads(mapping.layout.schema_text)
            self._report.tables.append(
                Preview(
                    str(match.name),
                    match.topic,
                    key,
                    key_schema,
                    value_schema,
                    types,
                    match.to.key_field and match.to.share,
                    discovered.log_reason,
                )
            )

    def _sequences(self, discovery: Discovery) -> Sequence[str]:
        if not self._settings.sequences:
            return []
        with closing(SequenceReader(self._settings.postgres, {}, pooler_safe=True)) as reader:
            sequences = SequenceSelection(self._settings.sequences, reader)
            stored = self._kafka.store.sequences(to_log_end=False) if self._kafka else LatestValues()
            published = published_values(self._settings, stored)
            has_run = self._checkpoint and self._checkpoint.config_fingerprint == resume.config_fingerprint(
                self._settings
            )
            with self._collecting():
                tables = [each.table for each in (*discovery.tables, *discovery.refused) if each.table]
                sequences.check(tables, published, strictly=not has_run)
            return [str(sequence.name) for sequence in sequences.chosen]

    def _sql(
        self, discovery: Discovery, server: ServerQueries, publication: Publication, sequences: Sequence[str]
    ) -> Generator[str]:
        role = server.role()
        everything = [*discovery.tables, *discovery.refused]
        tables = [each.table for each in everything if each.table]
        yield server.replication_grant()
        if tables:
            yield f"GRANT USAGE ON SCHEMA {', '.join(sorted({sql_name(t.name.schema) for t in tables}))} TO {role};"
            yield f"GRANT SELECT ON {', '.join(str(table.name) for table in tables)} TO {role};"
        if sequences:
            yield f"GRANT SELECT ON SEQUENCE {', '.join(sequences)} TO {role};"
        yield from self._later_grants(everything, role)
        if any(table.row_security for table in tables):
            yield f"ALTER ROLE {role} BYPASSRLS;"
        publishable = [(each.table, each.match.entry.where) for each in everything if each.table and each.mapping]
        if publishable and not publication.read():
            yield "-- With `postgres.manage_publication: false`, the role need not own the tables:"
            if len(publishable) < len(tables):
                yield "-- (Tables that cannot be published as they are now are left out. Fix those first.)"
            yield publication.as_sql(publishable)

    def _later_grants(self, all_tables: Sequence[DiscoveredTable], role: str) -> Iterator[str]:
        """Yields grants for tables and sequences made later. A new partition needs none: it is read via its root."""
        tables = [(each.match, each.table) for each in all_tables if each.table]
        wanted = {
            "TABLES": [table for match, table in tables if not match.is_named],
            "SEQUENCES": [table for _, table in tables] if self._settings.sequences else [],
        }
        for kind, among in wanted.items():
            for owner, schema in sorted({(sql_name(table.owner), sql_name(table.name.schema)) for table in among}):
                if owner != role:
                    whose = f"FOR ROLE {owner} IN SCHEMA {schema}"
                    yield f"ALTER DEFAULT PRIVILEGES {whose} GRANT SELECT ON {kind} TO {role};"


def _acls(settings: Settings) -> list[str]:
    """Returns the ACLs that the connector needs, as arguments of kafka-acls.sh."""
    user = shlex.quote(logins.principal(settings.kafka))
    add, prefix = f"--add --allow-principal {user}", f"{settings.topic_prefix}."
    rights = f"{add} --operation Create --operation DescribeConfigs --operation Read --operation Write"
    chooser = DestinationChooser(settings)
    entries = [entry for entry in settings.tables if not entry.outbox]
    exact = [chooser.choose(name, entry).topic for entry in entries if (name := entry.pattern.name)]
    named = sorted({topic for topic in (*exact, heartbeat_topic(settings)) if topic and not topic.startswith(prefix)})
    # What the topics of a pattern or an outbox begin with, as far as the config shows it.
    outboxes = filter(None, [settings.outbox_messages, *(entry.outbox for entry in settings.tables)])
    templates = [
        *(entry.topic or "" for entry in entries if not entry.pattern.name),
        *(each.topic for each in outboxes),
    ]
    templates += [route.topic for route in settings.topic_routes if templates]
    templates = [each.replace("{prefix}", settings.topic_prefix) for each in templates]
    starts = sorted({start for each in templates if (start := each.partition("{")[0]) and not start.startswith(prefix)})
    return [
        f"{add} --operation Write --transactional-id {settings.name}",
        f"{rights} --resource-pattern-type prefixed --topic {prefix}",
        f"{add} --operation Delete --topic {prefix}held",
        *(f"{rights} --topic {topic}" for topic in named),
        *(f"{rights} --resource-pattern-type prefixed --topic {start}" for start in starts),
    ]


def _type_in_short(schema: Schema) -> str:
    if schema.type == "array" and schema.items and not schema.name:
        return f"{_type_in_short(schema.items)}[]"
    if "precision" in (limits := stored_type(schema).parameters):
        return f"decimal({limits['precision']},{limits['scale']})"
    words = {"int32": "int", "int64": "long", "float32": "float", "float64": "double"}
    return schema.name.rpartition(".")[2] if schema.name else words.get(schema.type, schema.type)
