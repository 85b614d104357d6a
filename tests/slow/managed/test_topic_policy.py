"""A broker that refuses topic settings, as Confluent Cloud, MSK Serverless and Google's do."""

import pytest

pytestmark = pytest.mark.local_servers

SERVERLESS = ["segment.bytes", "segment.ms", "min.compaction.lag.ms", "delete.retention.ms"]


@pytest.fixture
def rig(managed_rig):
    return managed_rig


def refuse(managed, rig, names):
    (managed.folder / rig.name).write_text("\n".join(names))


def setting(rig, topic, name):
    return rig.topic_config(f"{rig.name}.{topic}")[name][0]


def test_only_what_is_refused_is_left_out(managed, rig):
    refuse(managed, rig, ["segment.bytes"])
    assert "refuses" not in rig.command("check") + rig.run()
    rig.assert_topic_equals_table("t")
    assert setting(rig, "held", "segment.ms") == "3600000"
    assert setting(rig, "public.t", "min.compaction.lag.ms") == "604800000"
    assert setting(rig, "tables", "cleanup.policy") == "compact"


def test_consumers_are_told_what_they_lose_without_a_setting(managed, rig):
    refuse(managed, rig, SERVERLESS)
    assert "Kafka refuses min.compaction.lag.ms" in rig.command("check")
    rig.assert_nothing_was_made()
    assert "may miss deletes" in rig.run()
    rig.sql("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)")
    assert "can miss all but the last change" in rig.run()
    rig.assert_topic_equals_table("later")


@pytest.mark.parametrize(("name", "topic"), [("cleanup.policy", "public.t"), ("retention.ms", "held")])
def test_a_setting_that_a_guarantee_rests_on_is_kept(managed, rig, name, topic):
    refuse(managed, rig, [name])
    for output in (rig.command("check", exit_code=1), rig.run(exit_code=1)):
        assert f"create the topic {rig.name}.{topic}: This plan does not allow" in output


def test_a_setting_of_the_config_is_kept(managed, rig):
    refuse(managed, rig, SERVERLESS)
    rig.configure(kafka={"topics": {"config": {"delete.retention.ms": 604800000}}})
    assert f"create the topic {rig.topic('t')}" in rig.run(exit_code=1)
