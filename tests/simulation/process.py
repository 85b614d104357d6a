"""One process of the connector: the real sessions, whose threads are actors and whose adapters are simulated."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

from connector.errors import Reconnect, Reload, Transient
from connector.kafka.client import Clients
from connector.kafka.cluster import Kafka
from connector.kafka.state_store import StateStore
from connector.monitoring.metrics import ProcessMetrics
from connector.postgres.stream_source import StreamSource
from connector.runtime.connections import Postgres
from connector.runtime.session import ProcessState, RunOptions, Session
from connector.state.topics import InternalTopics
from tests.simulation import kafka, postgres


class Process:
    def __init__(self, run, until=None):
        self.world, self.database, self.broker, self._run = run.world, run.database, run.broker, run
        self.is_dead = self.has_arrived = False
        self.link = None
        self._frozen_until = 0.0
        self._options = RunOptions(self, lambda jobs: None, until)
        self._state, self._metrics = ProcessState(config_read_ms=0), ProcessMetrics()
        self.world.spawn(self._serve)

    def suffers(self, fault, one_in):
        if struck := self._run.has_faults and self.world.one_in(one_in * self._run.luck):
            self._run.faults[fault] += 1
        return struck

    def call(self):
        """Each adapter call begins here."""
        world, chance = self.world, self.world.chance
        world.sleep(chance.expovariate(20) if world.one_in(50) else chance.random() / 1000)
        if not self.is_dead and self.suffers("any call", one_in=250):
            self._strike(chance.choice(["kill", "kill", "zombie", "zombie", "hang-up", "PostgreSQL crash"]))
        self._obey_signals()

    def kill(self):
        self.is_dead = True
        if self.link:
            self.link.close()
        self.end_reservation()

    def end_reservation(self):
        if self.database.reserved_by is self:
            self.database.reserved_by = None

    def reload(self):
        self._state.reload.set()

    def _strike(self, fault):
        self._run.faults[fault] += 1
        self.link.close()
        self.end_reservation()
        if fault == "kill":
            self.kill()
        if fault == "zombie":
            self._frozen_until = self.world.now + self.world.chance.expovariate(5)
        if fault in ("kill", "zombie"):
            self._run.replace(self)
        if fault == "PostgreSQL crash" and not self.database.slot_reader and self.database.slot_history:
            self.database.slot = self.world.chance.choice(self.database.slot_history)

    def _obey_signals(self):
        while self.is_dead or self.world.now < self._frozen_until:
            self.world.sleep(None if self.is_dead else self._frozen_until - self.world.now)

    def _serve(self):
        while not self.has_arrived:
            try:
                self._state.reload.clear()
                with closing(SimulatedConnections(self, self._run.settings)) as connections:
                    Session(self._run.settings, connections, self._options, self._state, self._metrics).run()
                self.has_arrived = True
            except Reconnect as reason:
                self._state.is_reloading |= isinstance(reason, Reload)
                self.wait(0.02)
            except Transient:
                self._state.end_lock_reservation()
                self.wait(0.02)

    # It is also the event for a stop, which never comes.

    def is_set(self):
        return False

    def wait(self, timeout_s):
        self.world.sleep(timeout_s)
        self._obey_signals()


class SimulatedConnections:
    def __init__(self, process, settings):
        self._process, self.clock, self._settings = process, process.world, settings
        self._names = InternalTopics.under(settings.topic_prefix)
        self._link = process.link = postgres.Connections(process)
        self._is_open = True
        self._opened = ExitStack()
        self._opened.callback(self._link.close)
        self._opened.callback(setattr, self, "_is_open", False)

    def close(self):
        self._opened.close()

    def closing(self, part):
        return self._opened.enter_context(closing(part))

    def start(self, part):
        """The topic watcher has no steps, and is not started: the simulated broker loses no topic."""

        def work():
            while self._is_open:
                self._process.wait(0 if part.step() else self.clock.chance.random() / 30)

        if hasattr(part, "step"):
            self.clock.spawn(work)

    def keep_state(self):
        pass

    def registry(self):
        return kafka.Registry(self._process)

    def postgres(self):
        link = self._link
        source = StreamSource(postgres.Stream(link), None, None, {})
        return Postgres(source, postgres.Facts(link), postgres.Catalog(link), postgres.Publication(link))

    def catalog(self, _):
        return postgres.Catalog(self._link)

    def reserve_lock(self, _):
        self._link.call()
        self._process.database.reserved_by = self._process
        return SimpleNamespace(close=self._process.end_reservation)

    def table_reader(self, _):
        return postgres.TableReader(self._link)

    def standby(self, _):
        return postgres.Standby(self._link)

    def kafka(self):
        clients = Clients(self._settings)
        clients.producer = lambda properties: kafka.Producer(self._process, properties)
        topics, reader = kafka.Topics(self._process), kafka.Reader(self._process)
        return Kafka(clients, topics, reader, StateStore(topics, reader, self._names))

    def command_consumer(self, _):
        return kafka.CommandConsumer(self._process, self._names.commands)

    def last_checkpoint(self, opened):
        return opened.reader.last(self._names.checkpoint, to_log_end=True)
