import random

from connector.delivery.batcher import Flush
from connector.model.records import headers_of
from connector.state import snapshots
from connector.state.snapshots import LatestValues
from tests.unit.delivery.test_batcher import Bench


def test_each_snapshot_has_just_what_its_checkpoint_covers(monkeypatch):
    monkeypatch.setattr(snapshots, "BYTES_MIN", 3000)
    chance, bench, log, count = random.Random(1), Bench(), [], 0
    batcher = bench.batcher
    batcher.compacted["state"] = LatestValues()

    def record():
        return "state", chance.choice([None, b"%d" % chance.randrange(99), b"x"]), b"%d" % chance.randrange(5), 0

    for step in range(1, 400):
        batcher.add([record(), ("other", b"v", b"0", 0)])
        bench.tracker.begin(100 * step)
        batcher.add([record()])  # of a source transaction that is still open
        records = [each for each in batcher.take(Flush.COMMIT, 0, [record()]).records if each[0] == "state"]
        size = int(dict(headers_of(records[-1])).get(snapshots.HEADER, 0))
        log += [(each[2], each[1]) for each in records[: len(records) - size]]
        if size:
            count += 1
            assert {each[2]: each[1] for each in records[-size:]} == LatestValues(log).by_key
        bench.tracker.commit(100 * step + 1)
        batcher.end_transaction()
    assert 20 < count < 200
