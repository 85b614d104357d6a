"""Starts processes so that none outlives its owner."""

import contextlib
import os
import pwd
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from connector.errors import Fatal, Stopped

LOOPBACK = "127.0.0.1"
START_DEADLINE_S = 120
# Below the kernel's range for outgoing connections, so that a stopped server gets its port back.
PORTS = range(15000, 32000)

_ports_given: set[int] = set()


def free_port() -> int:
    while True:
        port = random.SystemRandom().choice(PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            if port not in _ports_given:
                _ports_given.add(port)
                return port


def unprivileged_user() -> pwd.struct_passwd | None:
    """Whom to run PostgreSQL as, since it refuses to run as root."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


class Process:
    """One child in a session of its own, with its output in a file."""

    def __init__(self, popen: subprocess.Popen[bytes], log: Path) -> None:
        self._popen = popen
        self.pid = popen.pid
        self.log = log

    @property
    def exit_code(self) -> int | None:
        return self._popen.returncode

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def send(self, number: int) -> None:
        self._popen.send_signal(number)

    def wait(self, timeout_s: float | None = START_DEADLINE_S) -> int:
        return self._popen.wait(timeout_s)

    def end(self, number: int = signal.SIGKILL) -> int:
        self.send(number)
        self.send(signal.SIGCONT)
        return self.wait()

    def wait_until(self, ready: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + START_DEADLINE_S
        while not ready():
            if self.exit_code is not None or time.monotonic() > deadline:
                raise self._failure(f"Waited in vain for {what}")
            time.sleep(0.05)

    def finish(self, what: str, timeout_s: float | None = START_DEADLINE_S) -> None:
        if self.wait(timeout_s):
            raise self._failure(f"Could not {what}")

    def _failure(self, problem: str) -> Fatal:
        tail = "\n".join(self.output().splitlines()[-25:])
        return Fatal(f"{problem}. The program's last words:\n{tail}", "mend what it reports, and try again.")


class Supervisor:
    """Owns a temporary folder and the processes that work in it. A guardian process clears up both."""

    def __enter__(self) -> Self:
        # Root's own temporary folder may be closed to the user that PostgreSQL runs as.
        self.folder = Path(tempfile.mkdtemp(prefix="walferry-", dir="/tmp" if unprivileged_user() else None))
        self.folder.chmod(0o711)
        self._lock = threading.Lock()
        self._closed = False
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("guardian.py"), self.folder],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        self._guardian.communicate()

    def spawn(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: pwd.struct_passwd | None = None,
        last_signal: int = signal.SIGKILL,
    ) -> Process:
        identity: dict[str, Any] = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}
        with self._lock:
            if self._closed:
                raise Stopped
            descriptor, log = tempfile.mkstemp(prefix=f"{name}-", suffix=".log", dir=self.folder)
            with os.fdopen(descriptor, "wb") as output:
                popen = subprocess.Popen(
                    command,
                    cwd=cwd or self.folder,
                    env={**os.environ, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    **identity,
                )
            self._tell_guardian(popen.pid, last_signal)
        threading.Thread(target=self._reap, args=(popen,), daemon=True).start()
        return Process(popen, Path(log))

    def _reap(self, popen: subprocess.Popen[bytes]) -> None:
        popen.wait()
        with self._lock:
            # The id is free for a stranger's process now, so the guardian must forget it.
            if not self._closed:
                self._tell_guardian(popen.pid, 0)

    def _tell_guardian(self, pid: int, number: int) -> None:
        assert self._guardian.stdin
        self._guardian.stdin.write(b"%d %d\n" % (pid, number))
