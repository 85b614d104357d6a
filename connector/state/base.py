"""What all stored records share. A release reads every format version up to its own, and refuses a later one."""

import json
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from connector.errors import Fatal

FORMAT_VERSION = 1


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)


class Stored(Frozen):
    version: int = FORMAT_VERSION

    @classmethod
    def parse(cls, content: bytes, topic: str) -> Self:
        try:
            version = json.loads(content)["version"]
            if version > FORMAT_VERSION:
                raise Fatal(
                    f"{topic} has format version {version}, and this release reads up to {FORMAT_VERSION}.",
                    "run the newer release of Walferry that wrote it.",
                )
            return cls.model_validate_json(content)
        except (ValidationError, ValueError, KeyError, TypeError):
            raise Fatal(
                f"{topic} holds a record that Walferry did not write.",
                "choose a `kafka.topic_prefix` that nothing else uses.",
            ) from None

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()
