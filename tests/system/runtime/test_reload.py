"""The config changes while the connector runs."""

import json
import signal
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.support.load import fill
from tests.support.proxy import Proxy

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE people (id int PRIMARY KEY, email text NOT NULL); INSERT INTO people VALUES (1, 'a@example')")
    fill(rig, 3)
    rig.configure(tables=["people"])
    return rig


def test_a_table_a_mask_and_a_throttle_come_and_go_without_a_restart(rig):
    connector = rig.start()
    masked = {"table": "people", "columns": {"email": {"mask": "nullify"}}}
    rig.reload(connector, tables=[masked, "t"], backfill={"rows_per_second": 1})
    rig.sql("INSERT INTO people VALUES (2, 'b@example')")
    rig.reload(connector, backfill={"rows_per_second": None})
    for table in ("t", "people"):
        rig.wait_for_phase(table, "streaming")
    rig.reload(connector, tables=[masked])
    rig.stop(connector)
    assert rig.state("t")["phase"] == "removed"
    rig.assert_topic_equals_table("t")
    assert sorted(rig.replay("people"), key=str) == [{"id": 1, "email": None}, {"id": 2, "email": None}]
    assert len(rig.journal("start")) == 1


@pytest.mark.long
def test_a_file_that_is_swapped_as_in_a_config_map_is_noticed(rig, tmp_path):
    for version, tables in (("1", ["people"]), ("2", ["people", "t"])):
        (tmp_path / version).mkdir()
        (tmp_path / version / "w.yaml").write_text(json.dumps(rig.settings | {"tables": tables}))
    (tmp_path / "data").symlink_to("1")
    rig.config_path = tmp_path / "w.yaml"
    rig.config_path.symlink_to("data/w.yaml")
    rig.start()
    (tmp_path / "next").symlink_to("2")
    (tmp_path / "next").replace(tmp_path / "data")
    rig.wait_for_phase("t", "streaming")


def test_a_bad_config_is_reported_and_the_old_one_runs_on(rig):
    rig.sql("CREATE TABLE unfit (v int)")
    connector = rig.start()
    good = rig.settings
    mistakes = {
        "{a: [": ".yaml:1",
        json.dumps(good | {"tables": ["peple"]}): "did you mean public.people",
        json.dumps(good | {"tables": ["people", "unfit"]}): "has no replica identity",
        json.dumps(good | {"tables": [{"table": "people", "exclude": ["id"]}]}): "is masked or excluded",
        json.dumps(good | {"name": "another"}): "cannot change by a reload",
    }
    for id_, (text, said) in enumerate(mistakes.items(), 2):
        rig.config_path.write_text(text)
        connector.send(signal.SIGHUP)
        rig.wait_for_status(lambda status, said=said: said in (status["config_error"] or ""))
        assert said in connector.output()
        rig.sql(f"INSERT INTO people VALUES ({id_}, '')")
        rig.wait_for_events("people", id_)
    rig.configure()
    rig.wait_for_status(lambda status: status["config_error"] is None)
    assert "reloaded" not in rig.stop(connector)


@pytest.mark.long
def test_a_standby_does_not_take_over_and_has_the_new_config_when_it_must(rig):
    active = rig.start()
    standby = rig.spawn()
    rig.wait_for_log(standby, "Waiting for the instance that is running")
    for rate in range(100, 104):
        rig.reload(active, backfill={"rows_per_second": rate})
    assert "Streaming" not in standby.output()

    standby.send(signal.SIGSTOP)  # so that it gets the lock before it has noticed the file's last change
    rig.reload(active, tables=["people", "t"])
    rig.wait_for_phase("t", "streaming")
    active.end()
    rig.wait_for_free_slot()
    standby.send(signal.SIGCONT)
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 4)


@pytest.mark.long
def test_a_reload_asks_the_registry_nothing(rig):
    rig.sql("CREATE SEQUENCE numbers")
    rig.configure(sequences=["numbers"], messages=["app"], transaction_events=True, on_bad_row="dead_letter")
    address = urlsplit(rig.sandbox.registry.url)
    with closing(Proxy(address.port)) as proxy:
        rig.configure(schema_registry={"url": address._replace(netloc=f"127.0.0.1:{proxy.port}").geturl()})
        connector = rig.start()
    rig.reload(connector, backfill={"rows_per_second": 100})
    rig.sql("INSERT INTO people VALUES (2, '')")
    rig.wait_for_events("people", 2)
    assert "Starting again" not in rig.stop(connector)
