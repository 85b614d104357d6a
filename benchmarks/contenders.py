"""The programs that race. Each has a slot, a publication and a topic of its own."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.usage import peak_memory_mb
from connector.sandbox import Sandbox, connect
from connector.sandbox.processes import Process

TABLE = "public.events"


@dataclass(frozen=True)
class Track:
    """Where one contender runs one workload."""

    sandbox: Sandbox
    database: str
    name: str
    snapshots: bool = False  # the table's rows are there before the slot

    @property
    def topic(self) -> str:
        return f"{self.name}.{TABLE}"

    def make_slot(self) -> None:
        with self.sandbox.postgres.connect(self.database) as connection:
            connection.execute(f"CREATE PUBLICATION {self.name} FOR TABLE {TABLE}")
            connection.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [self.name])


@dataclass(frozen=True)
class Walferry:
    title: str = "Walferry, exactly once"
    settings: Mapping[str, object] = field(default_factory=dict)

    def prepare(self, track: Track) -> None:
        sandbox = track.sandbox
        settings = {
            "name": track.name,
            "postgres": {"dsn": sandbox.postgres.dsn(track.database)},
            "tables": [TABLE],
            "kafka": {"bootstrap_servers": sandbox.kafka.address},
            "schema_registry": {"url": sandbox.registry.url},
            "http": None,
            **self.settings,
        }
        self._config(track).write_text(json.dumps(settings))
        if not track.snapshots:
            self.spawn(track, "run", "--until", "now").finish("make Walferry's slot")

    def start(self, track: Track) -> Process:
        return self.spawn(track, "run")

    def time_to_finish(self, track: Track, command: str, *options: str, exit_code: int = 0) -> tuple[float, float]:
        """Seconds from its start to its exit, and megabytes at its peak."""
        began, process, peak_mb = time.monotonic(), self.spawn(track, command, *options), 0.0
        while process.exit_code is None:
            with suppress(OSError, IndexError):  # it has just ended
                peak_mb = peak_memory_mb(process)
            time.sleep(0.02)
        if process.exit_code != exit_code:
            raise RuntimeError(f"`walferry {command}` ended with {process.exit_code}: {process.output()[-2000:]}")
        return time.monotonic() - began, peak_mb

    def spawn(self, track: Track, command: str, *options: str) -> Process:
        words = [sys.executable, "-m", "connector", command, "-c", str(self._config(track)), *options]
        return track.sandbox.supervisor.spawn("walferry", words, env=self._environment(track))

    def _environment(self, track: Track) -> dict[str, str]:
        return {}

    @staticmethod
    def _config(track: Track) -> Path:
        return track.sandbox.supervisor.folder / f"{track.name}.yaml"


@dataclass(frozen=True)
class Peeker(Walferry):
    batch_messages: int = 0

    def start(self, track: Track) -> Process:
        words = [sys.executable, str(Path(__file__).with_name("peeking.py")), "run", "-c", str(self._config(track))]
        return track.sandbox.supervisor.spawn("peeking", words, env={"BATCH_MESSAGES": str(self.batch_messages)})


class Release(Walferry):
    """An earlier commit's code. It is built in a folder of its own."""

    def __init__(self, commit: str, settings: Mapping[str, object] = {}) -> None:
        super().__init__(f"Walferry at {commit}", settings)
        self.commit = commit

    def _environment(self, track: Track) -> dict[str, str]:
        folder = track.sandbox.supervisor.folder / self.commit
        if not folder.exists():
            subprocess.run(["git", "clone", "--quiet", "--no-checkout", Path(__file__).parents[1], folder], check=True)
            subprocess.run(["git", "checkout", "--quiet", self.commit], cwd=folder, check=True)
            subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True)
        return {"PYTHONPATH": str(folder)}


class Backfilling(Walferry):
    """Its backfill notes the keys of all changes. It sends its first chunk only when the backlog is done."""

    def prepare(self, track: Track) -> None:
        super().prepare(track)
        self.spawn(track, "backfill", TABLE).finish("ask for a backfill")


@dataclass(frozen=True)
class Discarder:
    title: str
    buffer_bytes: int
    sleep_s: float

    def prepare(self, track: Track) -> None:
        track.make_slot()

    def start(self, track: Track) -> Process:
        arguments = [track.sandbox.postgres.dsn(track.database), track.name, str(self.buffer_bytes), str(self.sleep_s)]
        return track.sandbox.supervisor.spawn(
            "discard", [sys.executable, Path(__file__).with_name("discard.py"), *arguments]
        )


@dataclass(frozen=True)
class Copier:
    title: str = "A bare COPY, by psql"

    def prepare(self, track: Track) -> None:
        pass

    def start(self, track: Track) -> Process:
        postgres = track.sandbox.postgres
        options = ["-o", "/dev/null", "-c", f"COPY {TABLE} TO STDOUT", postgres.dsn(track.database)]
        return track.sandbox.supervisor.spawn("psql", [postgres.programs / "psql", *options])


@dataclass(frozen=True)
class Debezium:
    avro: bool
    exactly_once: bool
    low_latency: bool = False
    with_schemas: bool = False

    @property
    def title(self) -> str:
        encoding = "Avro" if self.avro else "JSON with schemas" if self.with_schemas else "JSON"
        return f"Debezium, {encoding}, {'exactly' if self.exactly_once else 'at least'} once"

    def prepare(self, track: Track) -> None:
        connect.jars()
        track.make_slot()

    def start(self, track: Track) -> Process:
        restarted = (track.sandbox.supervisor.folder / f"{track.name}.properties").exists()
        tuning = {
            "exactly.once.source.support": "enabled" if self.exactly_once else "disabled",
            "producer.batch.size": 1_000_000,
            "producer.linger.ms": 0 if self.low_latency else 20,
            "producer.compression.type": "lz4",
        }
        if self.with_schemas:
            tuning |= {f"{side}.converter.schemas.enable": "true" for side in ("key", "value")}
        worker = connect.Connect(track.sandbox, track.name, avro=self.avro, settings=tuning)
        if not restarted:
            worker.request("PUT", f"{track.name}/config", self._connector(track))
        return worker.process

    def _connector(self, track: Track) -> dict[str, str]:
        return connect.debezium(track.sandbox, track.database, track.name) | {
            "publication.autocreate.mode": "disabled",
            "table.include.list": TABLE,
            "snapshot.mode": "initial" if track.snapshots else "no_data",
            "max.batch.size": "16384",
            "max.queue.size": "65536",
            "poll.interval.ms": "1" if self.low_latency else "10",
            "exactly.once.support": "required" if self.exactly_once else "requested",
        }


Contender = Walferry | Discarder | Copier | Debezium
