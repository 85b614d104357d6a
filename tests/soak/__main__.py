import argparse
import sys
from collections import Counter

from connector.sandbox import Sandbox
from tests.soak.soak import soak
from tests.support.rig import Rig

parser = argparse.ArgumentParser(prog="make soak ARGS=", description="Watches a connector under load for a long time.")
parser.add_argument("--minutes", type=float, default=120)
arguments = parser.parse_args()

with Sandbox(18) as sandbox:
    rig = Rig(sandbox)
    try:
        figures = soak(rig, 60 * arguments.minutes, sample_s=10)
    except BaseException:
        print(*(f"--- the end of a log\n{connector.output()[-3000:]}" for connector in rig.connectors[:1]), sep="\n")
        raise
    journal = Counter(entry["event"] for entry in rig.judge.documents(f"{rig.name}.journal"))
    print(f"{rig.value('SELECT count(*) FROM audit.ledger'):,} changes. The journal has: {dict(journal)}")
for name, early, late, highest, is_flat in figures:
    print(
        f"{name:18} early {early:7.1f}   late {late:7.1f}   highest {highest:7.1f}   {'flat' if is_flat else 'GROWS'}"
    )
sys.exit(not all(figure.is_flat for figure in figures))
