"""How a table becomes events: its key, its fields and their schemas. Raises if it cannot be captured as it is."""

from dataclasses import dataclass

from connector.config import Settings
from connector.errors import Fatal, TableError
from connector.events import column_records
from connector.events.formats import Format
from connector.events.plan import ColumnOptions, RecordLayout
from connector.state.tables import KeyColumn
from connector.tables import columns, eligibility, keys
from connector.tables.columns import Binding
from connector.tables.layouts import Layouts
from connector.tables.selection import TableMatch


@dataclass
class TableMapping:
    binding: Binding
    column_options: dict[str, ColumnOptions]
    layout: RecordLayout
    key: tuple[KeyColumn, ...]
    key_schema: str | None  # as a new topic would get it
    narrow_partition: Fatal | None  # describes a partition whose replica identity is narrower than its root's
    record_key_schema: str | None


def map_table(
    settings: Settings, format_: Format, match: TableMatch, binding: Binding, *, is_captured: bool
) -> TableMapping:
    """A table that `is_captured` already may have a narrow partition, and a new one may not."""
    table = binding.table
    column_options = columns.present_options(columns.configured(settings, match.entry), binding)
    key = keys.key_columns(table, columns.chosen_key(match.entry, table, binding.numbers))
    key_names = [column.name for column in key]
    narrow_partition = eligibility.narrow_partition(table, key_names, filtered=bool(match.entry.where))
    if narrow_partition and not is_captured:
        raise narrow_partition
    keys.check_key(table, key)
    keys.check_shown(table.name, key, column_options)
    entry, row_type = match.entry, table.row_type
    if entry.flatten and not (key or entry.record_key):
        raise TableError(
            f"{table.name} has no key, so a flat row could not say which row an update replaces.",
            "name its `key`, or give its entry `flatten: false`.",
        )
    if entry.bare_key and not (key or entry.record_key):
        raise TableError(
            f"{table.name} has no key, so `bare_key` cannot apply.", "name its `key`, or remove `bare_key`."
        )
    layouts = Layouts(format_, entry, match.to)
    layout = layouts.value(row_type, column_options)
    key_schema = layouts.first_key_schema(row_type, key_names, column_options) if key else None
    record_key = layouts.record_key(row_type, column_options)
    column_records.partition_fields(row_type, entry.partition_by, column_options)
    if not entry.drops_deletes:
        keys.check_deletes_have(table, [*entry.record_key, *entry.partition_by])
    if outbox := layouts.outbox(settings, row_type, column_options):
        outbox.plan()
    record_key_schema = record_key.schema_text if record_key else None
    return TableMapping(binding, column_options, layout, key, key_schema, narrow_partition, record_key_schema)
