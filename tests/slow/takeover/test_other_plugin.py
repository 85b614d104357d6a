"""Real Debezium on decoderbufs hands its topics over under writes."""

import re
import subprocess
from contextlib import closing

import pytest
from confluent_kafka.admin import NewTopic

from connector.sandbox import Sandbox, connect, programs
from tests.slow.takeover import ledger
from tests.support import debezium, load
from tests.support.rig import Rig
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.local_servers]


def fetch_decoderbufs():
    """conda-forge lacks it, so it is Debian's, unpacked into the cache. Returns its PostgreSQL and that folder."""
    listed = subprocess.check_output(["apt-cache", "search", "--names-only", "decoderbufs"], text=True)
    package = re.search(r"postgresql-(\d+)-decoderbufs", listed)
    assert package, "this test needs a Debian or Ubuntu whose package lists are fetched"

    def fetch(folder):
        subprocess.run(["apt-get", "download", package[0], "libprotobuf-c1"], cwd=folder, check=True)
        for archive in folder.glob("*.deb"):
            subprocess.run(["dpkg", "--extract", archive, folder], check=True)

    return int(package[1]), programs.cached(package[0], fetch)


@pytest.fixture
def rig(monkeypatch):
    version, folder = fetch_decoderbufs()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(next(folder.rglob("libprotobuf-c.so*")).parent))
    with Sandbox(version) as sandbox, closing(Rig(sandbox)) as own:
        own.sql(
            f"ALTER DATABASE {own.name} SET dynamic_library_path = '$libdir:{folder}/usr/lib/postgresql/{version}/lib'"
        )
        yield own
        own.end_connectors()


def test_a_live_takeover_from_decoderbufs(rig):
    topic, recover = rig.topic("t"), ("recover", "--keep-slot", "--no-backfill")
    worker = connect.Connect(rig.sandbox, "worker", avro=False, settings={"offset.flush.interval.ms": 5000})
    load.fill(rig, ledger.ROWS)
    rig.judge.admin.create_topics([NewTopic(topic, ledger.PARTITIONS, 1)])[topic].result()
    ledger.start_debezium(rig, worker, "json", **{"plugin.name": "decoderbufs"})
    debezium.wait_for_debezium(worker, rig.name, lambda: rig.judge.log_size(topic) >= ledger.ROWS, "the snapshot")
    rig.sql(ledger.LEDGER)
    assert "create-slot" in rig.command("check")
    assert "create-slot" in rig.run(exit_code=3)

    debezium.stop(worker, rig, rig.name)
    rig.sql("UPDATE t SET v = 1 WHERE id = 2")
    making = rig.spawn(command="create-slot")
    rig.wait_for_log(making, "Waiting until Debezium")
    making.end()
    assert "would be lost" in rig.command(*recover, exit_code=1)
    worker.request("PUT", f"{rig.name}/resume")

    with debezium.consuming(rig, topic) as consumed:
        with load.churn(rig, ledger.ROWS):
            rig.command("create-slot")
            ledger.wait_for_more(rig, 800)
            assert "still reads its slot" in rig.command(*recover, exit_code=1)
            worker.process.end()
            rig.wait_for_free_slot()
            connector, said = ledger.take_over(rig)
        rig.stop(connector)
        rig.run()
        records = debezium.read(rig, topic)
        wait_for(lambda: len(consumed) == len(records), "the consumer")

    assert f"pg_drop_replication_slot('{rig.name}')" in said
    assert not rig.journal("backfill_planned")
    assert ledger.changes_by_key(consumed) == ledger.committed(rig)
    ledger.assert_no_key_moved(records)
