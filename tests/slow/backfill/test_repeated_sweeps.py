import pytest

from tests.support.load import fill
from tests.support.rig import peak_memory_mb

pytestmark = pytest.mark.timeout(900)


def test_memory_stays_flat_while_a_table_is_truncated_and_refilled(rig):
    fill(rig, 20_000)
    connector, peaks_mb = rig.start(fresh=True), []
    for round_ in range(1, 51):
        first = round_ * 100_000
        rig.sql(f"TRUNCATE t; INSERT INTO t SELECT {first} + n, 0 FROM generate_series(1, 20000) n")
        rig.wait_for_log(connector, "20,000 rows deleted", times=round_)
        peaks_mb.append(round(peak_memory_mb(connector)))
    print("Peak memory after each sweep, in MB:", peaks_mb)
    assert peaks_mb[-1] < 150
    assert peaks_mb[-1] - peaks_mb[9] < 20
