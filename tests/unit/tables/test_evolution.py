import json

import pytest

from connector.model.field_types import from_avro
from connector.tables.evolution import may_follow


def decimal(precision, scale):
    return {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale}


def named(type_, name):
    return {"type": type_, "connect.name": name}


def array(items):
    return {"type": "array", "items": ["null", items]}


@pytest.mark.parametrize(
    ("was", "now", "passes"),
    [
        ("int", "long", True),
        ("int", "double", True),
        ("float", "double", True),
        ({"type": "int", "connect.type": "int16"}, "int", True),
        (decimal(8, 2), decimal(12, 2), True),
        (array("int"), array("long"), True),
        ("int", "string", False),
        ("string", "int", False),
        ("long", "int", False),
        ("int", "boolean", False),
        ("bytes", "string", False),
        ("int", array("int"), False),
        (array("int"), array("string"), False),
        (decimal(8, 2), decimal(8, 4), False),
        ("int", {"type": "int", "logicalType": "date"}, False),
        (named("long", "io.debezium.time.Timestamp"), named("long", "io.debezium.time.MicroTimestamp"), False),
    ],
)
def test_a_field_may_only_widen(was, now, passes):
    assert may_follow(from_avro(json.dumps(was)), from_avro(json.dumps(now))) is passes
