"""Finds the transcoder for a row: by the Relation message of the row's own time, never today's catalog.

Schemas are registered here, when their first row is about to join the stream, and so in the stream's order.

If we die here: a schema may be registered that no event has yet, and the next start gets the same id for it.
Shown by tests/system/test_migrations.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from connector import pgoutput, ports
from connector.avro.encode import Transcoder
from connector.avro.formats import Format
from connector.avro.plan import Layout, Plan
from connector.avro.schema import Treatment
from connector.captures import Capture, Captures
from connector.core import columns, drift, evolution, keys
from connector.core.journal import Journal
from connector.errors import Busy, Fatal, Incompatible, MalformedMessage
from connector.model import Attribute, Column, Identity, Shape, Stamp, Table
from connector.state import KeyColumn


@dataclass(frozen=True, slots=True)
class Route:
    """How rows of one shape reach their topic."""

    topic: str
    transcoder: Transcoder
    capture: Capture
    shape: Shape
    treatments: Mapping[str, Treatment]
    plan: Plan


class Router:
    def __init__(
        self,
        captures: Captures,
        format_: Format,
        database: str,
        catalog: ports.Catalog,
        registry: ports.Registry,
        journal: Journal,
        *,
        expects_strangers: bool,
    ) -> None:
        self._captures = captures
        self.format = format_
        self._database = database
        self._catalog = catalog
        self._registry = registry
        self._journal = journal
        self._expects_strangers = expects_strangers  # in a publication that is not ours
        self._relations: dict[int, pgoutput.Relation] = {}
        self._types: dict[int, pgoutput.Type] = {}
        self._just_announced: pgoutput.Relation | None = None
        self._weak_partitions: dict[int, set[int]] = {}  # by their roots
        self._left_out: dict[int, float] = {}  # changes of these relations that commit below this
        self._reported: set[int] = set()
        self._reads: dict[str, tuple[Route, tuple[Attribute, ...]]] = {}
        self.routes: dict[int, Route] = {}

    def forget_routes(self) -> None:
        for cache in (self.routes, self._reads, self._left_out):
            cache.clear()

    def announce_relation(self, relation: pgoutput.Relation) -> None:
        """Nothing is planned yet: a partition is announced too, right after its root, whose rows it brings."""
        if self._relations.get(relation.oid) != relation or self._needs_catalog(relation.identity):
            self._relations[relation.oid] = relation
            self.routes.pop(relation.oid, None)
            self._left_out.pop(relation.oid, None)
        root, self._just_announced = self._just_announced, relation
        if root and root.identity is Identity.FULL and not self._captures.find(relation.name, relation.oid):
            above = self._captures.find(root.name, root.oid)
            if above and above.table and above.table.oid == root.oid and above.table.listed.kind != "p":
                return  # a replay can bring two descriptions together that have nothing to do with each other
            weak = self._weak_partitions.setdefault(root.oid, set())
            (weak.discard if relation.identity is Identity.FULL else weak.add)(relation.oid)

    def announce_type(self, type_: pgoutput.Type) -> None:
        self._types[type_.oid] = type_

    def capture(self, oid: int) -> Capture | None:
        self._just_announced = None
        if oid not in self._relations:
            raise MalformedMessage(f"a change came for the relation {oid} before its description")
        return self._captures.find(self._relations[oid].name, oid)

    def route(self, oid: int, stamp: Stamp) -> Route | None:
        """None if the change is to be left out. Raises Busy while the catalog is older than the change."""
        commit_lsn = stamp.commit_lsn
        if oid in self.routes or commit_lsn < self._left_out.get(oid, 0):
            return self.routes.get(oid)
        if not (capture := self.capture(oid)):
            self._left_out[oid] = float("inf")
            if not self._expects_strangers and oid not in self._reported:
                self._reported.add(oid)
                name = self._relations[oid].name
                self._journal.note("table_skipped", name, f"Changes of {name} are left out: it is not in `tables`")
            return None
        if self._catalog.is_altered_invisibly(oid, stamp.xid or 0):
            raise Busy
        shape, table = self._shape(self._relations[oid], capture), capture.table
        if table is None or table.shape != shape or self._needs_catalog(shape.identity):
            table = self._catalog.tables([oid], with_partitions=False).get(oid)
        if later := table or capture.table:
            shape = shape.completed_by(later.shape)
        if commit_lsn < capture.state.since_lsn and self._is_outdated(capture, shape, table):
            self._leave_to_backfill(capture, oid)
            return None
        doubtful = bool(self._weak_partitions.get(oid))
        if doubtful and not capture.state.key:
            self._captures.plan(capture, drift.READ)  # its deletes cannot be matched to rows
        self.routes[oid] = self._route(capture, shape, table, doubts_old_nulls=doubtful)
        return self.routes[oid]

    def route_for_read(self, capture: Capture, table: Table) -> Route:
        route, attributes = self._reads.get(capture.state.topic, (None, None))
        if not route or (route.shape, attributes) != (table.shape, table.attributes):
            route = self._route(capture, table.shape, table)
            self._reads[capture.state.topic] = route, table.attributes
        return route

    def _needs_catalog(self, identity: Identity) -> bool:
        """A Relation message never shows NOT NULL or a default, and under FULL not a change of key."""
        return identity is Identity.FULL or self.format.shows_constraints

    def _shape(self, relation: pgoutput.Relation, capture: Capture) -> Shape:
        remembered = capture.state.own_types
        streamed = (
            Column(name, self._catalog.column_type(oid, modifier, remembered, self._types.get(oid)), in_identity)
            for in_identity, name, oid, modifier in relation.columns
        )
        return Shape(relation.oid, relation.name, relation.identity, tuple(streamed))

    def _is_outdated(self, capture: Capture, shape: Shape, table: Table | None) -> bool:
        """Whether rows from before a new topic or field would bring back the very conflict that it was made to end."""
        try:
            capture.key(shape, table)
        except Fatal:
            return True
        if not (now := capture.table):
            return False
        topic = capture.state.topic
        layout = self.format.value_layout(topic, shape, capture.treatments(shape, table))
        present = self.format.value_layout(topic, now.shape, capture.treatments(now.shape, now))
        return evolution.born_outdated(capture.state, layout, present)

    def _leave_to_backfill(self, capture: Capture, oid: int) -> None:
        state = capture.state
        self._left_out[oid] = state.since_lsn
        message = (
            f"Changes of {state.table} from before its migration do not fit {state.topic}, and are left to a backfill"
        )
        self._journal.note("table_skipped", state.table, message)
        for job in (drift.READ, drift.SWEEP):
            self._captures.plan(capture, job)

    def _route(self, capture: Capture, shape: Shape, table: Table | None, *, doubts_old_nulls: bool = False) -> Route:
        state, key, treatments = capture.state, capture.key(shape, table), capture.treatments(shape, table)
        keys.check_shown(state.table, key, treatments)
        value = self.format.value_layout(state.topic, shape, treatments)
        types = evolution.next_types(state, shape, value, treatments)
        key_layout = self._key_layout(capture, shape, key)
        try:
            schema_id = self._registry.register(f"{state.topic}-value", value.schema)
        except Incompatible as refusal:
            raise evolution.refused(state, shape, value, str(refusal)) from None
        if schema_id != state.value_schema_id:
            self._journal.note("schema", state.table, f"Events in {state.topic} now have the schema {schema_id}")
        changes: dict[str, Any] = {"own_types": state.own_types | columns.own_types(shape)}
        if state.key and shape.oid == state.oid:
            changes["key"] = state.key.model_copy(update={"columns": key})
        self._captures.update(capture, types=types, value_schema_id=schema_id, **changes)
        plan = Plan(
            topic=state.topic,
            partitions=state.partitions,
            database=self._database,
            table=shape.name,
            width=len(shape.columns),
            value=value,
            value_schema_id=schema_id,
            key=key_layout,
            key_schema_id=state.key.schema_id if state.key else 0,
            doubts_old_nulls=doubts_old_nulls,
        )
        return Route(state.topic, Transcoder(plan), capture, shape, treatments, plan)

    def _key_layout(self, capture: Capture, shape: Shape, key: tuple[KeyColumn, ...]) -> Layout | None:
        state = capture.state
        if not (frozen := state.key):
            return None
        is_known = self._registry.schema(frozen.schema_id) == frozen.avro_schema
        if (
            not is_known
            and (schema_id := keys.registered(self._registry, state.topic, frozen.avro_schema)) != frozen.schema_id
        ):
            raise Fatal(
                f"The registry now gives the key schema of {state.topic} the id {schema_id}, not "
                f"{frozen.schema_id}. The id is part of every key, so all rows would move.",
                f"point `schema_registry.url` at the registry with the old ids, or give {state.table} a new `topic`.",
            )
        return self.format.key_layout(frozen.avro_schema, shape, [column.name for column in key])
