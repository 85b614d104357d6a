"""A worker encodes rows before it is known which of them the stream has overtaken."""

from connector.events.copy_rows import NOWHERE, encode_rows, encode_unpositioned, with_position
from connector.events.transcoder import Transcoder
from connector.model.tables import ColumnType
from tests.support.twins import plan_for


def test_a_workers_rows_lose_the_overtaken_keys_and_keep_the_bad_ones_apart():
    plan = plan_for([ColumnType("timestamp", "timestamp")], key_width=1)
    transcoder = Transcoder(plan)
    lines = [b"%d-01-01 00:00:00\n" % year for year in (2020, 294276, 2021)]
    good, overtaken = encode_rows(transcoder, lines).records
    slices = list(with_position(transcoder, encode_unpositioned(plan, transcoder, lines), NOWHERE, {overtaken[2]}))
    assert [record for each in slices for record in each.records] == [good]
    assert [line for each in slices for line, _ in each.bad_rows] == [lines[1]]
