"""No history of drops, additions and renames lets a hidden column out."""

from hypothesis import given, settings
from hypothesis import strategies as st

from connector.config import TableSettings
from connector.events.plan import ColumnOptions
from connector.model.names import TableName
from connector.model.tables import Attribute, ColumnType, RelationInfo, ReplicaIdentity, Table
from connector.state.tables import SeenColumn, SeenColumns
from connector.tables import column_numbers, columns

HIDDEN = 3
ENTRY, WANTED = TableSettings(table="t", exclude=["c3"]), {"c3": ColumnOptions(excluded=True)}
TEXT = ColumnType("text", "text")


class History:
    """A table's columns after each migration: their names and versions, by number."""

    def __init__(self, *steps):
        self.states = [{number: (f"c{number}", "1") for number in range(1, 6)}]
        self.counts = [5]
        for step in steps:
            self.apply(*step)

    def apply(self, kind, number=None, name=None):
        now, version = dict(self.states[-1]), str(len(self.states) + 1)
        self.counts.append(self.counts[-1] + (kind == "add"))
        if kind == "drop":
            del now[number]
        else:
            now[self.counts[-1] if kind == "add" else number] = name, version
        self.states.append(now)

    def table(self, at, oid=1):
        live = self.states[at]
        attributes = [Attribute(n, name, TEXT, False, "", True, v, False, {}) for n, (name, v) in sorted(live.items())]
        dropped = {number: "99" for number in range(1, self.counts[at] + 1) if number not in live}
        listed = RelationInfo(oid, TableName("s", "t"), "r", True, ())
        return Table(
            listed, ReplicaIdentity.FULL, tuple(attributes), (), 1, "", True, True, True, False, dropped=dropped
        )

    @property
    def first_look(self):
        seen = {
            n: SeenColumn(name=name, version=v, labels={}, field="", type="text")
            for n, (name, v) in self.states[0].items()
        }
        return SeenColumns(oid=1, lsn=0, count=5, columns=seen, numbers={"c3": HIDDEN}, withheld={}, key_indexes=())

    def hidden_at(self, at, *, knows_earlier=True):
        """In rows of that time, when the catalog is read at the end."""
        look = self.first_look
        binding = columns.bind(ENTRY, self.table(-1), [look])
        found = columns.streamed_options(
            self.table(at).row_type, WANTED, binding, look if knows_earlier else None, look.columns
        )
        return {name for name, options in found.items() if options.hides}

    def hidden_in_copy(self):
        return columns.hidden_now(ENTRY, columns.bind(ENTRY, self.table(-1, oid=2), [self.first_look]))


@st.composite
def histories(draw):
    history = History()
    for step in range(draw(st.integers(1, 8))):
        now = history.states[-1]
        used = {name for state in history.states for name, _ in state.values()}
        name = draw(st.sampled_from([f"n{step}", *sorted(used - {name for name, _ in now.values()})]))
        kind = draw(st.sampled_from(["add", "rename", "rename", *["drop"] * (len(now) > 1)]))
        history.apply(kind, draw(st.sampled_from(sorted(now))), name)
    return history


@settings(max_examples=600)
@given(histories(), st.booleans())
def test_a_hidden_column_stays_hidden_at_every_time(history, knows_earlier):
    for at, state in enumerate(history.states):
        if HIDDEN in state:
            assert state[HIDDEN][0] in history.hidden_at(at, knows_earlier=knows_earlier), history.states


@settings(max_examples=300)
@given(histories(), st.booleans())
def test_each_columns_true_number_is_among_the_possible_ones(history, knows_earlier):
    look = history.first_look if knows_earlier else None
    for at, state in enumerate(history.states):
        possible = column_numbers.possible_numbers(history.table(at).row_type.column_names, history.table(-1), look)
        assert all(number in each for number, each in zip(sorted(state), possible, strict=True)), history.states


def test_other_columns_are_not_hidden_with_it():
    renamed_twice = History(("rename", 3, "between"), ("rename", 3, "last"))
    assert [renamed_twice.hidden_at(at) for at in range(3)] == [{"c3"}, {"between"}, {"last"}]
    neighbour_dropped = History(("drop", 2), ("add", None, "new"), ("rename", 3, "last"))
    assert [neighbour_dropped.hidden_at(at) for at in (0, 2, 3)] == [{"c3"}, {"c3"}, {"last"}]
    assert History(("drop", 1), ("drop", 3)).hidden_at(2) == set()


def test_in_a_copy_only_what_may_be_the_hidden_column_is_withheld():
    assert History().hidden_in_copy() == {"c3"}
    assert History(("drop", 2), ("add", None, "new")).hidden_in_copy() == {"c3"}
    assert History(("rename", 3, "other")).hidden_in_copy() == {"c1", "c2", "other"}
    assert History(("rename", 3, "old"), ("add", None, "c3")).hidden_in_copy() == {"old", "c3"}
    assert "c4" in History(("rename", 3, "x"), ("rename", 4, "c3"), ("rename", 3, "c4")).hidden_in_copy()


def test_a_masked_column_stays_masked_under_a_name_that_has_other_settings():
    history = History(("drop", 2), ("rename", 3, "c2"))
    entry = TableSettings(table="t", columns={"c3": {"mask": "hash"}, "c2": {"rename": "other"}})
    wanted = {"c3": ColumnOptions(mask_secret=b"pepper"), "c2": ColumnOptions(rename="other")}
    binding = columns.bind(entry, history.table(-1), [history.first_look])
    assert columns.present_options(wanted, binding) == {"c2": wanted["c3"]}


def test_a_key_that_a_copy_calls_otherwise_is_not_taken_for_the_hidden_column():
    history = History(("rename", 1, "pk"))
    assert columns.bind(ENTRY, history.table(-1, oid=2), [history.first_look], key=["c1"]).withheld.keys() == {2}
