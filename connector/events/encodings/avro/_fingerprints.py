"""Hashes each column of an event to four bytes. It is the specification of _native/fingerprints.pxi.

A column's hash depends on its value alone: not on its place, its union's order, or a map's. Null is 0, as is a
column that the event's schema lacks. So events of all of a table's schemas can be compared.
"""

import struct

from connector.events.encodings.avro.decode_plan import DecodePlan, Node, Step
from connector.events.encodings.summary import EventSummary
from connector.events.partitioner import MASK, mixed, murmur2


class Fingerprinter:
    def __init__(self, decode_plan: DecodePlan, seed: int) -> None:
        self._root = decode_plan.root
        self._seed = seed
        self._slots = {name.encode(): at for at, name in enumerate(decode_plan.fields)}
        self._row = struct.Struct(f"={len(decode_plan.fields)}I")

    def read(self, value: bytes) -> EventSummary:
        """Raises ValueError unless the value, after its frame, is exactly one event."""
        width = len(self._slots)
        self._value = value
        self._at = 0
        self._op = 0
        self._hashes = [0] * 2 * width
        self._xid: int | None = None
        self._take(5)
        self._walk(self._root)
        _require(self._at == len(value))
        return self._op, self._xid, self._row.pack(*self._hashes[:width]), self._row.pack(*self._hashes[width:])

    def _walk(self, node: Node) -> int:
        start = self._at
        digest = 0
        match node.step:
            case Step.FIXED:
                digest = murmur2(self._take(node.size), self._seed)
            case Step.NUMBER:
                self._number()
                digest = murmur2(self._value[start : self._at], self._seed)
            case Step.SIZED:
                digest = murmur2(self._sized(), self._seed)
            case Step.RECORD:
                for child in node.children:
                    digest = mixed(digest, self._walk(child))
            case Step.UNION:
                branch = self._number()
                _require(0 <= branch < len(node.children))
                digest = self._walk(node.children[branch])
            case Step.ARRAY | Step.MAP:
                digest = self._collection(node)
            case Step.XID:
                self._xid = self._number()
            case Step.OP:
                op = self._sized()
                _require(len(op) == 1)
                self._op = op[0]
            case Step.REMARK:
                self._remark()
        if node.slot >= 0:
            self._hashes[node.slot] = digest
        return digest

    def _collection(self, node: Node) -> int:
        digest = 1
        while count := self._number():
            if count < 0:
                self._number()  # the block's size
            _require(abs(count) <= len(self._value) - self._at)
            for _ in range(abs(count)):
                if node.step is Step.ARRAY:
                    digest = mixed(digest, self._walk(node.children[0]))
                else:
                    digest = digest + mixed(murmur2(self._sized(), self._seed), self._walk(node.children[0])) & MASK
        return digest

    def _remark(self) -> None:
        """Mixes a remark's text into its column's hash. Only the remark on an approximate value has a text."""
        row = self._sized()
        column = self._sized()
        self._sized()  # the remark's kind
        if self._number():
            text = self._sized()
            if column in self._slots:
                slot = self._slots[column] + (len(self._slots) if row == b"after" else 0)
                self._hashes[slot] = mixed(self._hashes[slot], murmur2(text, self._seed))

    def _number(self) -> int:
        bits = 0
        for shift in range(0, 64, 7):
            (byte,) = self._take(1)
            bits |= (byte & 0x7F) << shift & (1 << 64) - 1
            if byte < 0x80:
                return bits >> 1 ^ -(bits & 1)
        raise ValueError("the event does not fit its schema")

    def _sized(self) -> bytes:
        return self._take(self._number())

    def _take(self, count: int) -> bytes:
        _require(0 <= count <= len(self._value) - self._at)
        self._at += count
        return self._value[self._at - count : self._at]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the event does not fit its schema")
