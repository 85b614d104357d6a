"""Whether a topic's next schema may follow its last.

The rule is our own, since a registry may be set to pass anything. Even a strict one compares only Avro's plain types:
it passes a decimal whose scale changed, and a reader with a fixed schema then takes 12.34 for 1234.00.

Shown by tests/unit/tables/test_evolution.py and tests/system/tables/test_migrations.py.
"""

import json
from collections.abc import Mapping
from functools import lru_cache

from connector.config import TableSettings
from connector.errors import TableError, Undeliverable
from connector.events.plan import ColumnOptions, Field, Kind, RecordLayout
from connector.model.field_types import FieldSchema, shared
from connector.model.tables import RowType
from connector.state.tables import CaptureState, FieldType

_NEW_TOPIC = "give the table a new `topic`, which is then backfilled."
# The types that a field may widen to, as in Avro. Its int holds all integers up to 32 bits.
_WIDER = {
    **{small: {"int8", "int16", "int32", "int64", "float32", "float64"} for small in ("int8", "int16", "int32")},
    "int64": {"float32", "float64"},
    "float32": {"float64"},
}


def check_shape(state: CaptureState, entry: TableSettings) -> None:
    for name in sorted(state.key_settings.keys() | entry.key_settings.keys()):
        if (was := state.key_settings.get(name)) != entry.key_settings.get(name):
            raise TableError(
                f"{state.topic} began {f'with `{name}: {was}`' if was else f'without `{name}`'}, so rows of "
                f"{state.table} would move to other keys or partitions.",
                f"set `{name}` back, or {_NEW_TOPIC}",
            )
    if state.is_flat != bool(entry.flatten):
        had, wanted = ("flat rows", "envelopes") if state.is_flat else ("envelopes", "flat rows")
        raise TableError(
            f"{state.topic} has {had}, and its consumers could not read the {wanted} that {state.table} would now get.",
            f"set `flatten` back, or {_NEW_TOPIC}",
        )


def next_types(
    state: CaptureState, row_type: RowType, layout: RecordLayout, column_options: Mapping[str, ColumnOptions]
) -> dict[str, FieldType]:
    types = dict(state.types)
    for field in layout.fields:
        type_ = row_type.columns[field.at].type
        was = types.get(field.name)
        now = field.stored_type
        accepted = _plain(column_options.get(field.column, ColumnOptions()).accept_type or "-")
        if was and not may_follow(was.field_schema, now) and accepted not in (_plain(type_.declared), type_.base):
            column = json.dumps(field.column)
            beside = ", beside the column's other settings" if field.column in column_options else ""
            raise Undeliverable(
                f"{_change(row_type, field, was)}. A consumer with the old schema would misread its values.",
                f"once consumers are ready, set `columns: {{{column}: {{accept_type: {json.dumps(type_.declared)}}}}}` "
                f"in the table's entry{beside}. Or {_fixes(field)}",
                state.topic,
            )
        types[field.name] = _field_type(type_.declared, now)
    return types


@lru_cache(4096)
def _field_type(declared: str, schema: FieldSchema) -> FieldType:
    return shared(FieldType(declared=declared, field_schema=schema))


def refused(state: CaptureState, row_type: RowType, layout: RecordLayout) -> Undeliverable:
    """Explains the registry's refusal by the column that caused it."""
    problem = f"The registry finds the schema of {row_type.name} incompatible with {state.topic}-value."
    fix = _NEW_TOPIC
    for field in layout.fields:
        if (was := state.types.get(field.name)) and was.field_schema != field.stored_type:
            problem = (
                f"{_change(row_type, field, was)}, and the registry finds that incompatible with {state.topic}-value."
            )
            fix = _fixes(field)
            break
    return Undeliverable(problem, fix, state.topic, schema=layout.schema_text)


def is_outdated(state: CaptureState, layout: RecordLayout, present: RecordLayout) -> bool:
    """Whether a field would get a type that it has not had, and that its column no longer has."""
    now = {field.name: field.stored_type for field in present.fields}
    had = {name: type_.field_schema for name, type_ in state.types.items()}
    return any(
        field.stored_type not in (now.get(field.name), had.get(field.name)) and (field.name in now or field.name in had)
        for field in layout.fields
    )


def may_follow(was: FieldSchema, now: FieldSchema) -> bool:
    """Whether the field keeps its meaning, and the new type can hold all old values."""
    if (was.name, was.parameters.get("scale")) != (now.name, now.parameters.get("scale")):
        return False
    if now.type != was.type:
        return now.type in _WIDER.get(was.type, ())
    return all(may_follow(part, now.parts[name]) for name, part in was.parts.items() if name in now.parts)


def _change(row_type: RowType, field: Field, was: FieldType) -> str:
    now = row_type.columns[field.at].type.declared
    before, after = (str(was.field_schema), str(field.stored_type)) if was.declared == now else (was.declared, now)
    why = ", since it is masked" if field.codec.kind is Kind.MASK else ""
    return f'The column "{field.column}" of {row_type.name} changed from {before} to {after}{why}'


def _fixes(field: Field) -> str:
    column = json.dumps(field.column)
    return (
        f"carry it as a new field, with `columns: {{{column}: {{rename: {field.name}_2}}}}`; "
        f"or leave it out, with `exclude: [{column}]`; or {_NEW_TOPIC}"
    )


def _plain(declared: str) -> str:
    return "".join(declared.lower().split())
