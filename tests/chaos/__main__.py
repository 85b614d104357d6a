"""Runs one seed after another, until the file of results has enough faults. Several runs may share that file."""

import argparse
import gc
import json
import random
import subprocess
import time
from collections import Counter
from pathlib import Path

from tests.chaos.campaign import campaign
from tests.chaos.workload import RATE
from tests.simulation.run import simulate

SIMULATED_SEEDS = 1000  # for one line of the results


def on_real_servers(seed):
    return campaign(seed, arguments.faults, 60 * arguments.minutes, arguments.rate)._asdict() | {"rate": arguments.rate}


def simulated(seed):
    outcomes = [simulate(each) for each in range(seed, seed + SIMULATED_SEEDS)]
    return {name: sum((getattr(each, name) for each in outcomes), Counter()) for name in ("faults", "events")}


def results():
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def total(name):
    return sum((Counter(each[name]) for each in results()), Counter())


def seeds():
    while total("faults").total() < (arguments.total or (1_000_000 if arguments.simulated else 3000)):
        yield random.randrange(10**6) * (SIMULATED_SEEDS if arguments.simulated else 1)


parser = argparse.ArgumentParser(prog="make chaos ARGS=", description=__doc__)
parser.add_argument("--simulated", action="store_true", help="use the simulation, and no real server")
parser.add_argument("--total", type=int, help="faults in the file of results; default: 3,000, or a million simulated")
parser.add_argument("--results", type=Path, help="default: build/chaos.jsonl or build/simulated.jsonl")
parser.add_argument("--seed", type=int, nargs="+", help="run these seeds and no others")
parser.add_argument("--faults", type=int, default=105, help="for each seed on real servers")
parser.add_argument("--minutes", type=float, default=15, help="after which such a seed gets no more faults")
parser.add_argument("--rate", type=int, default=RATE, help="transactions a second; lower it to run several at once")
arguments = parser.parse_args()

gc.freeze()
gc.set_threshold(100_000)  # the simulation's sessions are short, and leave many cycles
file = arguments.results or Path("build/simulated.jsonl" if arguments.simulated else "build/chaos.jsonl")
file.parent.mkdir(exist_ok=True)
commit = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True).stdout.strip()
for seed in arguments.seed or seeds():
    if arguments.simulated and any(each["seed"] == seed for each in results()):
        continue  # it would replay exactly
    began = time.monotonic()
    outcome = (simulated if arguments.simulated else on_real_servers)(seed)
    with file.open("a") as lines:
        print(json.dumps({"seed": seed, "commit": commit, "seconds": time.monotonic() - began, **outcome}), file=lines)
    print(f"Seed {seed} passed with {outcome['faults'].total():,} faults", flush=True)

faults, runs = total("faults"), results()
for name, count in (*sorted(total("events").items()), *sorted(faults.items()), ("faults in all", faults.total())):
    print(f"{count:12,}  {name}")
print(f"Nothing was lost, doubled or reordered in {sum(each['seconds'] for each in runs) / 60:.0f} minutes.")
print(f"Commits: {', '.join(dict.fromkeys(each['commit'] for each in runs))}")
if not arguments.simulated:
    print(f"The longest wait for delivery after a fault was {max(each['longest_wait_s'] for each in runs):.0f} s.")
