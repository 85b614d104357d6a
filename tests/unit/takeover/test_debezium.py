"""Which of the slot's changes Debezium has sent, by the last records of its partitions."""

import pytest

from connector.model.wal import TransactionInfo
from connector.state.tables import LastSent
from connector.takeover.debezium import DeliveryVerdict, delivery_verdict

SECOND_US = 1_000_000
NOW_US = 1000 * SECOND_US
MARK = LastSent(xid=7, ts_us=NOW_US, lsn=500, previous_lsn=400, records=("0a", "0b", "0b-"))
ITS_OWN = TransactionInfo(7, NOW_US, 1, 900)


def judged(transaction, lsn, key=b"\x0a", value=b"v", ordinal=0, mark=MARK):
    return delivery_verdict(mark, ("topic", value, key, 0), transaction, lsn, ordinal)


def test_an_earlier_transaction_was_sent_even_if_its_rows_have_later_lsns():
    assert judged(TransactionInfo(6, NOW_US - 1, 1, 399), lsn=390) is DeliveryVerdict.SENT
    assert judged(TransactionInfo(9, NOW_US + 1000, 1, 399), lsn=398) is DeliveryVerdict.SENT


def test_a_later_transaction_is_new_even_if_it_wrote_earlier():
    assert judged(TransactionInfo(5, NOW_US + 1000, 1, 950), lsn=100) is DeliveryVerdict.NEW


def test_within_the_last_transaction_the_lsn_decides():
    assert [judged(ITS_OWN, lsn) for lsn in (499, 500, 501)] == [
        DeliveryVerdict.SENT,
        DeliveryVerdict.SENT,
        DeliveryVerdict.NEW,
    ]


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [(b"\x0b", None, DeliveryVerdict.SENT), (b"\x0a", None, DeliveryVerdict.NEW), (b"\x0c", b"v", DeliveryVerdict.NEW)],
)
def test_rows_of_a_copy_and_tombstones_share_an_lsn_and_go_by_their_keys(key, value, expected):
    assert judged(ITS_OWN, 500, key, value, ordinal=3) is expected


def test_what_cannot_be_placed_is_sent_and_reported():
    assert judged(ITS_OWN, 500, key=None, ordinal=3) is DeliveryVerdict.DOUBTFUL
    earlier = TransactionInfo(6, NOW_US - SECOND_US, 1, 399)
    for uncertain in ({"previous_lsn": None}, {"skips": False}):
        assert judged(earlier, 390, mark=MARK.model_copy(update=uncertain)) is DeliveryVerdict.DOUBTFUL


def test_the_lsns_of_another_cluster_prove_nothing():
    assert judged(TransactionInfo(7, NOW_US + 60 * SECOND_US, 1, 50), lsn=40) is DeliveryVerdict.NEW


def test_an_empty_partition_has_nothing_to_skip():
    assert judged(ITS_OWN, 1, mark=None) is DeliveryVerdict.NEW
