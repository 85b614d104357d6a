"""Whether a topic's next schema may follow its last.

A registry compares Avro's plain types only. It passes a decimal whose scale changed, and a reader with a
fixed schema then takes 12.34 for 1234.00. So we refuse a change of scale or logical type ourselves.
"""

import json
from collections.abc import Mapping
from typing import Any

from connector.errors import Undeliverable
from connector.events.plan import ColumnOptions, Field, RecordLayout
from connector.model.tables import RowType
from connector.state.tables import FieldType, TopicState

_NEW_TOPIC = "give the table a new `topic`, which is then backfilled."


def next_types(
    state: TopicState, row_type: RowType, layout: RecordLayout, column_options: Mapping[str, ColumnOptions]
) -> dict[str, FieldType]:
    types = dict(state.types)
    for field in layout.fields:
        type_ = row_type.columns[field.at].type
        was = types.get(field.name)
        accepted = _plain(column_options.get(field.column, ColumnOptions()).accept_type or "-")
        changed = was and _meaning(json.loads(was.avro)) != _meaning(json.loads(field.avro))
        if was and changed and accepted not in (_plain(type_.declared), type_.base):
            column = json.dumps(field.column)
            raise Undeliverable(
                f"{_change(row_type, field, was)}. A consumer with the old schema would misread its values.",
                f"once consumers are ready, set `columns: {{{column}: {{accept_type: {json.dumps(type_.declared)}}}}}` "
                f"in the table's entry. Or {_fixes(field)}",
                state.topic,
            )
        types[field.name] = FieldType(declared=type_.declared, avro=field.avro)
    return types


def refused(state: TopicState, row_type: RowType, layout: RecordLayout) -> Undeliverable:
    """Explains the registry's refusal by the column that caused it."""
    problem = f"The registry finds the schema of {row_type.name} incompatible with {state.topic}-value."
    fix = _NEW_TOPIC
    for field in layout.fields:
        if (was := state.types.get(field.name)) and was.avro != field.avro:
            problem = (
                f"{_change(row_type, field, was)}, and the registry finds that incompatible with {state.topic}-value."
            )
            fix = _fixes(field)
            break
    return Undeliverable(problem, fix, state.topic, schema=layout.schema)


def is_outdated(state: TopicState, layout: RecordLayout, present: RecordLayout) -> bool:
    """Whether a field would get a type that it has not had, and that its column no longer has."""
    now = {field.name: field.avro for field in present.fields}
    had = {name: type_.avro for name, type_ in state.types.items()}
    return any(
        field.avro not in (now.get(field.name), had.get(field.name)) and (field.name in now or field.name in had)
        for field in layout.fields
    )


def _meaning(avro: Any) -> object:
    if isinstance(avro, str):
        return "bytes" if avro == "bytes" else None  # Avro reads bytes as a string, and the reverse
    if isinstance(avro, list):
        return _meaning(avro[1])
    if name := avro.get("logicalType") or avro.get("connect.name"):
        return name, avro.get("scale")
    return _meaning(avro.get("items", avro["type"]))


def _change(row_type: RowType, field: Field, was: FieldType) -> str:
    now = row_type.columns[field.at].type.declared
    before, after = (was.avro, field.avro) if was.declared == now else (was.declared, now)
    return f'The column "{field.column}" of {row_type.name} changed from {before} to {after}'


def _fixes(field: Field) -> str:
    column = json.dumps(field.column)
    return (
        f"carry it as a new field, with `columns: {{{column}: {{rename: {field.name}_2}}}}`; "
        f"or leave it out, with `exclude: [{column}]`; or {_NEW_TOPIC}"
    )


def _plain(declared: str) -> str:
    return "".join(declared.lower().split())
