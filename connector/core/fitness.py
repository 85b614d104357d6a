"""Whether a table can be published without harm to the application, and without a quiet loss."""

from collections.abc import Mapping

from connector.config import TableSettings
from connector.errors import Fatal, nearest
from connector.model import Identity, Table, TableName, sql_name

_OR_LEAVE_OUT = "Or leave the table out, with `exclude_tables` if a pattern matches it."


def check_publishable(table: Table, captured: Mapping[int, TableName]) -> None:
    for ancestor in table.listed.ancestors:
        if ancestor in captured:
            raise Fatal(
                f"{table.name} is a partition of {captured[ancestor]}, whose topic gets its changes.",
                "capture only one of the two.",
            )
    for part in (table, *table.partitions):
        _check_part(part, table)
        virtual = [a.name for a in part.attributes if a.generated == "v" and a.name in part.identity_columns]
        if virtual:
            raise Fatal(
                f'The replica identity of {part.name} includes the virtual column "{virtual[0]}". Publishing '
                "it would make the application's updates and deletes fail.",
                f"use a primary key and ALTER TABLE {part.name} REPLICA IDENTITY DEFAULT; {_OR_LEAVE_OUT}",
            )


def check_columns(table: Table, entry: TableSettings) -> None:
    """A setting for a column that is not there is most likely a typing mistake."""
    names = [attribute.name for attribute in table.attributes]
    for name in entry.columns:
        if name not in names:
            raise no_such_column(table, name)


def no_such_column(table: Table, name: str) -> Fatal:
    near = nearest(name, [attribute.name for attribute in table.attributes])
    return Fatal(
        f'The config names the column "{name}", and {table.name} has none such.',
        f'did you mean "{near}"?' if near else "remove it from the table's entry.",
    )


def _check_part(part: Table, root: Table) -> None:
    name = f"{part.name}" if part is root else f"{part.name}, a partition of {root.name},"
    if not part.listed.is_table:
        raise Fatal(f"{name} is a foreign table, so its changes are not in WAL.", f"detach it. {_OR_LEAVE_OUT}")
    if not part.listed.logged:
        raise Fatal(
            f"{name} is unlogged, so its changes are not in WAL.",
            f"ALTER TABLE {part.name} SET LOGGED; {_OR_LEAVE_OUT}",
        )
    if not part.identity_columns:
        raise Fatal(
            f"{name} has no replica identity{_why_no_identity(part)}. Publishing it would make the "
            "application's updates and deletes fail.",
            f"{_identity_fix(part)} {_OR_LEAVE_OUT}",
        )
    if unsent := root.identity_columns - part.identity_columns:
        raise Fatal(
            f"The replica identity of {name} lacks columns that its root's has ({', '.join(sorted(unsent))}), "
            "so its old rows would show false nulls.",
            f"ALTER TABLE {part.name} REPLICA IDENTITY FULL;",
        )


def _why_no_identity(table: Table) -> str:
    if table.identity is Identity.NOTHING:
        return " (it is set to NOTHING)"
    if any(index.primary and not index.immediate for index in table.indexes):
        return " (a deferrable primary key is none)"
    return ""


def _identity_fix(table: Table) -> str:
    alter = f"ALTER TABLE {table.name} REPLICA IDENTITY"
    not_null = {attribute.name for attribute in table.attributes if attribute.not_null}
    for index in table.indexes:
        if index.immediate and not_null.issuperset(index.columns):
            return f"{alter} DEFAULT;" if index.primary else f"{alter} USING INDEX {sql_name(index.name)};"
    return f"give it a primary key that is not deferrable, or capture it without a key: {alter} FULL;"
