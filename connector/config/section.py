"""What all sections of the config have in common: their base class, and the types of their values."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from connector.config.patterns import pattern


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)
    keeps_nulls: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        return values if cls.keeps_nulls else without_nulls(cls, values)


def without_nulls(section: type[Section], values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    known = {field.alias or name for name, field in section.model_fields.items()}
    return {name: value for name, value in values.items() if value is not None or name not in known}


def matching(regex: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(regex, text):
            raise ValueError(f"{text[:300]!r} is not allowed. Use {rule}")
        return text

    return AfterValidator(check)


def comma_separated(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        return value
    return [part.strip() for item in items for part in item.split(",") if part.strip()]


def wrapped_string(wrap: Callable[[str], Any], accepted: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda value: wrap(value) if isinstance(value, str) else value, json_schema_input_type=accepted
    )


def switch(section: type[Section], example: str) -> BeforeValidator:
    """For a section that can also be written as true or false."""

    def read(value: Any) -> Any:
        if isinstance(value, dict | section):
            return value
        try:
            return {} if TypeAdapter(bool).validate_python(value) else None
        except ValueError:
            raise ValueError(f"this is not allowed. Write true, false, or settings such as `{example}`") from None

    return BeforeValidator(read, json_schema_input_type=bool | section)


def _valid_pattern(text: str) -> str:
    pattern(text)
    return text


FIELD_NAME = "[A-Za-z_][A-Za-z0-9_]*"
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Replicas = Annotated[int, Field(ge=1, le=32767)]
FieldName = Annotated[str, matching(FIELD_NAME, "a letter or _, then letters, digits and _")]
TablePattern = Annotated[str, AfterValidator(_valid_pattern)]
CommaSeparated = wrapped_string(comma_separated, str | list[str])
Names = Annotated[list[Text], CommaSeparated]
Properties = dict[str, Annotated[str, BeforeValidator(lambda v: v, json_schema_input_type=str | float | bool)]]
