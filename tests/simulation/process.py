"""One process of the connector: the real sessions, whose threads are actors and whose adapters are simulated."""

from connector.errors import Transient
from connector.kafka.client import Clients
from connector.runtime.connections import Links
from connector.runtime.session import Errand, Session
from connector.state.topics import InternalTopics
from tests.simulation import kafka, postgres


class Process:
    def __init__(self, run, until=None):
        self.world, self.database, self.broker, self._run = run.world, run.database, run.broker, run
        self.is_dead = self.has_arrived = False
        self.link = None
        self._frozen_until = 0.0
        self._errand = Errand(self, lambda jobs: None, until, config_read_ms=0)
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

    def _strike(self, fault):
        self._run.faults[fault] += 1
        self.link.close()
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
                Session(self._run.settings, self._errand, lambda *arguments: SimulatedLinks(self, *arguments)).run()
                self.has_arrived = True
            except Transient:
                self.wait(0.02)

    # It is also the errand's event for a stop, which never comes.

    def is_set(self):
        return False

    def wait(self, timeout_s):
        self.world.sleep(timeout_s)
        self._obey_signals()


class SimulatedLinks(Links):
    def __init__(self, process, settings, opened):
        self._process, self.clock, self.settings, self.opened = process, process.world, settings, opened
        self.own = InternalTopics.under(settings.topic_prefix)
        self._link = link = process.link = postgres.Connections(process)
        self._is_open = True
        opened.callback(link.close)
        opened.callback(setattr, self, "_is_open", False)
        self.registry = kafka.Registry(process)
        self.stream, self.facts = postgres.Stream(link), postgres.Facts(link)
        self.catalog, self.publication = postgres.Catalog(link), postgres.Publication(link)

    def open_kafka(self):
        self.clients = Clients(self.settings)
        self.clients.producer = lambda properties: kafka.Producer(self._process, properties)
        self.topics, self.reader = kafka.Topics(self._process), kafka.Reader(self._process)

    def start_writer(self):
        self._repeat(self.writer.step)

    def start_worker(self, worker):
        self._repeat(worker.step)

    def start_topic_watch(self, watch):
        """The simulated broker loses no topic."""

    def inbox(self):
        return kafka.CommandConsumer(self._process, self.own.commands)

    def rows(self):
        return postgres.TableReader(self._link)

    def _stored_checkpoint(self):
        return self.reader.last(self.own.checkpoint, to_log_end=True)

    def _repeat(self, step):
        def work():
            while self._is_open:
                self._process.wait(0 if step() else self.clock.chance.random() / 30)

        self.clock.spawn(work)
