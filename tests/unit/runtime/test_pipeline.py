from dataclasses import fields
from unittest.mock import MagicMock

from connector.delivery.batcher import BATCH_BYTES
from connector.runtime.pipeline import Pipeline
from tests.unit.delivery.test_batcher import Bench


def test_replays_and_backfills_find_room_after_a_large_transaction():
    bench, found_full = Bench(), []
    parts = {field.name: MagicMock() for field in fields(Pipeline)} | {"batcher": bench.batcher, "sequences": None}
    parts["clock"].monotonic.return_value = 0
    parts["holds"].topic.progress_records.return_value = []
    for name in ("replay", "backfills"):
        parts[name].advance = lambda: found_full.append(bench.batcher.full)
    bench.transaction(100, [(1, 1, 2 * BATCH_BYTES)])
    assert bench.batcher.full
    Pipeline(**parts)._housekeeping()
    assert found_full == [False, False]
