"""Finds what is wrong after a round, from the tables, the topics and the config. It imports nothing of the product."""

import hmac
from collections import Counter

import psycopg

from tests.migrations.schema import PATTERN_SCHEMA, PUBLISHED

MASK_KEY = "pepper"
ROW_FILTER = "id % 5 <> 0"
_NATIVE = ("integer", "bigint", "numeric", "date", "timestamp")


def masked(text):
    return None if text is None else hmac.new(MASK_KEY.encode(), str(text).encode(), "sha256").hexdigest()


def hidden_names(entry):
    return {*entry.get("exclude", ()), *(name for name, column in entry.get("columns", {}).items() if "mask" in column)}


def _hashable(value):
    return tuple(value) if isinstance(value, list) else value


def _shortened(rows):
    return [tuple(value[:24] if isinstance(value, str) else value for value in row) for row in rows.elements()][:4]


class Judge:
    def __init__(self, connection, prefix, entries, topics, history):
        self._connection = connection
        self._prefix = prefix
        self._entries = entries  # the config's, by table name
        self._topics = topics
        self._history = history
        self._judged_rows = {}  # by topic, as they last were when it equalled its table
        self.comparisons = 0

    def findings(self, schema):
        self._topics.catch_up()
        findings = list(self._topics.complaints)
        states = [state for state in self._topics.states.values() if state["phase"] != "removed"]
        required = self._required(schema)
        for table in schema.tables:
            if table.is_partition:
                continue
            findings += self._blocked_writes(table)
            if not table.has_identity:
                continue
            own = [state for state in states if state["oid"] == table.oid]
            flowing = [state["topic"] for state in own if state["phase"] in ("backfilling", "streaming")]
            if table.oid in required and not (required[table.oid] in flowing if required[table.oid] else flowing):
                said = [(state["topic"], state["phase"], state["reason"]) for state in own]
                findings.append(f"{table.name} does not flow to {required[table.oid] or 'any topic'}. It has {said}")
            for topic in flowing:
                findings += self._differences(table, topic)
        for state in states:
            if state["oid"] not in schema.by_oid:
                findings += self._lost_rows(state)
        return findings

    def status_findings(self, schema):
        """For a running connector, whose status must name each table that it leaves out for want of an identity."""
        shown = {problem["table"] for problem in self._topics.status.get("tables", ())}
        findings = []
        for oid in self._required(schema):
            table = schema.by_oid[oid]
            names = {name for name, oids in self._history.holders.items() if oid in oids}
            if not (table.is_partition or table.partitioned or table.has_identity or names & shown):
                findings.append(f"{table.name} has no identity, and the status does not name it under `tables`")
        return findings

    def uncaptured(self, schema):
        """The names of the tables that must flow to a topic, and flow to none."""
        self._topics.catch_up()
        flowing = {state["oid"] for state in self._topics.states.values() if state["phase"] != "removed"}
        tables = [schema.by_oid[oid] for oid in self._required(schema) if oid not in flowing]
        return {table.name for table in tables if table.has_identity and not table.is_partition}

    def remember_rows(self):
        self._judged_rows = {
            (topic, state["oid"]): self._topics.sinks[topic].rows for topic, state in self._topics.states.items()
        }

    def _required(self, schema):
        """The oids of the tables that must be captured, each with its topic, or None if any will do."""
        required = {}
        for table in schema.tables:
            if table.schema == PATTERN_SCHEMA and table.suffix != "bak":
                required[table.oid] = None
        named = {}
        for name, entry in self._entries.items():
            table = schema.by_name.get(name) or self._renamed(schema, name)
            if table:
                named[table.oid] = entry.get("topic", f"{self._prefix}.{name}")
        for oid in named:
            for heir in schema.by_oid[oid].descendants:
                required.setdefault(heir.oid, f"{self._prefix}.{heir.name}")
        return required | named

    def _renamed(self, schema, name):
        """The table that keeps this name's topic, if it is certain that no other has had the name since."""
        holders = self._history.holders[name]
        table = schema.by_oid.get(next(iter(holders))) if len(holders) == 1 else None
        return table if table and table.suffix == "moved" and table.name not in self._entries else None

    def remember_holders(self):
        for state in self._topics.states.values():
            if state["phase"] != "removed":
                self._history.holders[configured_name(state)].add(state["oid"])

    def _blocked_writes(self, table):
        """A refusal is excused only until the connector has caught up with the migration."""
        try:
            self._connection.execute(f"UPDATE {table.own_rows} SET zone = zone WHERE {table.id} < 0")
        except psycopg.Error as error:
            return [f"The application still cannot update {table.name}: {error.diag.message_primary}"]
        return []

    def _lost_rows(self, state):
        topic, oid = state["topic"], state["oid"]
        kept = self._judged_rows.get((topic, oid))
        undisturbed = self._history.holders[configured_name(state)] == {oid}
        if oid in self._history.dropped_as_judged and undisturbed and kept:
            rows = self._topics.sinks[topic].rows
            if len(rows) < len(kept):
                return [f"{topic} had {len(kept)} rows when its table was dropped, and now has {len(rows)}"]
        return []

    def _differences(self, table, topic):
        self.comparisons += 1
        events = self._topics.sinks[topic].rows
        entry = self._entries.get(configured_name(self._topics.states[topic]), {})
        findings, names, expected, found = [], [], [], []
        for column, values in self._read(table):
            under_its_name = [_hashable(event.get(column.name)) for event in events]
            if column.from_secret and any(under_its_name):
                findings.append(f'{topic} has "{column.name}", which is computed from a hidden column')
            is_named = column.name in hidden_names(entry) & {"ssn", "email"}
            if is_named and set(under_its_name) & set(values) - {None}:
                findings.append(f'{topic} has "{column.name}" in clear, though the config hides that name')
            if column.name == PUBLISHED and PUBLISHED not in entry.get("columns", {}):
                continue  # an heir may or may not take `publish` from its ancestor
            if self._is_carried(column) and column.name not in entry.get("exclude", ()):
                wanted, got = self._best_reading(table, column, values, events)
                names.append(column.name)
                expected.append(wanted)
                found.append(got)
        in_table, in_topic = Counter(zip(*expected, strict=True)), Counter(zip(*found, strict=True))
        if in_table != in_topic:
            findings.append(
                f"{topic} differs from {table.name} {tuple(names)}\n"
                f"    only in the table: {_shortened(in_table - in_topic)}\n"
                f"    only in the topic: {_shortened(in_topic - in_table)}"
            )
        return findings

    def _is_carried(self, column):
        if column.secret == "excluded" or column.from_secret or column.generated == "v":
            return False
        return not column.generated or self._connection.info.server_version >= 180000

    def _best_reading(self, table, column, values, events):
        """The column's values as they should be, and as they are.

        A `rename` may have given it another field, and it may be hidden for a name that it once had.
        """
        forms = [[masked(value) for value in values] if column.secret else values]
        if self._history.may_be_hidden(table, column) and column.name != PUBLISHED:
            forms += [[masked(value) for value in self._texts(table, column)], [None] * len(values)]
        renames = {
            settings["rename"]
            for entry in self._entries.values()
            for settings in entry.get("columns", {}).values()
            if "rename" in settings
        }
        fields = [[_hashable(event.get(name)) for event in events] for name in (column.name, *sorted(renames))]
        fields[1:] = [field for field in fields[1:] if any(field) or not any(values)]
        readings = [(form, field) for form in forms for field in fields]
        return next((pair for pair in readings if Counter(pair[0]) == Counter(pair[1])), readings[0])

    def _read(self, table):
        def selected(column):
            if column.type.startswith(_NATIVE):
                return column.name
            return f"{column.name}::text[]" if column.type.endswith("[]") else f"{column.name}::text"

        rows = self._select(table, ", ".join(map(selected, table.columns)))
        return [(column, [_hashable(row[at]) for row in rows]) for at, column in enumerate(table.columns)]

    def _texts(self, table, column):
        return [row[0] for row in self._select(table, f"{column.name}::text")]

    def _select(self, table, expressions):
        condition = ROW_FILTER if table.family in self._history.filtered else "true"
        query = f"SELECT {expressions} FROM {table.own_rows} WHERE {condition} ORDER BY tableoid, ctid"
        return self._connection.execute(query, prepare=False).fetchall()


def configured_name(state):
    return ".".join(state["table"])
