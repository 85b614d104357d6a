"""YAML and the environment become frozen, validated settings."""

from connector.config.file import ConfigFile
from connector.config.settings import Settings
from connector.config.table_settings import TableSettings

__all__ = ["ConfigFile", "Settings", "TableSettings"]
