"""Decides which value of a sequence to publish: the furthest so far, unless it was set back on purpose.

A crash or a failover can take a sequence back too, and that is no reset. Within one session it cannot happen,
since either ends the session. Between sessions, a sequence can only go back to its floor: the last value whose WAL
the stream has passed. So a value is a reset if it is behind the last one polled in this session or, at the first
poll, behind the floor.

Values are published by name, and a session follows each sequence by its OID. The topic has no OIDs, so at a start
a name stands for whichever sequence has it then.

Shown by tests/unit/sequences/test_high_water.py and tests/system/sequences/test_sequences.py.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from connector.model.names import TableName
from connector.model.sequences import SequenceValue

T = TypeVar("T")

Floors = dict[str, int | None]


class Published(NamedTuple):
    last_value: int
    increment: int
    reset: bool = False


class HighWaterMarks:
    def __init__(self, published: Mapping[TableName, Published], floors: Floors | None) -> None:
        self._published = dict(published)
        self._floors = {
            name: None if floors is None else floors.get(str(name), was.last_value) for name, was in published.items()
        }
        self._polled: dict[TableName, SequenceValue] = {}
        self._unmarked: dict[TableName, SequenceValue] = {}  # polled since the last `mark`
        self._marked: dict[TableName, SequenceValue] = {}
        self._marked_lsn = 0
        self._oids: dict[TableName, int] = {}
        # What the topic has under each name that has lost its sequence, or now belongs to another.
        self._displaced: dict[TableName, Published | None] = {}

    def follow(self, oids: Mapping[TableName, int]) -> None:
        """Sets the selected sequences. A renamed one keeps its state, and the state of unselected ones is dropped."""
        names = {oid: name for name, oid in oids.items()}
        moves: dict[TableName, TableName | None] = {}
        for old in self._published | self._polled:
            new = names.get(self._oids.get(old) or oids.get(old, 0))
            if new != old:
                moves[old] = new
        for name in filter(None, (*moves, *moves.values())):
            self._displaced.setdefault(name, self._published.get(name))
        self._published = _moved(self._published, moves)
        self._floors = _moved(self._floors, moves)
        self._polled = _moved(self._polled, moves)
        self._unmarked = _moved(self._unmarked, moves)
        self._marked = _moved(self._marked, moves)
        self._oids = dict(oids)

    def take(self, values: Mapping[TableName, SequenceValue]) -> dict[TableName, Published | None]:
        """What to publish after this poll. None stands for a tombstone."""
        updates: dict[TableName, Published | None] = {}
        for name, value in values.items():
            if value != self._polled.get(name):
                if event := self._event(name, value):
                    updates[name] = self._published[name] = event
                    if event.reset:
                        self._floors[name] = None
                        self._marked.pop(name, None)
                self._polled[name] = self._unmarked[name] = value
        for name, was in self._displaced.items():
            if now := self._published.get(name):
                is_reset = name in updates and now.reset
                updates[name] = now._replace(reset=is_reset or (was is not None and _is_behind(now, was)))
            elif was:
                updates[name] = None
        self._displaced = {}
        return updates

    @property
    def wants_mark(self) -> bool:
        return bool(self._unmarked) and not self._marked

    def mark(self, wal_lsn: int) -> None:
        """Notes that the WAL up to `wal_lsn` holds all polled values. `settle` makes them floors once it is passed."""
        self._marked = self._unmarked
        self._unmarked = {}
        self._marked_lsn = wal_lsn

    def settle(self, confirm_lsn: int) -> None:
        if confirm_lsn >= self._marked_lsn:
            self._floors |= {name: value.last_value if value.logged else None for name, value in self._marked.items()}
            self._marked = {}

    def floors(self) -> Floors:
        """The floors that differ from the published values. When the sequences are idle, there are none."""
        floors = ((name, self._floors.get(name), was) for name, was in self._published.items())
        return {str(name): floor for name, floor, was in floors if floor != was.last_value}

    def _event(self, name: TableName, value: SequenceValue) -> Published | None:
        now, increment = value.last_value, value.increment
        if not (was := self._published.get(name)):
            return Published(now, increment) if value.used else None
        sign = 1 if increment > 0 else -1
        earlier = self._polled[name].last_value if name in self._polled else self._floors.get(name)
        if sign * was.increment < 0 or (earlier is not None and sign * now < sign * earlier):
            return Published(now, increment, reset=True)
        furthest = sign * max(sign * now, sign * was.last_value)
        return None if (furthest, increment) == was[:2] else Published(furthest, increment)


def _is_behind(now: Published, was: Published) -> bool:
    return now.increment * was.increment < 0 or (now.last_value - was.last_value) * now.increment < 0


def _moved(by_name: dict[TableName, T], moves: Mapping[TableName, TableName | None]) -> dict[TableName, T]:
    return {new: value for old, value in by_name.items() if (new := moves.get(old, old)) is not None}
