"""One seed's run: writes and faults for a while, then calm until all is delivered, and then the judge."""

import logging
from collections import Counter
from contextlib import closing
from functools import partial
from typing import NamedTuple

from connector.config import Settings
from connector.errors import Fatal
from connector.state.commands import Command
from tests.simulation import workload
from tests.simulation.database import BAG, KEYED, NAMES, OIDS, OUTBOX, TENANT, Database
from tests.simulation.judge import judge
from tests.simulation.kafka import Broker, Entry, Outcome
from tests.simulation.process import Process
from tests.simulation.world import World

STORM_S = 2.5
PROCESSES_MAX = 3
TOPICS = {KEYED: "sim.keyed", TENANT: "sim.keyed", BAG: "sim.public.bag", OUTBOX: "sim.events.0"}
ROUTING = {"route_by": "large", "topic": "sim.events.{value}", "key": "id", "payload": "v"}


class Counts(NamedTuple):
    faults: Counter
    events: Counter


def simulate(seed, **fixed):
    """Returns the counts of faults and of events. A failure names the seed."""
    logging.disable()
    try:
        with closing(World(seed)) as world:
            return Run(world, **fixed).play()
    except (AssertionError, Fatal) as error:
        raise AssertionError(f"{error}\nReplay it with: pytest tests/simulation -k seeds --seed {seed}") from error
    finally:
        logging.disable(logging.NOTSET)


class Run:
    def __init__(self, world, *, luck=None, workers=None):
        """The seed picks what is not given. With less luck, faults come more often."""
        chance = world.chance
        self.world, self.broker = world, Broker()
        self.database = Database(first_xid=chance.choice([1000, 2**32 - 60]))
        self.faults, self.has_faults, self.luck = Counter(), True, luck or chance.choice([0.1, 0.15, 0.25, 0.5, 1, 3])
        self.processes = []
        self.encodings = {side: chance.choice(["avro", "json"]) for side in ("key", "value")}
        self.is_flat = world.one_in(3)
        shared = {"topic": TOPICS[KEYED], "flatten": self.is_flat}
        self.settings = Settings.model_validate(
            {
                "name": "sim",
                "postgres": {"dsn": "unused", "streaming": not world.one_in(4), "two_phase": world.one_in(2)},
                "tables": [
                    {"table": "keyed", **shared},
                    {"table": "tenant", **shared},
                    {"table": "outbox", "outbox": ROUTING},
                    "bag",
                ],
                "encoding": self.encodings,
                "backfill": {
                    "workers": workers or chance.choice([1, 2, 4]),
                    "dsn": "unused" if world.one_in(3) else None,
                },
                "spool": {"max_bytes": chance.choice([1500, 10**9, 10**9])},
                "kafka": {"bootstrap_servers": "unused", "max_transaction_records": chance.choice([3, 7, 20, 1000])},
                "schema_registry": {"url": "http://unused"} if "avro" in self.encodings.values() else None,
            }
        )

    def replace(self, process):
        """A zombie lives on beside its successor."""
        self.processes = [each for each in self.processes if not each.is_dead]
        if len(self.processes) < PROCESSES_MAX:
            self.processes.append(Process(self))

    def play(self):
        world, database = self.world, self.database
        workload.fill(world, database)
        clients = [world.spawn(partial(workload.client, world, database, STORM_S)) for _ in range(3)]
        clients.append(world.spawn(self._ask_for_backfills))
        if not world.one_in(3):
            clients.append(world.spawn(self._hold_tables))
        if world.one_in(2):
            clients.append(world.spawn(partial(workload.migrator, world, database, STORM_S)))
        self.processes.append(Process(self))
        world.run(lambda: all(client.dead for client in clients), deadline_s=60)
        self.has_faults = False
        for process in self.processes:
            process.kill()
        self.broker.refused_topics.clear()
        self.database.unreadable.clear()
        for oid in OIDS:
            self._request("resume", oid)
        last = Process(self, until="now")
        world.run(lambda: last.has_arrived, deadline_s=60)
        stored = (entry.value or b"" for entry in self.broker.committed("sim.tables"))
        events = judge(database, self.broker, self.encodings, is_flat=self.is_flat)
        events["several ranges"] = sum(b"]]],[[" in value for value in stored)
        del self.faults["any call"]  # each of those is counted under its own name too
        return Counts(+self.faults, +events)

    def _ask_for_backfills(self):
        while self.world.now < STORM_S:
            self.world.sleep(self.world.chance.expovariate(2))
            self._request("backfill", self.world.chance.choice([KEYED, KEYED, BAG, BAG, TENANT]))

    def _hold_tables(self):
        world = self.world
        while world.now < STORM_S:
            world.sleep(world.chance.expovariate(4))
            oid = world.chance.choice([KEYED, BAG, *OIDS])
            match world.chance.choice(["pause", "resume", "resume", "topic", "grant", "reload", "trim_held"]):
                case "topic":
                    self.broker.refused_topics ^= {TOPICS[oid]} if self.broker.table_states() else set()
                case "grant":  # so a TOAST value cannot be fetched, and a backfill fails
                    self.database.unreadable ^= {oid}
                case "reload":
                    for process in self.processes:
                        process.reload()
                case command:
                    self._request(command, oid)

    def _request(self, name, oid):
        ids = [state["id"] for state in self.broker.table_states() if state["table"] == ["public", NAMES[oid]]]
        for log in self.broker.logs["sim.commands"] if ids else ():
            command = Command(command=name, captures=ids, starts=sum(map(len, self.broker.logs["sim.held"])))
            log.append(Entry(b"%d" % len(log), command.to_json(), Outcome(committed=True)))
