"""The settings of a running process. Between sessions they are expanded anew, since a secret's file may be rotated."""

import logging

from connector.config.file import ConfigFile
from connector.errors import BadUsage

log = logging.getLogger(__name__)


class CurrentSettings:
    def __init__(self, file: ConfigFile) -> None:
        self._file = file
        self.value = file.settings()  # replaced whole, since other threads read it

    def refresh(self) -> bool:
        """Returns whether a file that the settings refer to has changed."""
        earlier = self.value
        try:
            self.value = self._file.settings()
        except BadUsage as error:  # a secret's file can be away for a moment while it is rotated
            log.warning("Keeping the earlier settings: %s", error.problem)
        return self.value != earlier
