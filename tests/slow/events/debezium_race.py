"""Real Debezium and Walferry read the same WAL, once for each set of modes."""

from connector.sandbox.connect import Connect
from tests.slow.events import debezium_tables
from tests.support import debezium

DECIMAL, TIME, BINARY = "decimal.handling.mode", "time.precision.mode", "binary.handling.mode"
UNKNOWN, SCHEMA_NAMES, FIELD_NAMES = (
    "include.unknown.datatypes",
    "schema.name.adjustment.mode",
    "field.name.adjustment.mode",
)

# Each value of each mode is in one of these.
MODES = {
    "adaptive": {SCHEMA_NAMES: "avro"},
    "doubles": {
        DECIMAL: "double",
        TIME: "adaptive_time_microseconds",
        BINARY: "hex",
        "interval.handling.mode": "string",
        "hstore.handling.mode": "map",
        SCHEMA_NAMES: "avro_unicode",
        FIELD_NAMES: "avro_unicode",
    },
    "strings": {
        DECIMAL: "string",
        TIME: "connect",
        BINARY: "base64",
        UNKNOWN: "true",
        SCHEMA_NAMES: "avro",
        "tombstones.on.delete": "false",
        "extended.headers.enabled": "false",
    },
    "iso": {TIME: "isostring", BINARY: "base64-url-safe", SCHEMA_NAMES: "avro", FIELD_NAMES: "avro"},
    "micros": {TIME: "microseconds", UNKNOWN: "true", SCHEMA_NAMES: "avro"},
    "nanos": {TIME: "nanoseconds", SCHEMA_NAMES: "none"},
}
LEFT_OUT = {"nanos": ["public.times_not_null"]}  # in that mode, a delete there fails Debezium's task
TOPICS = [*(f"public.{table}" for table in debezium_tables.TABLES), "transaction", "message"]


def race(rig):
    """By modes and topic: Debezium's records, and ours. Their names differ in the first letter alone."""
    debezium_tables.create(rig)
    for name in MODES:
        rig.sql(f"SELECT pg_create_logical_replication_slot('d{name}', 'pgoutput')")
        _run_walferry(rig, name)
    worker = Connect(rig.sandbox, "worker", avro=True)
    debezium_tables.write(rig)
    for name in MODES:
        _run_walferry(rig, name)
    for name in MODES:  # one at a time, since the registry fails those that register together
        _run_debezium(rig, worker, name)
    return {
        (name, topic): tuple(debezium.read(rig, f"{side}{name}.{topic}") for side in "dw")
        for name in MODES
        for topic in TOPICS
        if topic not in LEFT_OUT.get(name, ())
    }


def _run_walferry(rig, name):
    rig.settings.pop("debezium", None)
    rig.configure(
        name=f"w{name}",
        postgres={"publication": "shared", "manage_publication": False},
        tables=[{"table": "public.*", "backfill": False}],
        exclude_tables=["spatial_ref_sys", *LEFT_OUT.get(name, ())],
        format="debezium",
        debezium=MODES[name],
        messages="*",
        transaction_events=True,
    )
    rig.run()


def _run_debezium(rig, worker, name):
    shared = {"publication.name": "shared", "publication.autocreate.mode": "disabled", "snapshot.mode": "no_data"}
    shared |= {"provide.transaction.metadata": "true", "table.exclude.list": ",".join(LEFT_OUT.get(name, ["none"]))}
    worker.request("PUT", f"d{name}/config", debezium.properties(rig, f"d{name}", **shared, **MODES[name]))
    ours = sum(1 for _ in rig.judge.messages(f"w{name}.transaction"))

    def is_done():
        topic = f"d{name}.transaction"
        return {topic, f"d{name}.public.odd-names"} <= rig.judge.topics().keys() and rig.judge.log_size(topic) >= ours

    debezium.wait_for_debezium(worker, f"d{name}", is_done, "Debezium's last record")
    worker.request("DELETE", f"d{name}")
