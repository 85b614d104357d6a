"""The settings of a running process. Between sessions they are expanded anew, since a secret's file may be rotated."""

import logging
import threading

from connector.config.file import ConfigFile
from connector.config.settings import Settings
from connector.errors import BadUsage

log = logging.getLogger(__name__)


class CurrentSettings:
    def __init__(self, file: ConfigFile) -> None:
        self.file = file
        self.value = file.settings()  # replaced whole, since other threads read it
        self._replacing = threading.Lock()

    def refresh(self) -> bool:
        """Returns whether a file that the settings refer to has changed."""
        with self._replacing:
            earlier = self.value
            try:
                self.value = self.file.settings()
            except BadUsage as error:  # a secret's file can be away for a moment while it is rotated
                log.warning("Keeping the earlier settings: %s", error.problem)
            return self.value != earlier

    def replace(self, file: ConfigFile, settings: Settings) -> None:
        with self._replacing:
            self.file = file
            self.value = settings
