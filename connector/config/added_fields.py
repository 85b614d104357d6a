"""The parts of an envelope that a flat row can carry as fields or headers, and the names that they get."""

from typing import NamedTuple

_COMMON = ("op", "ts_ms", *(f"source.{name}" for name in ("db", "schema", "table", "txId", "ts_us", "lsn")))
_DEBEZIUM_SOURCE = "version connector name ts_ms snapshot sequence ts_ns xmin origin origin_lsn"
PATHS = {
    "native": (*_COMMON, "source.epoch", "source.commit_lsn", "source.ordinal"),
    "debezium": (
        *_COMMON,
        "ts_us",
        "ts_ns",
        *(f"source.{name}" for name in _DEBEZIUM_SOURCE.split()),
        *(f"transaction.{name}" for name in ("id", "total_order", "data_collection_order")),
    ),
}
DELETED = "__deleted"


class AddedField(NamedTuple):
    name: str
    path: str | None  # in the envelope; None if the format has no such part


def added_field(text: str, format_: str, prefix: str = "__") -> AddedField:
    """Reads `table`, `source.table` or `source.table:name`. `prefix` goes before a name that is not given."""
    asked, _, name = (part.strip() for part in text.partition(":"))
    paths = (path for path in (asked, f"source.{asked}", f"transaction.{asked}") if path in PATHS[format_])
    return AddedField(name or prefix + asked.replace(".", "_"), next(paths, None))
