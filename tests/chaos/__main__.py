import argparse
from collections import Counter

from tests.chaos.campaign import campaign

parser = argparse.ArgumentParser(prog="make chaos ARGS=", description="Strikes a connector with faults, and judges it.")
parser.add_argument("--seed", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="each gets fresh servers")
parser.add_argument("--faults", type=int, default=105, help="for each seed")
parser.add_argument("--minutes", type=float, default=15, help="for each seed, after which it gets no more faults")
arguments = parser.parse_args()

faults, events, waits_s = Counter(), Counter(), []
for seed in arguments.seed:
    outcome = campaign(seed, arguments.faults, 60 * arguments.minutes)
    print(f"Seed {seed} passed: {outcome.faults.total()} faults, {dict(outcome.events)}", flush=True)
    faults += outcome.faults
    events += outcome.events
    waits_s.append(outcome.longest_wait_s)
for name, count in (*sorted(faults.items()), ("faults in all", faults.total()), *events.items()):
    print(f"{count:10,}  {name}")
print(f"Nothing was lost, doubled or reordered. The longest wait for delivery after a fault was {max(waits_s):.0f} s.")
