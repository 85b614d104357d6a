"""Real Debezium and Walferry read the same WAL, once for each set of modes and converter."""

from typing import NamedTuple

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


class Run(NamedTuple):
    modes: str
    encoding: str = "avro"
    decimals: str | None = None

    @property
    def name(self):
        return "".join(filter(None, self)).replace("-", "").removesuffix("avro")

    @property
    def properties(self):
        formats = {f"{side}.converter.decimal.format": self.decimals for side in ("key", "value")}
        return MODES[self.modes] | (formats if self.decimals else {})


def race(rig, runs, read=debezium.read):
    """By run and topic: Debezium's records, and ours. Their names differ in the first letter alone."""
    debezium_tables.create(rig)
    for run in runs:
        rig.sql(f"SELECT pg_create_logical_replication_slot('d{run.name}', 'pgoutput')")
        _run_walferry(rig, run)
    worker = Connect(rig.sandbox, "worker", avro=any(run.encoding == "avro" for run in runs))
    debezium_tables.write(rig)
    for run in runs:
        _run_walferry(rig, run)
    for run in runs:  # one at a time, since the registry fails those that register together
        _run_debezium(rig, worker, run)
    return {
        (run, topic): tuple(read(rig, f"{side}{run.name}.{topic}") for side in "dw")
        for run in runs
        for topic in TOPICS
        if topic not in LEFT_OUT.get(run.modes, ())
    }


def _run_walferry(rig, run):
    rig.settings.pop("debezium", None)
    rig.configure(
        name=f"w{run.name}",
        postgres={"publication": "shared", "manage_publication": False},
        tables=[{"table": "public.*", "backfill": False}],
        exclude_tables=["spatial_ref_sys", *LEFT_OUT.get(run.modes, ())],
        format="debezium",
        debezium=run.properties,
        messages="*",
        transaction_events=True,
    )
    rig.use_encoding(run.encoding)
    rig.run()


def _run_debezium(rig, worker, run):
    name = run.name
    shared = {"publication.name": "shared", "publication.autocreate.mode": "disabled", "snapshot.mode": "no_data"}
    shared |= {
        "provide.transaction.metadata": "true",
        "table.exclude.list": ",".join(LEFT_OUT.get(run.modes, ["none"])),
    }
    properties = debezium.properties(rig, f"d{name}", run.encoding, **shared, **run.properties)
    worker.request("PUT", f"d{name}/config", properties)
    ours = sum(1 for _ in rig.judge.messages(f"w{name}.transaction"))

    def is_done():
        topic = f"d{name}.transaction"
        return {topic, f"d{name}.public.odd-names"} <= rig.judge.topics().keys() and rig.judge.log_size(topic) >= ours

    debezium.wait_for_debezium(worker, f"d{name}", is_done, "Debezium's last record")
    worker.request("DELETE", f"d{name}")
