import signal
import sys
from pathlib import Path

import pytest

from connector.sandbox.processes import Supervisor
from tests.support.demo import assert_demo_was_exact, descendants, read_proc, running
from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres

DEMO = [sys.executable, "-u", "-m", "connector", "demo", "--seconds", "3", "--keep"]


@pytest.fixture
def demo():
    with Supervisor() as supervisor:
        yield supervisor.spawn("demo", DEMO, env={"COLUMNS": "120"})


def assert_leaves_nothing(demo, number):
    left = descendants(demo.pid)
    (folder,) = (Path(line.split("\0")[-2]) for pid in left if "guardian" in (line := read_proc(pid, "cmdline")))
    demo.send(number)
    exit_code = demo.wait()
    wait_for(lambda: not any(map(running, left)) and not folder.exists(), "the sandbox's end", deadline_s=30)
    assert "Traceback" not in demo.output()
    return exit_code


@pytest.mark.long
def test_the_demo_counts_nothing_lost_and_ctrl_c_leaves_no_process(demo):
    wait_for(lambda: "until Ctrl-C" in demo.output() or demo.exit_code is not None, "the count", deadline_s=280)
    assert_demo_was_exact(demo.output())
    assert assert_leaves_nothing(demo, signal.SIGINT) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_end_during_start_up_leaves_no_process(demo, number):
    def registry_is_starting():
        return any("quarkus" in read_proc(pid, "cmdline") for pid in descendants(demo.pid))

    wait_for(registry_is_starting, "the servers to be started", deadline_s=280)
    assert assert_leaves_nothing(demo, number) != 0
