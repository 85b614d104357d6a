"""Geometry and vectors, as Debezium's records."""

import re
import struct
from collections.abc import Callable
from typing import Any

from connector.events.envelopes.debezium.connect_type import ConnectType, converted
from connector.events.plan import Value
from connector.events.schema import (
    BYTES,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    STRING,
    Schema,
    array,
    map_of,
    named,
    optional,
)

_DATA = "io.debezium.data."
_WKB_POINT = 1
_WKB_LINE = 2
_WKB_POLYGON = 3
_HAS_SRID = 0x20000000


def _struct(name: str, doc: str, version: int = 1, **fields: Schema) -> Schema:
    return Schema("struct", name=f"{_DATA}{name}", version=version, doc=doc, fields=fields)


_SRID = optional(INT32)
_POINT = _struct("geometry.Point", "Geometry (POINT)", x=FLOAT64, y=FLOAT64, wkb=optional(BYTES), srid=_SRID)
_CIRCLE = _struct("geometry.Circle", "Geometry (CIRCLE)", center=_POINT, radius=FLOAT64)
_LINE = _struct("geometry.Line", "Geometry (LINE)", a=FLOAT64, b=FLOAT64, c=FLOAT64)
_GEOMETRY = _struct("geometry.Geometry", "Geometry", 2, wkb=BYTES, srid=_SRID, extensions=optional(map_of(STRING)))
_GEOGRAPHY = _struct("geometry.Geography", "Geography", wkb=BYTES, srid=_SRID)
_SPARSE = _struct("SparseDoubleVector", "Sparse double vector", dimensions=INT16, vector=map_of(FLOAT64, keys=INT16))


def _numbers(text: str) -> list[float]:
    return [float(part) for part in re.split(r"[^\w.+-]+", text) if part]


def _point(x: float, y: float) -> dict[str, Any]:
    return {"x": x, "y": y, "wkb": struct.pack("<BIdd", 1, _WKB_POINT, x, y), "srid": None}


def _lone_point(text: str) -> dict[str, Any]:
    x, y = _numbers(text)
    return _point(x, y)


def _circle(text: str) -> dict[str, Any]:
    x, y, radius = _numbers(text)
    return {"center": _point(x, y), "radius": radius}


def _line(text: str) -> dict[str, Any]:
    return dict(zip("abc", _numbers(text), strict=True))


def _figure(kind: str, text: str) -> dict[str, Any]:
    numbers = _numbers(text)
    extensions = {"type": kind}
    if kind == "box":
        right, top, left, bottom = numbers
        numbers = [right, top, right, bottom, left, bottom, left, top]
    if kind == "path":
        extensions["closed"] = str(text.startswith("(")).lower()
    if kind in ("box", "polygon"):
        if numbers[:2] != numbers[-2:]:
            numbers += numbers[:2]  # a ring in WKB ends at its first point
        head = struct.pack("<BII", 1, _WKB_POLYGON, 1)
    else:
        head = struct.pack("<BI", 1, _WKB_LINE)
    wkb = head + struct.pack(f"<I{len(numbers)}d", len(numbers) // 2, *numbers)
    return {"wkb": wkb, "srid": None, "extensions": extensions}


def _path_in_avro(text: str) -> dict[str, Any]:
    """An Avro converter copies the map, and so reorders it."""
    path = _figure("path", text)
    return path | {"extensions": dict(sorted(path["extensions"].items()))}


def _postgis(text: str) -> dict[str, Any]:
    wkb = bytes.fromhex(text)
    kind, srid = struct.unpack_from("<Ii" if wkb[0] else ">Ii", wkb, 1)
    return {"wkb": wkb, "srid": srid if kind & _HAS_SRID else None, "extensions": None}


def _sparse(text: str) -> dict[str, Any]:
    *pairs, dimensions = _numbers(text)
    entries = [{"key": int(at), "value": value} for at, value in zip(pairs[::2], pairs[1::2], strict=True)]
    return {"dimensions": int(dimensions), "vector": entries}


def _mapping(schema: Schema, read: Callable[[str], Any], zero_text: str | None = None) -> ConnectType:
    return converted(schema, lambda text: Value(read(text)), zero_text and read(zero_text))


_EMPTY_WKB = "010700000000000000"
PATH_IN_AVRO = _mapping(_GEOMETRY, _path_in_avro)
GEOMETRY = {
    "point": _mapping(_POINT, _lone_point, "(0,0)"),
    "circle": _mapping(_CIRCLE, _circle),
    "line": _mapping(_LINE, _line),
    "box": _mapping(_GEOMETRY, lambda text: _figure("box", text)),
    "lseg": _mapping(_GEOMETRY, lambda text: _figure("lseg", text)),
    "path": _mapping(_GEOMETRY, lambda text: _figure("path", text)),
    "polygon": _mapping(_GEOMETRY, lambda text: _figure("polygon", text)),
    "geometry": _mapping(_GEOMETRY, _postgis),
    "geography": _mapping(_GEOGRAPHY, _postgis, _EMPTY_WKB),
    "vector": _mapping(named(array(FLOAT64), f"{_DATA}DoubleVector"), _numbers, "[]"),
    "halfvec": _mapping(named(array(FLOAT32), f"{_DATA}FloatVector"), _numbers, "[]"),
    "sparsevec": _mapping(_SPARSE, _sparse, "{}/0"),
}
