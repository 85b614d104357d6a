import pytest

from connector import pgoutput
from connector.errors import Fatal
from connector.model.names import TableName
from connector.model.tables import Column, ColumnType, ReplicaIdentity, RowType
from connector.model.wal import TransactionInfo
from connector.state.held_records import VERSION, EntryReader, HeldChanges, records
from connector.state.holds import HeldColumn, HeldRelation
from tests.support import wire

COLUMN = Column("tags", ColumnType("mood[]", "", element=ColumnType("mood", "", own_base="enum")), default="'{}'")
RELATION = HeldRelation(
    epoch=5,
    row_type=RowType(1, TableName("s", "t"), ReplicaIdentity.FULL, (COLUMN,)),
    columns=(HeldColumn(numbers=(2, 3), values="hashed"),),
    has_narrow_partition=False,
)
ENTRIES = [
    RELATION,
    HeldChanges(0, TransactionInfo(2**32 - 1, 7, 5, 100, 90), 3, [b"x" * 500]),
    HeldChanges(1, TransactionInfo(9, -7, 5, 200, 110, ("\N{EURO SIGN}", 0)), 0, [b"a", b"", b"bc"]),
]


def values(piece_bytes):
    return [value for entry in ENTRIES for _, value, *_ in records("held", "id", entry, piece_bytes)]


@pytest.mark.parametrize("piece_bytes", [1, 64, 10_000])
def test_entries_read_as_they_were_written(piece_bytes):
    found = list(filter(None, map(EntryReader("held").take, values(piece_bytes))))
    assert found == ENTRIES
    assert found[0].row_type.columns[0].default == "'{}'"


def test_a_read_may_begin_within_an_entry():
    assert list(filter(None, map(EntryReader("held").take, values(64)[1:]))) == ENTRIES[1:]


@pytest.mark.parametrize(
    ("value", "said"),
    [(bytes([VERSION + 1, 0, 0]), "newer release"), (b"", "did not write"), (b"\1C\3short", "did not write")],
)
def test_another_format_is_refused(value, said):
    with pytest.raises(Fatal, match=said):
        EntryReader("held").take(value)


@pytest.mark.parametrize(
    "payload",
    [
        wire.insert(1, [b"a", None]),
        wire.update(1, [b"a", wire.UNCHANGED], [b"b", None]),
        wire.update(1, [b"a", b""], [b"b", b"c"], b"O"),
        wire.delete(1, [b"a", None]),
    ],
)
def test_a_row_message_is_built_again_as_it_was(payload):
    message = wire.xlog(7, payload)
    old, whole, new = pgoutput.rows(message, 2)
    assert pgoutput.with_rows(message, old, new, whole=whole) == message


def test_a_truncate_is_built():
    assert pgoutput.truncate(pgoutput.as_truncate(7, 1)) == (7, (1,))
