"""Finds the transcoder for a row: by the Relation message of the row's own time, never today's catalog."""

from connector import pgoutput, ports
from connector.avro import schema
from connector.avro.encode import Transcoder
from connector.avro.plan import Layout, Plan
from connector.captures import Capture, Captures, treatments
from connector.core import keys
from connector.core.journal import Journal
from connector.errors import Fatal, MalformedMessage
from connector.model import Column, Shape


class Router:
    def __init__(
        self,
        captures: Captures,
        database: str,
        catalog: ports.Catalog,
        registry: ports.Registry,
        journal: Journal,
    ) -> None:
        self._captures = captures
        self._database = database
        self._catalog = catalog
        self._registry = registry
        self._journal = journal
        self._by_name = {capture.state.table: capture for capture in captures.active}
        self._by_oid = {capture.state.oid: capture for capture in sorted(captures.active, key=lambda c: bool(c.table))}
        self._relations: dict[int, pgoutput.Relation] = {}
        self._types: dict[int, pgoutput.Type] = {}
        self.transcoders: dict[int, Transcoder | None] = {}  # None: not captured

    def announce_relation(self, relation: pgoutput.Relation) -> None:
        """Nothing is planned yet: a partition is announced too, though its rows come as its root's."""
        if self._relations.get(relation.oid) != relation:
            self._relations[relation.oid] = relation
            self.transcoders.pop(relation.oid, None)

    def announce_type(self, type_: pgoutput.Type) -> None:
        self._types[type_.oid] = type_

    def capture(self, oid: int) -> Capture | None:
        if oid not in self._relations:
            raise MalformedMessage(f"a change came for the relation {oid} before its description")
        return self._by_name.get(self._relations[oid].name) or self._by_oid.get(oid)

    def transcoder(self, oid: int) -> Transcoder | None:
        if oid not in self.transcoders:
            if capture := self.capture(oid):
                self.transcoders[oid] = Transcoder(self._plan(capture, self._shape(self._relations[oid])))
            else:
                name = self._relations[oid].name
                self._journal.note("table_skipped", name, f"Changes of {name} are left out: it is not in `tables`")
                self.transcoders[oid] = None
        return self.transcoders[oid]

    def _shape(self, relation: pgoutput.Relation) -> Shape:
        columns = (
            Column(name, self._catalog.column_type(oid, modifier, self._types.get(oid)), in_identity)
            for in_identity, name, oid, modifier in relation.columns
        )
        return Shape(relation.oid, relation.name, relation.identity, tuple(columns))

    def _plan(self, capture: Capture, shape: Shape) -> Plan:
        key = self._key_layout(capture, shape)
        state = capture.state
        value = schema.value_layout(state.topic, shape, treatments(capture.entry))
        return Plan(
            topic=state.topic,
            partitions=state.partitions,
            database=self._database,
            table=shape.name,
            width=len(shape.columns),
            value=value,
            value_schema_id=self._registry.register(f"{state.topic}-value", value.schema),
            key=key,
            key_schema_id=state.key.schema_id if state.key else 0,
        )

    def _key_layout(self, capture: Capture, shape: Shape) -> Layout | None:
        state, table = capture.state, capture.table
        if table is None or table.shape != shape:
            table = self._catalog.tables([shape.oid], with_partitions=False).get(shape.oid)
        columns = keys.follow_key(state, shape, table, capture.entry.key)
        if not (frozen := state.key):
            return None
        if (schema_id := self._registry.register(f"{state.topic}-key", frozen.avro_schema)) != frozen.schema_id:
            raise Fatal(
                f"The registry now gives the key schema of {state.topic} the id {schema_id}, not "
                f"{frozen.schema_id}. The id is part of every key, so all rows would move.",
                f"point `schema_registry.url` at the registry with the old ids, or give {state.table} a new `topic`.",
            )
        if columns != frozen.columns:
            capture.state = state.model_copy(update={"key": frozen.model_copy(update={"columns": columns})})
            self._captures.keep(capture.state, self._journal)
        return schema.key_layout(frozen.avro_schema, shape, [column.name for column in columns])
