"""LSNs from SQL and from the stream must be of the same WAL."""

import pytest

from connector.delivery.slot_checks import check_lsns
from connector.errors import Fatal
from connector.model.server import ServerIdentity, Timeline
from connector.model.wal import Wal

GB = 1 << 30


def check(insert_lsn, stream_lsn):
    before, after = Wal(insert_lsn, 16 * GB, 8192, 16 << 20), Wal(insert_lsn, 17 * GB, 8192, 16 << 20)
    check_lsns(before, ServerIdentity("1", (Timeline(1, 0),), "shop", stream_lsn, 18), after)


@pytest.mark.parametrize(
    ("insert_lsn", "stream_lsn", "named"),
    [(400 * GB, 16 * GB, r"insert_lsn\(\) gives 64/0"), (16 * GB, 400 * GB, "stream gives 64/0"), (16 * GB, 0, "0/0")],
)
def test_an_lsn_that_cannot_be_right_is_an_error_and_a_busy_server_is_none(insert_lsn, stream_lsn, named):
    check(insert_lsn=18 * GB, stream_lsn=17 * GB)
    with pytest.raises(Fatal, match=named):
        check(insert_lsn, stream_lsn)
