import json

import pytest

from connector import pgoutput
from connector.errors import Fatal, MalformedMessage
from connector.events.envelopes.fields import avro_name
from connector.model.wal import Lsn
from connector.state.checkpoint import Checkpoint
from tests.support import wire
from tests.support.published_schemas import FOLDER, expected
from tests.support.values import checkpoint


def test_the_published_schemas_are_those_of_the_code():
    assert {path.name: path.read_text() for path in FOLDER.iterdir()} == expected(), "run `make schemas`"


@pytest.mark.parametrize(
    ("name", "escaped"),
    [("a_B9", "a_B9"), ("9a", "_u0039a"), ("a b", "a_u0020b"), ("ß", "_u00df"), ("😀", "_ud83d_ude00")],
)
def test_names_are_escaped(name, escaped):
    assert avro_name(name) == escaped


def test_an_lsn_prints_as_it_parses():
    assert Lsn.parse("1a/16b3748") == 0x1A016B3748
    assert f"{Lsn(0x1A016B3748)}" == "1A/16B3748"


def test_a_newer_format_is_refused_by_name():
    stored = json.loads(checkpoint().to_json()) | {"version": checkpoint().version + 1}
    with pytest.raises(Fatal, match="newer release"):
        Checkpoint.parse(json.dumps(stored).encode(), "p.checkpoint")


@pytest.mark.parametrize("content", [b"\xff", b"[]", b"{}", b'{"version": 1}', b'{"version": "x"}'])
def test_a_foreign_record_is_refused(content):
    with pytest.raises(Fatal, match="did not write"):
        Checkpoint.parse(content, "p.checkpoint")


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (pgoutput.begin, wire.xlog(1, wire.begin(2))),
        (pgoutput.commit_end_lsn, wire.xlog(1, wire.commit(2, 3))),
        (pgoutput.relation, wire.xlog(0, wire.relation(1, "s", "t", [(1, "id", 23, -1)]))),
        (pgoutput.truncate, wire.xlog(1, wire.truncate(1, 2))),
        (pgoutput.keepalive, wire.keepalive(1)),
    ],
)
def test_a_message_of_the_wrong_length_is_refused(read, message):
    read(message)
    for wrong in [*(message[:size] for size in range(len(message))), message + b"\0"]:
        with pytest.raises(MalformedMessage):
            read(wrong)
