"""Chooses a partition by columns' values, as Debezium's PartitionRouting does with Java's hash codes."""

from functools import lru_cache

from connector.errors import MalformedMessage
from connector.events.encodings import java
from connector.events.plan import Kind

_INT_MAX = 2**31 - 1
CACHED_BYTES_MAX = 200


def partition_of_values(values: list[tuple[Kind, bytes]], partitions: int) -> int:
    """`values` has PostgreSQL's text of those that are not null. There is at least one."""
    hashes = (_cached(kind, text) if len(text) <= CACHED_BYTES_MAX else _hash(kind, text) for kind, text in values)
    return (sum(hashes) & _INT_MAX) % _INT_MAX % partitions


def _hash(kind: Kind, text: bytes) -> int:
    if kind is Kind.STRING:
        return java.hash_code(text.decode(errors="replace"))
    if kind is Kind.BOOLEAN:
        return 1231 if text == b"t" else 1237
    try:
        number = int(text)
    except ValueError:
        raise MalformedMessage("a column that chooses the partition does not hold a value of its type") from None
    return number if kind is Kind.INT else number ^ number >> 32


_cached = lru_cache(10_000)(_hash)
