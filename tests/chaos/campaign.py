"""One seed's campaign. The seed picks the workload and the faults; the machine still picks their timing."""

import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.chaos import ledger, workload
from tests.chaos.faults import FAULTS
from tests.chaos.operator import Operator
from tests.chaos.stage import Stage


class Outcome(NamedTuple):
    faults: Counter
    events: Counter
    longest_wait_s: float  # from the healing of a fault until all is delivered


def campaign(seed, faults_max, seconds_max, rate=workload.RATE):
    chance = random.Random(seed)
    with Stage() as stage:
        stage.open(two_phase=seed % 2 == 1, key_in_json=seed % 4 < 2)
        rig = stage.rig
        try:
            rig.sql(workload.SCHEMA)
            stage.connector = rig.start(backfilled=False)
            with workload.running(stage.connect, seed, rate):
                faults, longest_wait_s = _strike(stage, seed, chance, faults_max, time.monotonic() + seconds_max)
            rig.stop(stage.connector)
            rig.configure(backfill={"rows_per_second": None})
            rig.run()
            events = ledger.judge(rig)
            assert {verdict["outcome"] for verdict in rig.verify().values()} == {"equal"}
            assert not any("Traceback" in connector.output() for connector in rig.connectors)
        except BaseException as error:
            rig.end_connectors()
            stage.save_logs(logs := Path(f"build/chaos-{seed}"))
            error.add_note(f"All logs are in {logs}.")
            error.add_note(f'Run it again with: make chaos ARGS="--seed {seed} --faults {faults_max} --rate {rate}"')
            raise
    return Outcome(faults, events, longest_wait_s)


def _strike(stage, seed, chance, faults_max, deadline):
    faults, deck, longest_wait_s, operator = Counter(), [], 0.0, Operator(stage.rig, chance)
    while faults.total() < faults_max and time.monotonic() < deadline:
        deck = deck or _shuffled(chance)
        fault = FAULTS[name := deck.pop()][0]
        print(f"{time.strftime('%X')} seed {seed}, fault {faults.total() + 1}: {name}", file=sys.stderr)
        fault(stage, random.Random(chance.random()))
        faults[name] += 1
        if chance.random() < 0.3:  # the next one strikes the recovery from this one
            time.sleep(chance.random())
            continue
        healed_at = time.monotonic()
        stage.wait_for_delivery()
        longest_wait_s = max(longest_wait_s, time.monotonic() - healed_at)
        operator.step()
    stage.wait_for_delivery()
    operator.finish()
    return faults, longest_wait_s


def _shuffled(chance):
    deck = [name for name, (_, count) in FAULTS.items() for _ in range(count)]
    return chance.sample(deck, len(deck))
