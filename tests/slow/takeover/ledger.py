"""A table under writes with a ledger of its changes, by which a takeover is judged."""

from collections import defaultdict

from tests.support import debezium
from tests.support.waiting import wait_for

ROWS, PARTITIONS = 2000, 6
LEDGER = """
    CREATE SCHEMA audit; CREATE TABLE audit.ledger (entry bigserial, op text, id int, v int);
    CREATE FUNCTION audit.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO audit.ledger (op, id, v) SELECT op, id, v FROM (VALUES
            ('d', OLD.id, NULL, TG_OP = 'DELETE' OR OLD.id <> NEW.id),
            ('c', NEW.id, NEW.v, TG_OP = 'INSERT' OR OLD.id <> NEW.id),
            ('u', NEW.id, NEW.v, OLD.id = NEW.id)
        ) AS each (op, id, v, happened) WHERE happened;
        RETURN NULL;
    END $$;
    CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION audit.note()
"""


def start_debezium(rig, worker, encoding="avro", **changes):
    """The rig gets the config that `import-debezium` makes of it."""
    properties = debezium.properties(rig, rig.name, encoding, **{"table.include.list": r"public\.t", **changes})
    worker.request("PUT", f"{rig.name}/config", properties)
    debezium.use_imported_config(rig, {"name": rig.name, "config": properties})


def wait_for_more(rig, count=300):
    enough = rig.judge.log_size(rig.topic("t")) + count
    wait_for(lambda: rig.judge.log_size(rig.topic("t")) >= enough, "more records")


def changes_by_key(records):
    found = defaultdict(list)
    for record in records:
        if record.value and record.value["op"] != "r":
            found[record.key["id"]].append((record.value["op"], (record.value["after"] or {}).get("v")))
    return found


def committed(rig):
    found = defaultdict(list)
    for op, id_, v in rig.sql("SELECT op, id, v FROM audit.ledger ORDER BY entry"):
        found[id_].append((op, v))
    return found


def assert_no_key_moved(records):
    places = {}
    for record in records:
        place = record.raw_key, record.partition
        assert places.setdefault(record.key["id"], place) == place
    assert {partition for _, partition in places.values()} == set(range(PARTITIONS))


def take_over(rig):
    """Returns the running connector, and what `recover` has said."""
    said = rig.command("recover", "--keep-slot", "--no-backfill")
    connector = rig.start()
    rig.wait_for_log(connector, "is taken over")
    wait_for_more(rig)
    assert rig.verify()["public.t"]["outcome"] == "equal"
    return connector, said
