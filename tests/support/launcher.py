"""Starts `walferry` as a fork of a process that has imported it, since imports are most of a short run's cost.

Each fork is a process of its own, with the real command line, log, signals and exit code.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from connector.sandbox.processes import Process


class Launcher:
    def __init__(self, supervisor):
        self._folder = supervisor.folder
        self._address = str(self._folder / "launcher")
        self._count = 0
        # Its forks stay in its process group, which the sandbox's guardian ends.
        parent = supervisor.spawn("launcher", [sys.executable, __file__, self._address])
        parent.wait_until(lambda: "ready" in parent.output(), "the launcher")

    def spawn(self, arguments):
        self._count += 1
        log = self._folder / f"walferry-{self._count}.log"
        log.touch()
        return Forked(_Child(self._address, [str(log), *map(str, arguments)]), log)


class Connector(Process):
    def output(self):
        """With the JSON lines of its log as text."""

        def as_text(line):
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                head = f"{entry['time']} {entry['level']} {entry['message']}"
                return "\n  Fix: ".join([head, *filter(None, [entry.get("fix")])]) + entry.get("trace", "") + "\n"
            return line

        return "".join(map(as_text, super().output().splitlines(keepends=True)))


class Forked(Connector):
    pass


class _Child:
    """As much of a Popen as Process needs."""

    def __init__(self, address, request):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            answers = connection.makefile("rw")
        print(json.dumps(request), file=answers, flush=True)
        self.pid, self.returncode = int(answers.readline()), None
        self._reaper = threading.Thread(target=self._reap, args=[answers], daemon=True)
        self._reaper.start()

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self, timeout_s):
        self._reaper.join(timeout_s)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("walferry", timeout_s)
        return self.returncode

    def _reap(self, answers):
        with answers:
            self.returncode = int(answers.readline() or -signal.SIGKILL)


def _do_first_time_work():
    """What each process would otherwise repeat: building the models, and the imports of a first HTTP client."""
    from connector.config.section import Section
    from connector.config.settings import RegistrySettings
    from connector.kafka.schema_registry import SchemaRegistry
    from connector.state.base import Frozen

    models = [Section, Frozen]
    for model in models:  # it grows
        model.model_rebuild()
        models += model.__subclasses__()
    SchemaRegistry(RegistrySettings(url="http://127.0.0.1")).close()  # it connects to nothing


def _serve(address):
    import connector.cli
    import connector.commands.check
    import connector.commands.recover.command
    import connector.commands.requests
    import connector.commands.run
    import connector.commands.status
    import connector.commands.verify.command
    from connector.__main__ import main

    assert connector
    _do_first_time_work()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            log, *sys.argv[1:] = json.loads(connection.makefile().readline())
            if pid := os.fork():
                connection.sendall(b"%d\n" % pid)
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os._exit(0)
        with Path(log).open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        main()


if __name__ == "__main__":
    _serve(sys.argv[1])
