"""Decides which value of a sequence to publish: the furthest so far, unless it was set back on purpose.

A crash or a failover can take a sequence back too, and that is no reset. Within one session it cannot happen,
since either ends the session. Between two, it can only go back to its floor: the last value whose WAL the stream
has passed. So a value behind the last one of this session, or else behind the floor, was set there by someone.

Shown by tests/unit/test_extremes.py and tests/system/test_sequences.py.
"""

from collections.abc import Mapping
from typing import NamedTuple

from connector.model import SequenceValue, TableName

Floors = dict[str, int | None]


class Published(NamedTuple):
    last_value: int
    increment: int
    reset: bool = False


class Extremes:
    def __init__(self, published: Mapping[TableName, Published], floors: Floors | None) -> None:
        self._published = dict(published)
        self._floors = {
            name: None if floors is None else floors.get(str(name), was.last_value) for name, was in published.items()
        }
        self._polled: dict[TableName, SequenceValue] = {}
        self._unsettled: dict[TableName, SequenceValue] = {}  # polled since the last `mark`
        self._marked: dict[TableName, SequenceValue] = {}
        self._marked_lsn = 0

    def take(self, values: Mapping[TableName, SequenceValue]) -> dict[TableName, Published]:
        """What to publish after this poll."""
        news = {}
        for name, value in values.items():
            if value != self._polled.get(name):
                if event := self._event(name, value):
                    news[name] = self._published[name] = event
                    if event.reset:
                        self._floors[name] = None
                        self._marked.pop(name, None)
                self._polled[name] = self._unsettled[name] = value
        return news

    @property
    def wants_mark(self) -> bool:
        return bool(self._unsettled) and not self._marked

    def mark(self, wal_lsn: int) -> None:
        """The WAL up to here holds all that was polled."""
        self._marked, self._unsettled, self._marked_lsn = self._unsettled, {}, wal_lsn

    def settle(self, confirm_lsn: int) -> None:
        if confirm_lsn >= self._marked_lsn:
            self._floors |= {name: value.last_value if value.logged else None for name, value in self._marked.items()}
            self._marked = {}

    def floors(self) -> Floors:
        """Only those that differ from what is published, which at rest is none."""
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
