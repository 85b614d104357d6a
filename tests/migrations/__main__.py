import argparse
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from connector.sandbox import Sandbox
from tests.migrations.application import Failure
from tests.migrations.game import FEATURES, ROUNDS, Game
from tests.support.rig import Rig

COUNTS = ("rounds", "statements", "kills", "stops fixed", "excused refusals", "failures")

parser = argparse.ArgumentParser(prog="python -m tests.migrations", description="Plays random migrations.")
parser.add_argument("--seed", type=int, default=1, help="from which each game's seed is derived")
parser.add_argument("--rounds", type=int, default=2000, help=f"in all, at {ROUNDS} a game")
parser.add_argument("--game", type=int, nargs="+", metavar="SEED", help="replay only these games")
parser.add_argument("--jobs", type=int, default=4, help="games at a time")
parser.add_argument("--postgres", type=int, default=18, help="the major version")
parser.add_argument("--keep-going", action="store_true", help="begin further games after a failure")
parser.add_argument("--without", nargs="+", default=[], choices=FEATURES, metavar="NAME", help="moves or table kinds")
arguments = parser.parse_args()

counts = Counter(dict.fromkeys(COUNTS, 0))
failures = []
lock = threading.Lock()
interrupted = threading.Event()


def play(sandbox, seed, rounds):
    if interrupted.is_set() or (failures and not arguments.keep_going):
        return
    with closing(Rig(sandbox)) as rig, closing(Game(rig, seed, arguments.without)) as game:
        try:
            game.play(rounds)
            outcome = f"Game {seed} passed."
        except Exception as error:  # noqa: BLE001 - the game's report is needed whatever went wrong
            outcome = describe(game, str(error) if isinstance(error, Failure) else traceback.format_exc())
        finally:
            for connector in rig.connectors:
                connector.end()
        with lock:
            counts.update(game.counts)
            counts["tables compared"] += game.judge.comparisons
            print(outcome, flush=True)


def describe(game, reason):
    game.counts["failures"] += 1
    headline = f"Game {game.seed} FAILED in round {game.counts['rounds']}: {reason}"
    folder = Path(tempfile.mkdtemp(prefix=f"walferry-game-{game.seed}-"))
    (folder / "connector.log").write_text(game.connectors.log())
    (folder / "game.sql").write_text(f"{game.report()}\n\n{headline}\n")
    failures.append(f"{headline.splitlines()[0]:.220} ({folder})")
    return f"{game.report()}\n{headline}\nThe log: {folder}/connector.log. To replay it: --game {game.seed}\n"


if arguments.game:
    games = [(seed, ROUNDS) for seed in arguments.game]
else:
    starts = range(0, arguments.rounds, ROUNDS)
    games = [(arguments.seed * 10000 + at, min(ROUNDS, arguments.rounds - start)) for at, start in enumerate(starts)]
began = time.monotonic()
with Sandbox(arguments.postgres) as servers, ThreadPoolExecutor(arguments.jobs) as pool:
    try:
        for future in [pool.submit(play, servers, *game) for game in games]:
            future.result()
    finally:
        interrupted.set()
print(*failures, sep="\n")
for name, count in (*counts.items(), ("seconds", round(time.monotonic() - began))):
    print(f"{count:10,}  {name}")
sys.exit(bool(failures))
