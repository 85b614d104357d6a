"""Geometry and vectors, as Debezium's records."""

import re
import struct
from collections.abc import Callable
from typing import Any

from connector.events.encodings.avro.kafka_connect import ConnectType, converted, named, optional, record
from connector.events.plan import Value

_DATA = "io.debezium.data."
_INT16 = {"type": "int", "connect.type": "int16"}
_WKB_POINT = 1
_WKB_LINE = 2
_WKB_POLYGON = 3
_HAS_SRID = 0x20000000
_POINT_FIELDS = {"x": "double", "y": "double", "wkb": optional("bytes"), "srid": optional("int")}
_POINT = record(f"{_DATA}geometry.Point", _POINT_FIELDS, doc="Geometry (POINT)")
_CIRCLE = record(f"{_DATA}geometry.Circle", {"center": _POINT, "radius": "double"}, doc="Geometry (CIRCLE)")
_LINE = record(f"{_DATA}geometry.Line", dict.fromkeys("abc", "double"), doc="Geometry (LINE)")
_WKB_FIELDS = {"wkb": "bytes", "srid": optional("int")}
_EXTENSIONS = {"extensions": optional({"type": "map", "values": "string"})}
_GEOMETRY = record(f"{_DATA}geometry.Geometry", _WKB_FIELDS | _EXTENSIONS, version=2, doc="Geometry")
_GEOGRAPHY = record(f"{_DATA}geometry.Geography", _WKB_FIELDS, doc="Geography")
_ENTRY = record("io.confluent.connect.avro.MapEntry", {"key": _INT16, "value": "double"}, version=None)
del _ENTRY["connect.name"]
_SPARSE_FIELDS = {"dimensions": _INT16, "vector": {"type": "array", "items": _ENTRY}}
_SPARSE = record(f"{_DATA}SparseDoubleVector", _SPARSE_FIELDS, doc="Sparse double vector")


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
        extensions = {"closed": str(text.startswith("(")).lower(), **extensions}
    if kind in ("box", "polygon"):
        if numbers[:2] != numbers[-2:]:
            numbers += numbers[:2]  # a ring in WKB ends at its first point
        head = struct.pack("<BII", 1, _WKB_POLYGON, 1)
    else:
        head = struct.pack("<BI", 1, _WKB_LINE)
    wkb = head + struct.pack(f"<I{len(numbers)}d", len(numbers) // 2, *numbers)
    return {"wkb": wkb, "srid": None, "extensions": extensions}


def _postgis(text: str) -> dict[str, Any]:
    wkb = bytes.fromhex(text)
    kind, srid = struct.unpack_from("<Ii" if wkb[0] else ">Ii", wkb, 1)
    return {"wkb": wkb, "srid": srid if kind & _HAS_SRID else None, "extensions": None}


def _sparse(text: str) -> dict[str, Any]:
    *pairs, dimensions = _numbers(text)
    entries = [{"key": int(at), "value": value} for at, value in zip(pairs[::2], pairs[1::2], strict=True)]
    return {"dimensions": int(dimensions), "vector": entries}


def _mapping(avro: Any, read: Callable[[str], Any], zero_text: str | None = None) -> ConnectType:
    return converted(avro, lambda text: Value(read(text)), zero_text and read(zero_text))


_EMPTY_WKB = "010700000000000000"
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
    "vector": _mapping(named("array", f"{_DATA}DoubleVector") | {"items": "double"}, _numbers, "[]"),
    "halfvec": _mapping(named("array", f"{_DATA}FloatVector") | {"items": "float"}, _numbers, "[]"),
    "sparsevec": _mapping(_SPARSE, _sparse, "{}/0"),
}
