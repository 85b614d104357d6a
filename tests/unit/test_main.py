import subprocess
import sys

import pytest

STOPPED_WHILE_LOADING = """
import signal, sys
from connector.__main__ import main

def stop(event, details):
    if event == "import" and details[0] == "connector.cli":
        signal.raise_signal(signal.SIGTERM)

sys.addaudithook(stop)
main()
"""


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [("run", 0), ("run --until now", 1), ("run -c my.yaml --until=0/1", 1), ("verify", 1)],
)
def test_a_sigterm_while_loading_is_a_success_only_for_a_run_with_no_end(arguments, exit_code):
    command = [sys.executable, "-c", STOPPED_WHILE_LOADING, *arguments.split()]
    ended = subprocess.run(command, capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (exit_code, b"")
