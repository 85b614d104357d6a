"""A table's membership in the publication, and the rule for its row filter."""

from collections.abc import Collection
from typing import NamedTuple

from connector.errors import Fatal, UnsafeToPublish
from connector.model.tables import Table


class PublicationMember(NamedTuple):
    """A table's place in the publication."""

    version: str  # changes whenever what is published of the table may have changed
    filtered: bool
    all_columns: bool
    listed: bool = True  # False where it is published with its whole schema or database
    by_schema: bool = False
    filter_columns: frozenset[str] = frozenset()


class Unpublished(NamedTuple):
    """The tables, by their OIDs, that could not be brought in line with the config."""

    locked: dict[int, str]  # who holds the lock
    refused: dict[int, Fatal]


def check_filter(table: Table, filter_columns: Collection[str]) -> None:
    """PostgreSQL lets the identity shrink under a published row filter, and then refuses updates and deletes."""
    if outside := sorted(set(filter_columns) - table.identity_columns):
        raise outside_identity(table, f'"{outside[0]}"')


def outside_identity(table: Table, column: str) -> UnsafeToPublish:
    return UnsafeToPublish(
        f"The `where` of {table.name} uses {column}, which is outside the replica identity. Publishing that would "
        "make the application's updates and deletes fail.",
        f"use only the identity's columns, or ALTER TABLE {table.name} REPLICA IDENTITY FULL;",
    )
