import pytest

pytestmark = [pytest.mark.long, pytest.mark.any_postgres]


def test_templates_and_routes_name_topics_and_a_new_route_moves_a_table(rig):
    def ops(suffix):
        return "".join(event.op for event in rig.judge.events(f"{rig.name}-{suffix}"))

    rig.sql("CREATE SCHEMA s; CREATE TABLE s.a (id int PRIMARY KEY); CREATE TABLE b (LIKE s.a INCLUDING ALL)")
    rig.sql("INSERT INTO s.a VALUES (1); INSERT INTO b VALUES (1)")
    tables = [{"table": "s.*", "topic": "{prefix}-{schema}-{table}"}, "public.*"]
    routes = [{"regex": r"(\w+)\.public\.(\w+)", "topic": "{1}-{2}"}]
    routes.append({"regex": r"(\w+)\.transaction", "topic": "{1}.tx"})
    rig.configure(tables=tables, topic_routes=routes, transaction_events=True)
    assert f"{rig.name}-s-a" in rig.command("check")
    connector = rig.start()
    rig.sql("ALTER TABLE b RENAME TO c; INSERT INTO c VALUES (2); CREATE TABLE s.later (LIKE s.a INCLUDING ALL)")
    rig.wait_for_log(connector, f"{rig.name}-s-later")
    assert {verdict["outcome"] for verdict in rig.verify().values()} == {"equal"}
    assert (ops("s-a"), ops("b")) == ("r", "rc")
    assert rig.judge.schema(f"{rig.name}-b-value")["namespace"] == f"{rig.name}.public.b"
    assert [event.value["status"] for event in rig.judge.events(f"{rig.name}.tx")] == ["BEGIN", "END"]

    rig.reload(connector, topic_routes=[*routes, {"regex": "(.*-b)", "topic": "{1}2"}])
    assert {verdict["outcome"] for verdict in rig.verify().values()} == {"equal"}
    assert (ops("b"), ops("b2")) == ("rc", "rr")


def test_a_route_that_may_not_be_shared_and_sends_two_tables_to_one_topic_is_refused_before_anything_is_made(rig):
    rig.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    rig.configure(topic_routes=[{"regex": r"(\w+)\..*", "topic": "{1}.all", "shared": False}])
    assert "collides with public.a's topic" in rig.run(exit_code=1)
    assert rig.value("SELECT count(*) FROM pg_publication") == 0


def test_a_later_table_that_would_get_a_captured_ones_topic_is_left_out(rig):
    rig.sql("CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE b.t (id int PRIMARY KEY)")
    rig.configure(tables=[{"table": "*.t", "topic": "{prefix}-{table}", "shared": False}])
    connector = rig.start()
    rig.sql("CREATE TABLE a.t (id int PRIMARY KEY); INSERT INTO a.t VALUES (-1)")
    rig.wait_for_log(connector, "collides with b.t's topic")
    rig.stop(connector)
    rig.sql("INSERT INTO a.t VALUES (-2); INSERT INTO b.t VALUES (1)")
    rig.run()
    rig.sql("DROP TABLE b.t")
    assert "collides with b.t's topic" in rig.run()
    assert [event.key["id"] for event in rig.judge.events(f"{rig.name}-t")] == [1]


def test_a_table_is_not_given_up_for_a_topic_that_it_cannot_have(rig):
    rig.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    rig.run()
    rig.sql("INSERT INTO b VALUES (1)")
    rig.configure(topic_routes=[{"regex": r"(.*)\.b", "topic": "{1}.a"}])
    assert "collides with public.a's topic" in rig.run(exit_code=1)
    rig.configure(topic_routes=[])
    rig.run()
    assert rig.ops("b") == [("c", {"id": 1})]
