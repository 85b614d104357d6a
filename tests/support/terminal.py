import os
import pty
import subprocess
import sys
from contextlib import contextmanager, suppress


@contextmanager
def on_terminal(rig, *arguments):
    """Runs a command on a pseudo-terminal. Gives a function that returns all that it has shown."""
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def screen():
        with suppress(OSError):
            shown.extend(os.read(ours, 1 << 20))
        return shown.decode(errors="replace")

    command = [sys.executable, "-m", "connector", *arguments, "-c", rig.config_path]
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield screen
        finally:
            process.kill()
            os.close(theirs)
            os.close(ours)
