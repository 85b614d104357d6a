"""One game: a fresh database and connector, and rounds of moves that each end before the judge."""

import json
import time
from collections import Counter
from contextlib import nullcontext, suppress
from random import Random

from tests.migrations.application import Application, Failure, Refused
from tests.migrations.connectors import Connectors
from tests.migrations.fixes import Fixes, holds_in
from tests.migrations.judge import MASK_KEY, Judge
from tests.migrations.moves import MOVES
from tests.migrations.moves.tables import PARTITIONED_KINDS, PLAIN_KINDS, make_table
from tests.migrations.topics import Topics

ROUNDS = 25
FEATURES = sorted({"row_filter", *MOVES, *PLAIN_KINDS, *PARTITIONED_KINDS})
_FIXES_MAX = 12  # in one round
_LIVE_DEADLINE_S = 60
_LONG_PAUSE_S = 3.2  # the connector looks at the catalog every 3 s


class Game:
    """The seed picks the statements, and when the connector is started or ended. The machine picks the timing."""

    def __init__(self, rig, seed, without=()):
        self.seed = seed
        self.counts = Counter()
        self.trace = []
        self._rig = rig
        self._without = set(without)
        self._entries = {}
        note = self.trace.append
        self.app = Application(rig, note, self.counts)
        self.connectors = Connectors(rig, note, self.counts)
        self._topics = Topics(rig.name, rig.judge.admin, rig.sandbox.kafka.address, rig.sandbox.registry.url)
        self._fixes = Fixes(rig, self.app, self._entries, self._topics, note)
        self.judge = Judge(rig.connection, rig.name, self._entries, self._topics, self.app.history)

    def close(self):
        self._topics.close()

    def play(self, rounds=ROUNDS):
        self.set_up()
        for number in range(1, rounds + 1):
            self._play_round(number, last=number == rounds)

    def report(self):
        return "\n".join([*self.trace, f"-- the config's tables: {json.dumps(self._rig.settings['tables'])}"])

    def set_up(self):
        app = self.app
        self._seed_round(0)
        plain, partitioned = (self._allowed(kinds) for kinds in (PLAIN_KINDS, PARTITIONED_KINDS))
        make_table(app, "public.people", app.pick(plain), secrets=True)
        make_table(app, "public.orders", app.pick(plain))
        if app.chance(0.5):
            make_table(app, "public.cards", app.pick(partitioned or plain), secrets=True)
        else:
            make_table(app, "public.parts", app.pick(partitioned or plain))
        if app.chance(0.3) and app.version >= 15 and "row_filter" not in self._without:
            app.history.filtered.add("orders")
        self._entries.update({table.name: self._fixes.first_entry(table) for table in app.schema.main_tables})
        make_table(app, "auto.one", app.pick(plain))
        self._rig.configure(mask_secret=MASK_KEY)
        self._fixes.save_config()
        self._converge_by_restart()
        if app.chance(0.5):
            self.trace.append("-- the registry now demands BACKWARD of the subjects so far")
            for topic in list(self._topics.sinks):
                self._rig.judge.registry.set_compatibility(f"{topic}-value", "BACKWARD")

    def _allowed(self, names):
        return [name for name in names if name not in self._without]

    def _seed_round(self, number):
        # What depends on timing draws from the second, so that it does not change the statements.
        self.app.random = Random(f"{self.seed} {number} application")
        self._random = Random(f"{self.seed} {number} connector")
        self._operator = Random(f"{self.seed} {number} operator")

    def _play_round(self, number, *, last):
        self._seed_round(number)
        self.trace.append(f"-- ROUND {number}")
        self.counts["rounds"] += 1
        mode = self._random.choices(["down", "running", "live"], [50, 33, 0 if last else 17])[0]
        if mode == "down":
            self._end_connector()
        elif not self.connectors.running:
            self.connectors.start()
        self.app.before_statement = self._disturb if mode == "running" else None
        paused = self._pause_some()
        for _ in range(self.app.random.randint(2, 4)):
            self._play_move()
        if paused:
            self._resume(paused, mode)
        if mode == "live" and self._converges_live():
            self.counts["rounds without a restart"] += 1
            return
        self._end_connector()
        if self._random.random() < 0.12:
            self.connectors.start_and_kill(self._random.uniform(0.1, 0.9))
        self._converge_by_restart()

    def _pause_some(self):
        chance = self._operator
        self._topics.catch_up()
        captured = [state for _, state in sorted(self._topics.states.items()) if state["phase"] != "removed"]
        paused = [state for state in captured if chance.random() < 0.6] if chance.random() < 0.35 else []
        if paused:
            self.trace.append(f"-- pause {', '.join(state['topic'] for state in paused)}")
            self.counts["pauses"] += len(paused)
            self._topics.request("pause", paused)
        return paused

    def _resume(self, paused, mode):
        """A connector that is down first takes the round's changes into the held topic."""
        if mode == "down":
            self.connectors.start()
            self._rig.sql("SELECT pg_sleep(%s)", [self._operator.uniform(0, 1)])
        if self._operator.random() < 0.5:
            self._rig.configure(backfill={"rows_per_second": self._operator.randrange(10**6, 10**7)})
            self.connectors.reload()
        self.trace.append("-- resume")
        self._topics.request("resume", paused)

    def _play_move(self):
        app = self.app
        names = self._allowed(MOVES)
        before = self.counts["statements"]
        while self.counts["statements"] == before:  # a move may find nothing to work on
            name = app.random.choices(names, [MOVES[name][1] for name in names])[0]
            in_one = app.chance(0.25)
            self.trace.append(f"-- {name}")
            with suppress(Refused), app.transaction(commit=app.chance(0.9)) if in_one else nullcontext():
                MOVES[name][0](app)
            if self.counts["statements"] == before:
                self.trace.pop()

    def _disturb(self, *, in_transaction):
        if self._random.random() < 0.008:
            self.trace.append(f"-- a pause of {_LONG_PAUSE_S} s")
            time.sleep(_LONG_PAUSE_S)
        elif in_transaction:
            return  # a start might wait for this very transaction
        elif self._random.random() < 0.05:
            if self.connectors.running:
                self._end_connector()
            else:
                self.connectors.start()
        elif self._random.random() < 0.1:
            time.sleep(self._random.uniform(0, 0.2))  # lets the connector get ahead of the next statement

    def _end_connector(self):
        self._random.choice([self.connectors.kill, self.connectors.terminate])()

    def _converges_live(self):
        """False if the connector holds or skips a table, and so needs a fix. A hold gets its first by a reload."""
        self.trace.append("-- waiting for the running connector")
        deadline = time.monotonic() + _LIVE_DEADLINE_S
        while self.connectors.running and not self._skips():
            findings = self.judge.findings(self.app.schema) + self.judge.status_findings(self.app.schema)
            if not findings:
                return True
            if not self._topics.complaints and (holds := holds_in(self._topics.status)):
                self._fixes.apply(holds[0], self._random, again=False)
                self.connectors.reload()
                return False
            if self._topics.complaints or time.monotonic() > deadline:
                raise Failure("\n".join(findings))
            time.sleep(0.7)
        return False

    def _skips(self):
        """A new table that the connector refuses does not stop the others, but it needs its fix all the same."""
        skips = self.connectors.skips()
        uncaptured = self.judge.uncaptured(self.app.schema) if skips else ()
        return [skip for skip in skips if skip.table in uncaptured] + self.connectors.doubts()

    def _converge_by_restart(self):
        met = Counter()
        while stops := self.connectors.run_until_now() or self._skips():
            stop = stops[0]
            met[stop] += 1
            if met[stop] > 2 or met.total() > _FIXES_MAX:
                raise Failure(f"The printed fixes do not end this stop: {stop.problem} Fix: {stop.fix}")
            self._fixes.apply(stop, self._random, again=met[stop] > 1)
            self.counts["stops fixed" if met[stop] == 1 else "stops that needed a second fix"] += 1
        if findings := self.judge.findings(self.app.schema):
            raise Failure("\n".join(findings))
        self.counts["holds"] = len(self._rig.journal("table_held"))
        self.app.history.forget_recent()
        self.app.history.note(self.app.schema)
        self.judge.remember_holders()
        self.judge.remember_rows()
