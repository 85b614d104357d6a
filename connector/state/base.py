"""What all stored records share. Each kind has its own version, and a later one than ours is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from connector.errors import Fatal

Document = dict[str, Any]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)


class Stored(Frozen):
    version: int = 1

    @classmethod
    def parse(cls, content: bytes, topic: str) -> Self:
        with own_record(topic):
            document = from_json(content)  # it keeps each short string once
            newest = cls.model_fields["version"].default
            check_version(document["version"], newest, topic)
            if document["version"] < newest:
                document = cls.upgraded(document) | {"version": newest}
            return cls.model_validate(document)

    @classmethod
    def upgraded(cls, document: Document) -> Document:
        """A record of an earlier version, as the present one would have it."""
        return document

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()


def check_version(version: int, newest: int, topic: str) -> None:
    if version > newest:
        raise Fatal(
            f"{topic} has format version {version}, and this release reads up to {newest}.",
            "run the newer release of Walferry that wrote it.",
        )


@contextmanager
def own_record(topic: str) -> Iterator[None]:
    """For reading a record of one of our topics."""
    try:
        yield
    except (ValueError, KeyError, TypeError):
        raise foreign_record(topic) from None


def foreign_record(topic: str) -> Fatal:
    return Fatal(
        f"{topic} holds a record that Walferry did not write.", "choose a `kafka.topic_prefix` that nothing else uses."
    )
