"""PostgreSQL's sequences."""

from typing import NamedTuple

from connector.model.names import TableName


class ListedSequence(NamedTuple):
    oid: int
    name: TableName
    owned: bool  # a captured table owns it, or draws a default from it
    may_read: bool


class SequenceValue(NamedTuple):
    last_value: int
    increment: int
    used: bool  # False while it stands untouched at its start
    logged: bool
