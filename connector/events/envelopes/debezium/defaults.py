"""A column's SQL default, as the value that Debezium puts in its schema."""

import math
import re
from typing import Any

from connector.events import pg_text
from connector.events.envelopes.debezium.connect_type import ConnectType
from connector.model.tables import Column

# The types whose defaults Debezium reads, each with the value that it uses if the default is a function call.
_PLACEHOLDERS = {
    **dict.fromkeys(("int2", "int4", "int8", "float4", "float8", "numeric", "bit", "varbit"), "0"),
    **dict.fromkeys(("text", "varchar", "bpchar", "xml", "enum"), ""),
    **dict.fromkeys(("json", "jsonb"), "{}"),
    "bool": "f",
    "uuid": "00000000-0000-0000-0000-000000000000",
    "date": "1970-01-01",
    "time": "00:00:00",
    "timestamp": "1970-01-01 00:00:00",
    "timestamptz": "1970-01-01 00:00:00+00",
    "interval": "PT0S",
}
_LITERAL = re.compile(r"""'((?:[^']|'')*)'::[\w ."()]+|\(?(-?[\d.]+)\)?(?:::[\w ]+)?|(t)rue|(f)alse""", re.DOTALL)
_FUNCTION = re.compile(r"\(?[\w.]+\(.*\).*|CURRENT_\w+", re.DOTALL)


def schema_default(column: Column, connect_type: ConnectType) -> Any:
    """Returns None if the column's field gets no default."""
    text = _PLACEHOLDERS.get(column.type.base or column.type.own_base)
    if text is None or not column.default:
        return None
    if literal := _LITERAL.fullmatch(column.default):
        text = next(group for group in literal.groups() if group is not None).replace("''", "'")
    elif not _FUNCTION.fullmatch(column.default):
        return None
    try:
        datum = pg_text.read_value(connect_type.codec, text.encode()).datum
    except pg_text.Unreadable:
        return None
    fits_json = not isinstance(datum, dict) and (not isinstance(datum, float) or math.isfinite(datum))
    return datum if fits_json else None
