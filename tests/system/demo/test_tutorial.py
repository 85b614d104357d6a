"""Types the tutorial's commands into its shell, and waits for each output that the page shows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.any_postgres, pytest.mark.timeout(600)]

PAGE = Path(__file__).parents[3] / "docs/tutorial.md"


def test_each_command_succeeds_and_prints_what_the_page_shows(tmp_path):
    def shows(text):
        has_ended = shell.poll() is not None
        is_shown = text in log.read_text()
        assert is_shown or not has_ended, log.read_text()
        return is_shown

    blocks, log = re.findall(r"^```(sh|text)\n(.*?)^```", PAGE.read_text(), re.S | re.M), tmp_path / "log"
    command, environment = [sys.executable, "-m", "connector", "demo", "--shell"], os.environ | {"SHELL": "bash"}
    with log.open("w") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        shell = subprocess.Popen(command, env=environment, text=True, start_new_session=True, **streams)
    try:
        print("set -e", file=shell.stdin)
        for number, (kind, text) in enumerate(blocks):
            if kind == "sh":
                print(text.replace("exit\n", "") + f"echo 'block {number} is done'", file=shell.stdin, flush=True)
            for line in [f"block {number} is done"] if kind == "sh" else text.splitlines():
                wait_for(lambda: shows(line), repr(line), deadline_s=280)  # noqa: B023
        shell.stdin.close()
        assert shell.wait(120) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    events = re.findall(r"(backfill|insert|update|delete) +public.orders id=(\d)", log.read_text())
    assert [f"{op[0]}{id_}" for op, id_ in events] == ["b1", "b2", "u1", "d2", "i3", "i4"]
