"""One seed's run: writes and faults for a while, then calm until all is delivered, and then the judge."""

import logging
from collections import Counter
from contextlib import closing
from functools import partial

from connector.config import Settings
from connector.errors import Fatal
from connector.state.commands import Command
from tests.simulation import workload
from tests.simulation.database import BAG, KEYED, Database
from tests.simulation.judge import judge
from tests.simulation.kafka import Broker, Entry, Outcome
from tests.simulation.process import Process
from tests.simulation.world import World

STORM_S = 2.5
PROCESSES_MAX = 3
TABLES = ("keyed", "bag")


def simulate(seed):
    """Returns the counts of faults and of events. A failure names the seed."""
    logging.disable()
    try:
        with closing(World(seed)) as world:
            return Run(world).play()
    except (AssertionError, Fatal) as error:
        raise AssertionError(f"{error}\nReplay it with: pytest tests/simulation -k seeds --seed {seed}") from error
    finally:
        logging.disable(logging.NOTSET)


class Run:
    def __init__(self, world):
        chance = world.chance
        self.world, self.broker = world, Broker()
        self.database = Database(first_xid=chance.choice([1000, 2**32 - 60]))
        self.faults, self.has_faults, self.luck = Counter(), True, chance.choice([0.5, 1, 3])
        self.processes = []
        self.settings = Settings.model_validate(
            {
                "name": "sim",
                "postgres": {"dsn": "unused", "streaming": not world.one_in(4), "two_phase": world.one_in(2)},
                "tables": ["public.*"],
                "backfill": {"workers": chance.choice([1, 2, 4]), "dsn": "unused" if world.one_in(3) else None},
                "spool": {"max_bytes": chance.choice([1500, 10**9, 10**9])},
                "kafka": {"bootstrap_servers": "unused", "max_transaction_records": chance.choice([3, 7, 20, 1000])},
                "schema_registry": {"url": "http://unused"},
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
        self.processes.append(Process(self))
        world.run(lambda: all(client.dead for client in clients), deadline_s=60)
        self.has_faults = False
        for process in self.processes:
            process.kill()
        self.broker.refused_topics.clear()
        self.database.unreadable.clear()
        for table in TABLES:
            self._request("resume", table)
        last = Process(self, until="now")
        world.run(lambda: last.has_arrived, deadline_s=60)
        stored = (entry.value or b"" for entry in self.broker.committed("sim.tables"))
        self.faults["several ranges"] = sum(b"]]],[[" in value for value in stored)
        return self.faults + judge(database, self.broker)

    def _ask_for_backfills(self):
        while self.world.now < STORM_S:
            self.world.sleep(self.world.chance.expovariate(2))
            self._request("backfill", "bag" if self.world.one_in(3) else "keyed")

    def _hold_tables(self):
        world = self.world
        while world.now < STORM_S:
            world.sleep(world.chance.expovariate(4))
            table = world.chance.choice(TABLES)
            match world.chance.choice(["pause", "resume", "resume", "topic", "grant", "reload", "trim_held"]):
                case "topic":
                    self.broker.refused_topics ^= {f"sim.public.{table}"} if self.broker.table_states() else set()
                case "grant":  # so a TOAST value cannot be fetched, and a backfill fails
                    self.database.unreadable ^= {KEYED if table == "keyed" else BAG}
                case "reload":
                    for process in self.processes:
                        process.reload()
                case command:
                    self._request(command, table)

    def _request(self, name, table):
        ids = [state["id"] for state in self.broker.table_states() if state["table"] == ["public", table]]
        for log in self.broker.logs["sim.commands"] if ids else ():
            command = Command(command=name, captures=ids, starts=sum(map(len, self.broker.logs["sim.held"])))
            log.append(Entry(b"%d" % len(log), command.to_json(), Outcome(committed=True)))
