"""Short runs of `make chaos`, `make soak` and `make fuzz`."""

import subprocess
import sys

import pytest

from tests.chaos.campaign import campaign
from tests.chaos.faults import FAULTS
from tests.soak.soak import soak

pytestmark = pytest.mark.timeout(1500)


def test_one_whole_deck_of_faults():
    outcome = campaign(seed=1, faults_max=sum(count for _, count in FAULTS.values()), seconds_max=1200)
    assert outcome.faults.keys() == FAULTS.keys()
    assert min(outcome.events[kind] for kind in ("u", "r")) > 1000
    assert outcome.events.keys() >= {"swept", "keyless u", "outbox events", "replay_finished", "config_reloaded"}


def test_threads_and_files_stay_flat_through_reloads_and_pauses(rig):
    """Memory takes longer to settle, and the time to restart is no matter for a test."""
    figures = {figure.name: figure for figure in soak(rig, seconds=60, sample_s=1)}
    assert (figures["threads"].is_flat, figures["file descriptors"].is_flat) == (True, True), figures


def test_the_fuzzer_finds_no_fault(pytestconfig):
    command = [sys.executable, "-m", "tests.fuzz", "--seconds", "3"]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (run.returncode, run.stdout.count("with no fault")) == (0, 11), run.stderr
