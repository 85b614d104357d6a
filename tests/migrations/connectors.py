"""Starts, stops and kills one game's connector, and checks how each process ended."""

import re
import signal
import subprocess
import threading
from contextlib import suppress

from tests.migrations.application import Failure
from tests.migrations.fixes import doubts_in, skips_in, stops_in
from tests.migrations.topics import shows_secret
from tests.support.waiting import wait_for

PATIENCE_S = 60
_launching = threading.Lock()  # games share one launcher


class Connectors:
    def __init__(self, rig, trace, counts):
        self._rig = rig
        self._trace = trace
        self._counts = counts
        self._process = None

    @property
    def running(self):
        """A connector that has stopped by itself is not mended here: if the cause lasts, the next one meets it."""
        if self._process and self._process.exit_code is not None:
            self._collect()
        return bool(self._process)

    def start(self):
        process = self._spawn()
        wait_for(lambda: process.exit_code is not None or "Streaming" in process.log.read_text(), "a start", PATIENCE_S)

    def start_and_kill(self, after_s):
        """The kill falls in the start, the replay or a backfill."""
        with suppress(subprocess.TimeoutExpired):
            self._spawn().wait(after_s)
        self.kill()

    def kill(self):
        self._counts["kills"] += self.running
        self._end(signal.SIGKILL)

    def terminate(self):
        self._counts["terminations"] += self.running
        self._end(signal.SIGTERM)

    def reload(self):
        """Returns once the connector has judged its config."""
        if not self.running:
            return
        process = self._process
        self._trace("-- SIGHUP")
        self._counts["reloads"] += 1

        def verdicts():
            return len(re.findall("The config is reloaded|The config is unchanged|is not in use", process.output()))

        before = verdicts()
        process.send(signal.SIGHUP)
        wait_for(lambda: process.exit_code is not None or verdicts() > before, "a reload", PATIENCE_S)

    def run_until_now(self):
        """Returns the stops, if it did not get there."""
        self._spawn("--until", "now")
        return self._collect()

    def skips(self):
        """Those of the latest process."""
        return skips_in(self._rig.connectors[-1].output())

    def doubts(self):
        return doubts_in(self._rig.connectors[-1].output())

    def log(self):
        return "".join(f"--- connector {at}\n{each.output()}" for at, each in enumerate(self._rig.connectors, 1))

    def _spawn(self, *arguments):
        with _launching:
            self._process = self._rig.spawn(*arguments)
        self._trace(f"-- connector {len(self._rig.connectors)}: run {' '.join(arguments)}")
        return self._process

    def _end(self, number):
        if self.running:
            self._trace(f"-- {number.name}")
            self._process.send(number)
            self._collect(killed=number == signal.SIGKILL)

    def _collect(self, *, killed=False):
        process, self._process = self._process, None
        try:
            exit_code = process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise Failure(f"The connector did not end within {PATIENCE_S} s") from None
        log = process.output()
        if shows_secret(process.log.read_bytes()):
            raise Failure("A hidden value is in the log")
        if "Traceback" in log:
            raise Failure(f"A traceback: {log[-1200:]}")
        if exit_code == 0 or (killed and exit_code == -signal.SIGKILL):
            return []
        if exit_code not in (1, 2):
            raise Failure(f"The connector ended with {exit_code}: {log[-600:]}")
        stops = stops_in(log)
        for stop in stops:
            self._trace(f"-- stopped: {stop.problem} Fix: {stop.fix}")
        return stops
