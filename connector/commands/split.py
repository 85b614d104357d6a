"""Divides tables among several connectors, so that each gets about the same share of the writes."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from connector.model.tables import Table


class Share(NamedTuple):
    tables: list[Table]
    writes: int


def divide(tables: Sequence[Table], writes: Mapping[int, int], count: int) -> list[Share]:
    """`writes` are by OID, with partitions apart. The busiest table goes first, each time to the least busy share."""
    totals = Counter(
        {table.oid: sum(writes.get(each.oid, 0) for each in (table, *table.partitions)) for table in tables}
    )
    loads = [(0, 0, number) for number in range(count)]  # writes, tables, and the share's number
    numbers = {}
    for oid, total in totals.most_common():
        load, size, number = loads[0]
        heapq.heapreplace(loads, (load + total, size + 1, number))
        numbers[oid] = number
    return [
        Share([table for table in tables if numbers[table.oid] == number], load)
        for load, _, number in sorted(loads, key=lambda each: each[2])
    ]
