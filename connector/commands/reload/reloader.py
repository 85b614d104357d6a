"""Reloads the config on SIGHUP, and when the file's content changes.

A new config is validated here, on a thread of its own, while the old one runs. If it passes, the session ends and the
next one starts with it, as after any reconnect. So settings never change within a session.

Shown by tests/system/runtime/test_reload.py.
"""

import logging
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from connector.commands.reload.validation import validate
from connector.config import ConfigFile, Settings
from connector.config.current import CurrentSettings
from connector.config.file import read_config
from connector.errors import Fatal, Transient
from connector.monitoring.metrics import ProcessMetrics
from connector.runtime.session import ProcessState

log = logging.getLogger(__name__)

POLL_S = 1.0
RETRY_S = 10.0  # a rejected config may only lack a grant or a table


class _Config(NamedTuple):
    file: ConfigFile
    settings: Settings
    read_ms: int


class Reloader:
    def __init__(self, settings: CurrentSettings, process: ProcessState, metrics: ProcessMetrics) -> None:
        self._settings = settings
        self._process = process
        self._metrics = metrics
        self.requested = threading.Event()
        self._switching = threading.Lock()
        self._validated: _Config | None = None
        self._earlier: _Config | None = None
        self._judged = settings.file.content
        self._retry_at = float("inf")
        self._logged: str | None = None

    def start(self) -> None:
        threading.Thread(target=self._work, name="reloader", daemon=True).start()

    def switch(self) -> None:
        """Call between two sessions. It takes a validated config into use, if there is one."""
        with self._switching:
            config, self._validated = self._validated, None
            self._process.reload.clear()
        if config:
            if not self._process.is_reloading:
                self._earlier = _Config(self._settings.file, self._settings.value, self._process.config_read_ms)
            self._use(config)
            self._process.is_reloading = True

    def go_back(self, error: Fatal) -> bool:
        """For a fault that only the start with a new config has shown. False if that is not what has failed."""
        if not (self._process.is_reloading and self._process.has_started and self._earlier):
            return False
        self._reject(self._settings.file.located(error))
        self._use(self._earlier)
        self._process.is_reloading = False
        return True

    def catch_up(self) -> bool:
        """Waits until the file's present content is judged. Returns whether `switch` has a new config to take."""
        with suppress(Fatal):
            while read_config(self._settings.file.path) != self._judged:
                time.sleep(POLL_S / 10)
        return self._validated is not None

    def _use(self, config: _Config) -> None:
        self._settings.replace(config.file, config.settings)
        self._process.config_read_ms = config.read_ms

    def _work(self) -> None:
        last_read = self._judged
        while True:
            is_requested = self.requested.wait(POLL_S)
            self.requested.clear()
            if is_requested:
                self._logged = None  # a SIGHUP always gets an answer
            try:
                content = read_config(self._settings.file.path)
            except Fatal as error:  # it may be away for a moment while it is replaced
                if is_requested:
                    self._reject(error)
                continue
            # Half a file can be valid, and lack a mask. So it must read the same twice.
            has_settled = content == last_read
            last_read = content
            if is_requested or (has_settled and (content != self._judged or time.monotonic() >= self._retry_at)):
                self._judge(content)
                self._judged = content

    def _judge(self, content: bytes) -> None:
        self._retry_at = float("inf")
        read_ms = int(time.time() * 1000)
        file = None
        try:
            file = ConfigFile(self._settings.file.path, content)
            settings = file.settings()
            is_new = settings != (self._validated.settings if self._validated else self._settings.value)
            if is_new:
                validate(settings, self._settings.value, has_started=self._process.has_started)
        except (Fatal, Transient) as error:
            self._reject(file.located(error) if file and isinstance(error, Fatal) else error)
            self._retry_at = time.monotonic() + RETRY_S if file else float("inf")
            return
        except Exception as error:
            log.exception("This is a bug in Walferry; please report it")
            self._reject(error)
            return
        self._metrics.config_error = self._logged = None
        self._metrics.changed.set()
        if not is_new:
            log.info("The config is unchanged")
            return
        with self._switching:
            self._validated = _Config(file, settings, read_ms)
            self._process.reload.set()

    def _reject(self, error: Exception) -> None:
        message = f"The new config is not in use, and the connector keeps the old one. {error}"
        if message != self._logged:
            log.error("%s", message)
        self._logged = message
        self._metrics.config_error = message
        self._metrics.changed.set()
