from connector.monitoring.by_table import IN_METRICS_MAX, WAITS_FOR_CHARACTERS_MAX, Rotation, TableStatuses
from connector.monitoring.endpoints import metric_families
from connector.monitoring.health import Health, Phase, ProcessStats
from connector.monitoring.monitor import _for_endpoints
from connector.state.status import TableStatus


def table(number, phase):
    name = f"{'s' * 63}.{number:063}"
    rows = dict.fromkeys(("insert", "update", "delete", "truncate", "read"), 10**12)
    counts = {"bytes": 10**15, "last_event_ms": 10**12, "lag_seconds": 1.0, "held_changes": 1, "held_bytes": 1}
    return TableStatus(
        table=name, topic=name, phase=phase, rows=rows, waits_for="x" * WAITS_FOR_CHARACTERS_MAX, **counts
    )


TABLES = [table(number, "held" if number < 200 else "streaming") for number in range(10_000)]
PHASES = [each.phase for each in TABLES]


def test_ten_thousand_tables_take_turns_in_small_records_and_held_ones_come_each_time():
    rotation = Rotation()
    records = [tuple(TABLES[at] for at in rotation.take(PHASES)) for _ in range(199)]
    assert len({each.table for record in records for each in record}) == 10_000
    assert all(record[:50] == tuple(TABLES[:50]) for record in records)
    assert sum(len(each.model_dump_json()) for each in records[0]) < 100_000


def test_the_metrics_count_all_tables_and_name_only_some():
    process = ProcessStats(Phase("idle"), None, [], [], 0, by_table=TableStatuses(PHASES, TABLES.__getitem__))
    status = _for_endpoints(Health("n", "i").status(0, process, None), process)()
    samples = {family.name: family.samples for family in metric_families(status)}
    assert sum(sample.value for sample in samples["walferry_tables"]) == 10_000
    assert len(samples["walferry_table_phase"]) == IN_METRICS_MAX
