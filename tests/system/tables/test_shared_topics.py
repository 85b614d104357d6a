import pytest

from connector.commands.erase import erase
from connector.config import Settings
from connector.errors import Fatal
from tests.support.judge import replay
from tests.support.waiting import wait_for

ORDERS = "CREATE SCHEMA tenant_{0}; CREATE TABLE tenant_{0}.orders (id int PRIMARY KEY, total int, note text)"


def add_tenants(rig, numbers, rows=3):
    for number in numbers:
        rig.sql(ORDERS.format(number))
        rig.sql(f"INSERT INTO tenant_{number}.orders SELECT n, {number}, 'secret' FROM generate_series(1, {rows}) n")


def share(rig, **entry):
    rig.configure(tables=[{"table": "tenant_*.orders", "topic": "{prefix}.{table}", "partitions": 3, **entry}])


def outcomes(rig, *arguments, **options):
    return {table: verdict["outcome"] for table, verdict in rig.verify(*arguments, **options).items()}


def tenants_of(events):
    return [event.key["__table"].partition(".")[0] for event in events]


def test_a_truncate_deletes_only_its_own_tables_rows(rig):
    add_tenants(rig, (1, 2))
    share(rig)
    rig.run()
    rig.sql("TRUNCATE tenant_1.orders")
    rig.run()
    events = rig.judge.events(f"{rig.name}.orders")
    assert tenants_of(event for event in events if event.op == "d") == ["tenant_1"] * 3
    assert [row["total"] for row in replay(events)] == [2] * 3


@pytest.mark.long
def test_fifty_tenants_after_one_is_truncated_and_others_migrate(rig):
    add_tenants(rig, range(50))
    share(rig)
    rig.run()
    rig.judge.registry.set_compatibility(f"{rig.name}.orders-value", "BACKWARD")
    connector = rig.start()
    rig.sql("TRUNCATE tenant_1.orders; INSERT INTO tenant_1.orders VALUES (2, 1)")
    rig.sql("ALTER TABLE tenant_2.orders ALTER total TYPE bigint, ADD paid bool DEFAULT true")
    rig.wait_for_log(connector, "backfill of tenant_2.orders is finished")
    rig.sql("ALTER TABLE tenant_3.orders ADD other int; UPDATE tenant_3.orders SET other = 1")
    rig.sql("UPDATE tenant_4.orders SET total = 0; ALTER TABLE tenant_5.orders RENAME TO renamed")
    add_tenants(rig, [50])
    rig.wait_for_log(connector, "backfill of tenant_50.orders is finished")
    assert outcomes(rig) == {f"tenant_{number}.orders": "equal" for number in range(51)}
    events = rig.judge.events(f"{rig.name}.orders")
    assert tenants_of(event for event in events if event.op == "d") == ["tenant_1"] * 2
    assert len(replay(events)) == 51 * 3 - 2
    assert not rig.journal("table_held")


@pytest.mark.long
@pytest.mark.parametrize(
    ("format_", "encoding", "flatten"),
    [
        ("native", "json", True),
        ("debezium", "avro", False),
        ("debezium", "string", False),
        ("debezium", "json-with-schema", True),
    ],
)
def test_a_repair_and_a_hold_concern_one_table(rig, format_, encoding, flatten):
    add_tenants(rig, (1, 11))
    rig.use_encoding(encoding)
    rig.configure(format=format_, flatten=flatten)
    share(rig)
    rig.run()
    rig.sql("DELETE FROM tenant_1.orders WHERE id = 1; UPDATE tenant_1.orders SET total = 9")
    rig.wait_for_free_slot()
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    rig.command("recover", "--no-backfill")
    rig.start()
    assert outcomes(rig, "--repair") == {"tenant_1.orders": "repaired", "tenant_11.orders": "equal"}
    rig.command("pause", "tenant_1.orders")
    rig.sql("DELETE FROM tenant_1.orders; DELETE FROM tenant_11.orders WHERE id = 2")
    assert outcomes(rig, exit_code=1) == {"tenant_1.orders": "unverified", "tenant_11.orders": "equal"}
    rig.command("resume", "tenant_1.orders")
    assert set(outcomes(rig).values()) == {"equal"}


@pytest.mark.long
def test_a_parent_with_its_children_and_tables_without_keys(rig):
    rig.sql("""CREATE TABLE p (v int); CREATE TABLE c () INHERITS (p);
        INSERT INTO p VALUES (1); INSERT INTO c VALUES (1);
        ALTER TABLE p REPLICA IDENTITY FULL; ALTER TABLE c REPLICA IDENTITY FULL""")
    rig.configure(tables=[{"table": "p", "shared": True}])
    connector = rig.start()
    rig.sql("TRUNCATE c; INSERT INTO c VALUES (2); CREATE TABLE k (PRIMARY KEY (v)) INHERITS (p)")
    rig.wait_for_log(connector, "is shared by tables without a key")
    rig.sql("DROP TABLE k")
    assert outcomes(rig) == {"public.p": "equal", "public.c": "equal"}
    headers = [dict(each.headers())["walferry.table"] for each in rig.judge.messages(rig.topic("p"))]
    pairs = list(zip(headers, (event.op for event in rig.events("p")), strict=True))
    assert [op for table, op in pairs if table == b"public.p"] == ["t", "r"]
    assert [op for table, op in pairs if table == b"public.c"] == ["t", "r", "t", "c"]


@pytest.mark.long
def test_without_a_key_field_the_topic_is_a_log(rig):
    add_tenants(rig, (1, 2))
    share(rig, shared={"key_field": None})
    rig.run()
    rig.sql("TRUNCATE tenant_1.orders; ALTER TABLE tenant_2.orders ADD paid bool DEFAULT true")
    assert "it is a log" in rig.run()
    assert [event.op for event in rig.judge.events(f"{rig.name}.orders")] == ["r"] * 6
    assert rig.topic_config(f"{rig.name}.orders")["cleanup.policy"][0] == "delete"
    share(rig, shared=True)
    assert "set `shared` as it was" in rig.run(exit_code=1)


@pytest.mark.long
def test_lost_state_a_lost_topic_and_an_erasure(rig):
    topic = f"{rig.name}.orders"
    add_tenants(rig, (1, 2))
    share(rig)
    rig.run()
    for suffix in ("checkpoint", "tables"):
        rig.delete_topic(f"{rig.name}.{suffix}")
    rig.sql("DELETE FROM tenant_1.orders WHERE id = 1")
    rig.command("recover")
    connector = rig.start()
    assert set(outcomes(rig).values()) == {"equal"}
    rig.delete_topic(topic)
    wait_for(lambda: len(rig.journal("topic_recreated")) == 2, "both tables to notice")
    assert set(outcomes(rig).values()) == {"equal"}

    rig.reload(connector, tables=[rig.settings["tables"][0] | {"exclude": ["note"]}])
    assert "would lose its rows" in rig.command("erase", "tenant_1.orders", "--yes", exit_code=1)
    rig.command("erase", "tenant_*.orders", "--yes")
    assert not any(b"secret" in (each.value() or b"") for each in rig.judge.messages(topic))
    add_tenants(rig, [3])
    rig.wait_for_log(connector, "backfill of tenant_3.orders is finished")
    assert set(outcomes(rig).values()) == {"equal"}
    assert not rig.journal("topic_purged")


@pytest.mark.long
def test_a_log_cannot_share_a_compacted_topic(rig):
    add_tenants(rig, (1, 2))
    entries = [{"table": f"tenant_{n}.orders", "topic": "{prefix}.orders"} for n in (1, 2)]
    rig.configure(tables=[entries[0], entries[1] | {"skipped_operations": ["update"]}])
    assert "both a log and compacted" in rig.run(exit_code=1)


@pytest.mark.long
def test_erase_spares_a_table_that_joins_while_it_asks(rig):
    def agree(_):
        add_tenants(rig, (2,))
        rig.wait_for_log(connector, "backfill of tenant_2.orders is finished")
        rig.wait_for_slot()

    add_tenants(rig, (1,))
    share(rig)
    connector = rig.start()
    with pytest.raises(Fatal, match="would lose its rows"):
        erase(Settings.model_validate(rig.settings), "tenant_*.orders", agree, print)
