"""No history of drops, additions and renames lets a hidden column out."""

from hypothesis import given, settings
from hypothesis import strategies as st

from connector.avro.schema import Treatment
from connector.core.columns import treatments_in
from connector.model import Column, ColumnType, Identity, Shape, TableName

HIDDEN = 3
WANTED, FOUND = {"c3": Treatment(excluded=True)}, {"c3": HIDDEN}


def shape_of(names):
    columns = tuple(Column(name, ColumnType("text", "text")) for name in names.values())
    return Shape(1, TableName("s", "t"), Identity.DEFAULT, columns)


def hidden_in(names, later):
    return {name for name, treatment in treatments_in(shape_of(names), WANTED, FOUND, later).items() if treatment.hides}


@st.composite
def histories(draw):
    names = {number: f"c{number}" for number in range(1, 6)}
    history = [dict(names)]
    for step in range(6, draw(st.integers(7, 13))):
        number, fresh = draw(st.sampled_from(sorted(names))), f"n{step}"
        match draw(st.sampled_from(["add", "drop", "rename", "rename", "reuse"])):
            case "add":
                names[step] = fresh
            case "drop" if len(names) > 1:
                del names[number]
            case "reuse":
                free = sorted({name for earlier in history for name in earlier.values()} - set(names.values()))
                if number != HIDDEN:  # the documented limit: nothing is left to tell by
                    free = [name for name in free if name == "c3" or name not in [h.get(HIDDEN) for h in history]]
                names[number] = draw(st.sampled_from(free)) if free else fresh
            case _:
                names[number] = fresh
        history.append(dict(names))
    return history


@settings(max_examples=1500)
@given(histories())
def test_a_hidden_column_stays_hidden_at_every_time(history):
    for names in history:
        if HIDDEN in names:
            assert names[HIDDEN] in hidden_in(names, history[-1]), history


def test_other_columns_are_not_hidden_with_it():
    first = {number: f"c{number}" for number in range(1, 6)}
    renamed = first | {3: "renamed"}
    for names, later in [(first, first), (renamed, renamed), (first, renamed), (first | {3: "between"}, renamed)]:
        assert hidden_in(names, later) == {names[3]}
    without = {number: name for number, name in first.items() if number not in (1, 3)}
    assert hidden_in(without, without) == set()
