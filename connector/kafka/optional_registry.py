"""The schema registry of a config, or a stand-in if it has none."""

from typing import TYPE_CHECKING

from connector.config.settings import Settings

if TYPE_CHECKING:
    from connector.kafka.schema_registry import SchemaRegistry


class NoRegistry:
    """For a config without Avro. No schema is registered under it, so none can be refused or lost."""

    registers = False

    def register(self, subject: str, schema: str) -> int:
        raise AssertionError(f"{subject} is not Avro")

    def would_take(self, subject: str, schema: str) -> bool:
        raise AssertionError(f"{subject} is not Avro")

    def schema(self, schema_id: int) -> None:
        return None

    def latest(self, subject: str) -> None:
        return None

    def reach(self) -> None:
        pass

    forget = close = reach


def open_registry(settings: Settings) -> "SchemaRegistry | NoRegistry":
    if not settings.schema_registry:
        return NoRegistry()
    from connector.kafka.schema_registry import SchemaRegistry  # its client takes 17 MB, which JSON does not need

    return SchemaRegistry(settings.schema_registry)
