"""Hashes each column of a JSON event to four bytes. It is the specification of the compiled one in _native/json.pxi.

A column's hash is that of its text. Null is 0, as is a column that the event lacks.
"""

import re
import struct
from collections.abc import Sequence

from connector.events.encodings.json.text import EVENT_DEPTH_MAX, elements, is_valid, members
from connector.events.encodings.summary import EventSummary
from connector.events.partitioner import mixed, murmur2


class Fingerprinter:
    def __init__(self, quoted_names: Sequence[bytes], seed: int, is_wrapped: bool) -> None:
        """An event that `is_wrapped` is the `payload` beside a schema."""
        self._slots = {name.decode("latin-1"): at for at, name in enumerate(quoted_names)}
        self._seed = seed
        self._is_wrapped = is_wrapped
        self._row = struct.Struct(f"={len(quoted_names)}I")

    def read(self, value: bytes) -> EventSummary:
        """Raises ValueError unless the value is exactly one event."""
        text = value.decode("latin-1")  # one character for each byte
        _require(is_valid(text, EVENT_DEPTH_MAX))
        if self._is_wrapped:
            text = dict(members(text)).get('"payload"', "null")
        hashes = {'"before"': [0] * len(self._slots), '"after"': [0] * len(self._slots)}
        op = xid = None
        for name, part in members(text):
            if part == "null":
                continue
            if name in hashes:
                for column, its_text in members(part):
                    if column in self._slots:
                        hashes[name][self._slots[column]] = 0 if its_text == "null" else self._hash(its_text)
            elif name == '"source"':
                xid = _xid(dict(members(part)).get('"txId"', "null"))
            elif name == '"op"':
                _require(len(part) == 3 and part[0] == '"')
                op = ord(part[1])
            elif name == '"remarks"':
                for remark in elements(part):
                    self._mix_in(dict(members(remark)), hashes)
        if op is None:
            raise ValueError("it has no op")
        return op, xid, self._row.pack(*hashes['"before"']), self._row.pack(*hashes['"after"'])

    def _mix_in(self, remark: dict[str, str], hashes: dict[str, list[int]]) -> None:
        """Only the remark on an approximate value has a text."""
        text = remark.get('"text"', "null")
        slot = self._slots.get(remark.get('"column"', ""))
        if text != "null" and slot is not None:
            row = hashes['"after"' if remark.get('"row"') == '"after"' else '"before"']
            row[slot] = mixed(row[slot], self._hash(text))

    def _hash(self, text: str) -> int:
        return murmur2(text.encode("latin-1"), self._seed)


def _xid(text: str) -> int | None:
    _require(bool(re.fullmatch("null|[0-9]{1,18}", text)))
    return None if text == "null" else int(text)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("it is not an event")
