"""Short runs of `make chaos` and `make fuzz`."""

import subprocess
import sys

import pytest

from tests.chaos.campaign import campaign
from tests.chaos.faults import FAULTS

pytestmark = pytest.mark.timeout(1500)


def test_one_whole_deck_of_faults():
    outcome = campaign(seed=1, faults_max=sum(count for _, count in FAULTS.values()), seconds_max=1200)
    assert outcome.faults.keys() == FAULTS.keys()
    assert outcome.events["changes"] > 1000
    assert outcome.events["backfilled rows"] > 1000


def test_the_fuzzer_finds_no_fault(pytestconfig):
    command = [sys.executable, "-m", "tests.fuzz", "--seconds", "5"]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (run.returncode, run.stdout.count("with no fault")) == (0, 4), run.stderr
