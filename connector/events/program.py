"""Compiles a record's layout into a program: a flat list of steps, which _native/program.pxi runs for each event.

A step writes constant bytes, one column or one fact. So the compiled code knows no envelope, and of an encoding only
how it writes single values. _reference.py needs no program, and so the tests of the twins cover this module too.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from connector.events.encodings import Encoding, Notation, Punctuation
from connector.events.metadata import MetadataEncoder, transaction_fields
from connector.events.plan import AddedHeader, Codec, EncodingPlan, Field, Kind, RecordLayout
from connector.events.schema import STRING, Schema, required
from connector.events.template import Constant, Fact, Image, Provided, Template, table_facts
from connector.model.wal import TransactionInfo


class Action(IntEnum):
    """_native/program.pxi has the same numbers."""

    CONSTANT = 0
    COLUMN = 1  # of the row that the last ROW has chosen, or of a key's row
    FACT = 2
    ROW = 3  # chooses `before` or `after`. If that is null, it skips steps.
    PROVIDED = 4  # skips steps if its fact is null
    TAKE_BACK_COMMA = 5


_IMAGES = Image.BEFORE, Image.AFTER, Image.FLAT


class Writer(NamedTuple):
    """How one type's values are read and written."""

    codec: Codec
    notation: Notation
    decimals_are_numbers: bool
    encode: Callable[[Any], bytes] | None  # if Python makes the data: a conversion's, or the remarks
    element: "Writer | None"


class Step(NamedTuple):
    action: Action
    around: Punctuation
    operand: int = 0  # a fact; or for a ROW, its image's place in _IMAGES
    skipped: int = 0  # the steps that a null leaves out
    field: Field | None = None
    writer: Writer | None = None


def key_program(plan: EncodingPlan) -> list[Step]:
    assert plan.key
    program = _Program(plan.key, {})
    head, tail = plan.key.encoding.framing(plan.key.schema_text, plan.key_schema_id)
    program.constant(head)
    program.shaped_columns(plan.key)
    program.constant(tail)
    return program.steps


def columns_program(layout: RecordLayout) -> list[Step]:
    """For a layout of column_records.py, without its frame."""
    program = _Program(layout, {})
    program.steps.append(Step(Action.ROW, Punctuation(b"", b"", b""), _IMAGES.index(Image.FLAT)))
    program.shaped_columns(layout)
    return program.steps


def value_program(plan: EncodingPlan) -> list[Step]:
    return _struct_program(
        plan.value, plan.value_schema_id, plan.value.template, table_facts(plan.database, plan.table)
    )


def header_program(plan: EncodingPlan, header: AddedHeader) -> list[Step]:
    """It writes nothing for a null."""
    program = _Program(RecordLayout((), header.schema, "", header.encoding), table_facts(plan.database, plan.table))
    program.member(Punctuation(b"", b"", b""), header.schema, header.source)
    return program.steps


def transaction_programs(events: MetadataEncoder, status: str) -> tuple[list[Step], list[Step]]:
    """For the key and the value of a BEGIN or an END."""
    example = _example(events, status, {} if status == "END" else None)
    template: Template = {
        name: events.schemas.facts[name] if name in events.schemas.facts and datum is not None else Constant(datum)
        for name, datum in example.items()
    }
    return _struct_program(events.key, events.key_id, template, {}), _struct_program(
        events.value, events.value_id, template, {}
    )


class CountBytes(NamedTuple):
    """What stands around one table's count in an END, and around the list of all counts."""

    before: bytes
    after: bytes
    opening: bytes
    closing: bytes


def count_bytes(events: MetadataEncoder, table: str) -> CountBytes:
    """In each encoding, a list of one count begins and ends with a single byte, and a count of 0 or 1 takes one."""
    (name,) = (name for name, fact in events.schemas.facts.items() if fact is Fact.TABLE_COUNTS)
    encode = events.value.encoding.encoder(required(events.value.schema.fields[name]))
    zero, one = (encode(_example(events, "END", {table: count})[name]) for count in (0, 1))
    at = next(at for at in range(len(zero)) if zero[at] != one[at])
    return CountBytes(zero[1:at], zero[at + 1 : -1], zero[:1], zero[-1:])


def _example(events: MetadataEncoder, status: str, counts: dict[str, int] | None) -> dict[str, Any]:
    return events.schemas.translate(transaction_fields(status, TransactionInfo(0, 0, 0, 0), 0, counts))


def _struct_program(
    layout: RecordLayout, schema_id: int, template: Template, known: Mapping[Fact | Image, Any]
) -> list[Step]:
    program = _Program(layout, known)
    head, tail = layout.encoding.framing(layout.schema_text, schema_id)
    program.constant(head)
    program.struct(layout.schema, template)
    program.constant(tail)
    return program.steps


class _Program:
    def __init__(self, layout: RecordLayout, known: Mapping[Fact | Image, Any]) -> None:
        self._fields = layout.fields
        self._encoding = layout.encoding
        self._known = known
        self.steps: list[Step] = []
        self._joinable_from = 0  # a constant after steps that may be skipped must be a step of its own

    def constant(self, text: bytes) -> None:
        if len(self.steps) > self._joinable_from and self.steps[-1].action is Action.CONSTANT:
            text = self.steps.pop().around.before + text
        if text:
            self.steps.append(Step(Action.CONSTANT, Punctuation(text, b"", b"")))

    def columns(self) -> None:
        self.constant(self._encoding.brackets[0])
        self.steps += self._column_steps
        self._end_struct()

    def shaped_columns(self, layout: RecordLayout) -> None:
        if layout.shape.is_bare:
            (step,) = self._column_steps
            around = step.around
            if self._encoding.notation is not Notation.AVRO:  # which has no names, and needs its union's branch
                around = Punctuation(b"", b"", layout.shape.null_text or b"")
            self.steps.append(step._replace(around=around))
            return
        self.constant(self._encoding.brackets[0])
        self.steps += self._column_steps
        for name, text in layout.shape.constants.items():
            self.member(self._encoding.punctuation(name, STRING, is_first=False), STRING, Constant(text))
        self._end_struct()

    @cached_property
    def _column_steps(self) -> list[Step]:
        """`before` and `after` share them."""
        steps = []
        for at, field in enumerate(self._fields):
            around = self._encoding.punctuation(field.name, field.schema, is_first=not at)
            if field.filler is not None:
                around = around._replace(null=self._whole(around, field.schema, field.filler))
            writer = _writer(self._encoding, field.codec, field.schema)
            steps.append(Step(Action.COLUMN, around, field=field, writer=writer))
        return steps

    def struct(self, schema: Schema, template: Template) -> None:
        self.constant(self._encoding.brackets[0])
        is_flat = Image.FLAT in template.values()
        if is_flat:
            self.steps += [Step(Action.ROW, Punctuation(b"", b"", b""), _IMAGES.index(Image.FLAT)), *self._column_steps]
        for at, (name, its_schema) in enumerate(schema.fields.items()):
            if not (is_flat and at < len(self._fields)):
                self.member(self._encoding.punctuation(name, its_schema, is_first=not at), its_schema, template[name])
        self._end_struct()

    def member(self, around: Punctuation, schema: Schema, source: Any) -> None:
        if isinstance(source, Fact) and source in self._known:
            source = Constant(self._known[source])
        match source:
            case Constant():
                self.constant(self._whole(around, schema, source.datum))
            case Fact.REMARKS:
                around = around._replace(null=self._whole(around, schema, []))
                writer = _writer(self._encoding, Codec(Kind.CONVERTED), schema)
                self.steps.append(Step(Action.FACT, around, source, writer=writer))
            case Fact():
                self.steps.append(Step(Action.FACT, around, source))
            case Image():
                self._nullable(Step(Action.ROW, around, _IMAGES.index(source)), self.columns)
            case Provided():
                self._nullable(Step(Action.PROVIDED, around, source.fact), lambda: self.struct(schema, source.template))
            case _:
                self.constant(around.before)
                self.struct(schema, source)
                self.constant(around.after)

    def _nullable(self, first: Step, add_steps: Callable[[], None]) -> None:
        at = len(self.steps)
        self.steps.append(first)
        add_steps()
        self.constant(first.around.after)
        self.steps[at] = first._replace(skipped=len(self.steps) - at - 1)
        self._joinable_from = len(self.steps)

    def _end_struct(self) -> None:
        if self._encoding.notation is Notation.JAVA_TEXT:
            self.steps.append(Step(Action.TAKE_BACK_COMMA, Punctuation(b"", b"", b"")))
        self.constant(self._encoding.brackets[1])

    def _whole(self, around: Punctuation, schema: Schema, datum: Any) -> bytes:
        if datum is None:
            return around.null
        return around.before + self._encoding.encoder(required(schema))(datum) + around.after


def _writer(encoding: Encoding, codec: Codec, schema: Schema) -> Writer:
    element = _writer(encoding, codec.element, schema.items) if codec.element and schema.items else None
    encode = encoding.encoder(required(schema)) if codec.conversion or codec.kind is Kind.CONVERTED else None
    return Writer(codec, encoding.notation, encoding.decimals_are_numbers, encode, element)
