"""Matches the config against the database's tables: which table goes to which topic.

A table is followed by OID and keeps its topic through a rename, unless another table takes its
configured name. Then the name wins. A table that inherits from a captured one is captured too.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from connector.config import Settings, TableSettings
from connector.config.patterns import pattern
from connector.errors import BadSetting, BadUsage, Fatal
from connector.model.names import TableName, counted, nearest
from connector.model.tables import RelationInfo
from connector.state.tables import CaptureState
from connector.tables.destinations import Destination, DestinationChooser, wanted_twice

TABLES_MAX = 10_000
_KINDS = {"v": "a view", "m": "a materialized view", "f": "a foreign table"}


@dataclass(frozen=True)
class TableMatch:
    name: TableName  # as configured
    to: Destination
    entry: TableSettings  # with what it inherits
    info: RelationInfo | None  # None once the table is dropped: WAL may still hold its last changes
    has_left: bool = False  # it is now a partition, or no descendant, and is matched only for its held changes
    is_descendant: bool = False  # no entry matches it, and it is captured with a table that it inherits from
    inherits: tuple[TableName, ...] = ()  # the tables whose hidden columns it has too

    @property
    def topic(self) -> str:
        return self.to.topic

    @property
    def destination(self) -> str:
        return self.to.name

    @property
    def is_named(self) -> bool:
        return self.entry.pattern.name is not None and not self.is_descendant


def match_tables(
    settings: Settings, listing: Sequence[RelationInfo], states: Iterable[CaptureState]
) -> list[TableMatch]:
    """Each table comes after those that it inherits from."""
    entries = _Entries(settings)
    states = list(states)
    chooser = DestinationChooser(settings, states)
    matches = _matched(chooser, entries, listing, states)
    if settings.include_descendants:
        matches = _with_descendants(chooser, entries, matches, listing, states)
    twice = wanted_twice([match.to for match in matches])
    for at, match in enumerate(matches):
        if match.to.may_be_shared and match.topic in twice:
            matches[at] = replace(match, to=chooser.choose(match.name, match.entry, is_wanted_twice=True))
    if len(matches) > TABLES_MAX:
        raise BadSetting(
            ("tables",),
            f"matches {len(matches):,} tables, and one connector takes up to {TABLES_MAX:,}.",
            "narrow the patterns, or divide the tables among several connectors.",
        )
    by_destination = {state.destination: state for state in states}
    hiding = {state.oid: state for state in states if state.seen and state.seen.hidden}
    finished: dict[TableName, TableMatch] = {}
    result = []
    for match in matches:
        further = (name for above in match.inherits if above in finished for name in finished[above].inherits)
        descendant = replace(match, inherits=(*match.inherits, *further))
        finished[match.name] = _with_hidden_columns(entries, descendant, by_destination.get(match.destination), hiding)
        result.append(finished[match.name])
    return result


def _matched(
    chooser: DestinationChooser, entries: "_Entries", listing: Sequence[RelationInfo], states: Sequence[CaptureState]
) -> list[TableMatch]:
    by_name = {info.name: info for info in listing if entries.admits(info)}
    by_oid = {info.oid: info for info in listing}
    known = [state for state in states if state.captured]
    held = {by_name[s.table].oid for s in known if s.table in by_name and entries.get(s.table)}
    matches: dict[TableName, TableMatch] = {}

    for state in known:
        name = state.table
        entry = entries.get(state.table)
        info = by_name.get(name) if entry else None
        renamed = by_oid.get(state.oid) if not info and state.oid not in held else None
        if renamed and not entries.admits(renamed):
            # It has become a partition, so its changes now come under its root's name.
            if entry and state.hold:
                matches[name] = TableMatch(name, _as_stored(state), entry, None, has_left=True)
            continue
        if renamed and not entries.excludes(renamed.name):
            info = renamed
            own_entry = entries.get(renamed.name)
            if own_entry and (own_entry.pattern.name or not entry):
                name = renamed.name
                entry = own_entry
        if entry:
            matches[name] = TableMatch(name, chooser.choose(name, entry, state), entry, info)

    taken = {match.info.oid for match in matches.values() if match.info}
    for name, info in by_name.items():
        if info.oid not in taken and (entry := entries.get(name)):
            matches[name] = TableMatch(name, chooser.choose(name, entry), entry, info)
    return list(matches.values())


def _as_stored(state: CaptureState) -> Destination:
    return Destination(state.topic, state.share, state.key_field, state.topic_chosen)


def _with_descendants(
    chooser: DestinationChooser,
    entries: "_Entries",
    matched: list[TableMatch],
    listing: Sequence[RelationInfo],
    states: Sequence[CaptureState],
) -> list[TableMatch]:
    by_oid = {match.info.oid: match for match in matched if match.info}
    ancestors = _ancestors(listing)
    descendants = {
        info.oid: (info, above)
        for info in sorted(listing, key=lambda info: len(ancestors.get(info.oid, ())))
        if (above := [by_oid[oid] for oid in ancestors.get(info.oid, ()) if oid in by_oid])
        and not entries.excludes(info.name)
    }
    matches = [match for match in matched if not (match.info and match.info.oid in descendants)]

    # As for any table, the name wins, and otherwise a topic follows its table through a rename.
    taken = {match.destination for match in matched}
    known = [s for s in states if s.captured and s.inherits and s.destination not in taken]
    names = {info.name for oid, (info, _) in descendants.items() if oid not in by_oid}
    known_by_name = {state.table: state for state in known}
    known_by_oid = {state.oid: state for state in known if state.table not in names}
    for oid, (info, above) in descendants.items():
        state = known_by_name.get(info.name) or known_by_oid.get(oid)
        match = by_oid.get(oid) or _descendant(chooser, info, state, above[0].entry, above[0].topic)
        filters = dict.fromkeys(each.entry.where for each in (match, *above) if each.entry.where)
        if filters and not match.is_named:
            where = next(iter(filters)) if len(filters) == 1 else " AND ".join(f"({text}\n)" for text in filters)
            match = replace(match, entry=match.entry.model_copy(update={"where": where}))
        matches.append(replace(match, inherits=tuple(each.name for each in above)))

    taken = {match.destination for match in matches}
    oids = {info.oid for info in listing}
    matched_oids = {match.info.oid for match in matches if match.info}
    for state in known:
        entry = next(filter(None, map(entries.get, state.inherits)), None)
        if not entry or state.destination in taken or entries.excludes(state.table):
            continue
        if state.oid not in oids:
            matches.append(_descendant(chooser, None, state, entry, state.topic))
        elif state.hold and state.oid not in matched_oids:
            matches.append(replace(_descendant(chooser, None, state, entry, state.topic), has_left=True))
    return matches


def _descendant(
    chooser: DestinationChooser,
    info: RelationInfo | None,
    state: CaptureState | None,
    above: TableSettings,
    its_topic: str,
) -> TableMatch:
    name = state.table if state else info.name if info else None
    assert name
    own_topic = above.topic if "{table}" in (above.topic or "") else None
    # Indexes are not inherited, so neither is the key.
    entry = above.model_copy(update={"topic": its_topic if above.shared else own_topic, "key": None})
    return TableMatch(name, chooser.choose(name, entry, state), entry, info, is_descendant=True)


def _ancestors(listing: Sequence[RelationInfo]) -> dict[int, list[int]]:
    """Each table's ancestors by INHERITS, the nearest first."""
    parents = {info.oid: info.parents for info in listing if info.parents}
    found = {}
    for oid in parents:
        above = list(parents[oid])
        for each in above:  # the list grows while it is walked
            above += [parent for parent in parents.get(each, ()) if parent not in above]
        found[oid] = above
    return found


def _with_hidden_columns(
    entries: "_Entries", match: TableMatch, state: CaptureState | None, hiding: Mapping[int, CaptureState]
) -> TableMatch:
    """Adds to the entry the hidden columns of the table's ancestors, and those that it had under an earlier name.

    A table keeps its values through NO INHERIT, and when it takes another captured table's name.
    """
    inherits = [*match.inherits, *(state.inherits if state else ())]
    if match.info and (former := hiding.get(match.info.oid)) and (match.is_named or state):
        inherits += [former.table, *former.inherits]
    inherits = [name for name in dict.fromkeys(inherits) if name != match.name]
    entry = match.entry
    for other in filter(None, map(entries.get, inherits)):
        own = {name for name, column in entry.columns.items() if column.mask or column.publish} | {*entry.exclude}
        excluded = [name for name in other.exclude if name not in own]
        masked = {
            name: entry.columns.get(name, column).model_copy(update={"mask": column.mask, "as_": None})
            for name, column in other.columns.items()
            if column.mask and name not in own
        }
        columns = {name: column for name, column in entry.columns.items() if name not in excluded}
        entry = entry.model_copy(update={"exclude": [*entry.exclude, *excluded], "columns": columns | masked})
    return replace(match, entry=entry, inherits=tuple(inherits)) if inherits else match


def captured(table: str, states: Iterable[CaptureState], *, absent_too: bool = False) -> list[CaptureState]:
    """The tables that a command's argument stands for: one name, or a pattern. There is at least one."""
    try:
        wanted = pattern(table)
    except ValueError:
        raise BadUsage(f"{table} is not a table name.", "write schema.table, or a pattern as in the config.") from None
    candidates = [state for state in states if state.captured and (absent_too or not state.absence)]
    by_name = {state.seen.name: state for state in candidates if state.seen}
    by_name |= {state.table: state for state in candidates}
    if found := {state.id: state for name, state in by_name.items() if wanted.matches(name)}:
        return sorted(found.values(), key=lambda state: state.table)
    if wanted.name is None:
        raise BadUsage(f"No captured table matches {table}.", "`walferry status --tables` lists them.")
    near = nearest(str(wanted.name), map(str, by_name), 0.8)
    fix = f"did you mean {near}?" if near else "`walferry status --tables` lists those that it does."
    raise BadUsage(f"The connector does not capture {wanted.name}.", fix)


def missing_tables(settings: Settings, listing: Sequence[RelationInfo], matches: Sequence[TableMatch]) -> list[Fatal]:
    """Tables that the config names, and that were never found."""
    matched = {match.name for match in matches}
    kinds = {info.name: info.kind for info in listing}
    problems: list[Fatal] = []
    for at, entry in enumerate(settings.tables):
        name = entry.pattern.name
        if name is None or name in matched:
            continue
        if name in kinds:
            problem = f"{name} is {_KINDS.get(kinds[name], 'not a table')}, which PostgreSQL cannot stream."
            fix = "name the tables behind it."
        else:
            near = nearest(str(name), [str(info.name) for info in listing if info.is_table])
            problem = f"the database has no table {name}."
            fix = f"did you mean {near}?" if near else "create it, or check the database in `postgres.dsn`."
        problems.append(BadSetting(("tables", at), problem, fix))
    return problems


def stranded_holds(matches: Sequence[TableMatch], states: Iterable[CaptureState]) -> list[Fatal]:
    """A new topic is made from its table. So held changes cannot pass to one once the table is dropped."""
    destinations = {match.name: match.destination for match in matches if not match.info}
    return [
        Fatal(
            f"{state.table} was dropped, so its held changes cannot go to another topic than {state.topic}.",
            "set its `topic` back, and end the hold in another way, such as `accept_type` or `walferry discard`.",
        )
        for state in states
        if state.hold and destinations.get(state.table, state.destination) != state.destination
    ]


def idle_patterns(settings: Settings, listing: Sequence[RelationInfo]) -> list[str]:
    patterns = [entry for entry in settings.tables if not entry.pattern.name]
    return [entry.table for entry in patterns if not any(entry.pattern.matches(info.name) for info in listing)]


def excluded_heirs(settings: Settings, listing: Sequence[RelationInfo], matches: Sequence[TableMatch]) -> list[str]:
    """A query of a parent shows its descendants' rows too, so a user may expect those in Kafka."""
    names = {match.info.oid: match.name for match in matches if match.info}
    heirs = (info for info in listing if settings.include_descendants and info.is_table and info.oid not in names)
    counts = Counter(parent for heir in heirs for parent in heir.parents if parent in names)
    return [
        f"`exclude_tables` leaves out {counted(count, 'table')} inheriting from {names[oid]}. Their rows reach no topic"
        for oid, count in counts.items()
    ]


class _Entries:
    """The config's entry for a name: its own, or else the first pattern that matches."""

    def __init__(self, settings: Settings) -> None:
        self._named = {entry.pattern.name: entry for entry in settings.tables if entry.pattern.name}
        self._patterns = [entry for entry in settings.tables if not entry.pattern.name]
        self._excluded = [pattern(text) for text in settings.exclude_tables]

    def get(self, name: TableName) -> TableSettings | None:
        if self.excludes(name):
            return None
        matching = (entry for entry in self._patterns if entry.pattern.matches(name))
        return self._named.get(name) or next(matching, None)

    def excludes(self, name: TableName) -> bool:
        return any(excluded.matches(name) for excluded in self._excluded)

    def admits(self, info: RelationInfo) -> bool:
        """A partition's changes come under its root's name, so only an entry of its own captures it."""
        return info.is_table and (not info.ancestors or info.name in self._named)
