"""Two connectors read the campaign's workload. One is never restarted, and the other is killed again and again."""

import copy
import random
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.chaos import ledger, workload

RELOAD_EVERY, RESTART_EVERY = 3, 6  # in samples


class Figure(NamedTuple):
    name: str
    early: float  # the median in the run's second tenth, when it has warmed up
    late: float  # and in its last
    highest: float
    is_flat: bool


# What a late median may be, from the early one.
LIMITS = {
    "memory, MB": lambda early: 1.15 * early,
    "threads": lambda early: early + 1,
    "file descriptors": lambda early: early + 2,
    "restart, s": lambda early: 1.5 * early + 0.5,
}


def soak(rig, seconds, sample_s):
    rig.sql(workload.SCHEMA)
    rig.stream_early()
    rig.configure(tables=workload.TABLES, encoding={"key": "json", "value": "avro"}, backfill={"workers": 2})
    other = copy.copy(rig)
    other.name = f"{rig.name}_other"
    other.config_path = rig.config_path.with_stem(other.name)
    other.configure(name=other.name)
    steady, restarted = rig.start(fresh=True), other.start(fresh=True)
    samples, chance, began = {name: [] for name in LIMITS}, random.Random(1), time.monotonic()

    with workload.running(rig.connect, seed=1):
        for number in range(int(seconds / sample_s)):
            time.sleep(max(0, began + (number + 1) * sample_s - time.monotonic()))
            assert (steady.exit_code, restarted.exit_code) == (None, None), "a connector has stopped"
            for name, value in _usage(steady.pid).items():
                samples[name].append(value)
            if number % RESTART_EVERY == 0:
                restarted.end(signal.SIGKILL)
                killed_at = time.monotonic()
                restarted = other.start(backfilled=False, fresh=True)
                samples["restart, s"].append(time.monotonic() - killed_at)
                print(f"{killed_at - began:6.0f} s", {n: round(v[-1], 1) for n, v in samples.items()}, file=sys.stderr)
            if number % RELOAD_EVERY == 0:
                rig.reload(steady, backfill={"rows_per_second": chance.randrange(2000, 20_000)})
            elif number % RELOAD_EVERY == 1:
                rig.command("pause", paused := chance.choice([*workload.KEYED, "bag"]))
                rig.command("backfill", chance.choice(workload.KEYED))
            else:
                rig.command("resume", paused)

    rig.spawn("*.*", command="resume").wait(240)  # `run` below fails if a table is still paused
    for each, connector in ((rig, steady), (other, restarted)):
        each.stop(connector)
        each.run()
        ledger.judge(each)
    return [_figure(name, values) for name, values in samples.items()]


def _usage(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {
        "memory, MB": int(status["VmRSS"].split()[0]) / 1024,
        "threads": int(status["Threads"]),
        "file descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


def _figure(name, values):
    tenth = max(1, len(values) // 10)
    early, late = statistics.median(values[tenth : 2 * tenth]), statistics.median(values[-tenth:])
    return Figure(name, early, late, max(values), late <= LIMITS[name](early))
