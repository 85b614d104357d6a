"""Does what an operator would on a documented stop: runs the printed SQL, or edits the config."""

import re
from itertools import count
from typing import NamedTuple

import psycopg

from tests.migrations.application import Failure
from tests.migrations.judge import ROW_FILTER, configured_name, hidden_names
from tests.migrations.schema import PUBLISHED

_DOCUMENTED = re.compile(
    "|".join(
        [
            r'The column ".*" of \S+ changed from ',
            r"The registry finds the schema of \S+ incompatible",
            r"is not compatible with the registry's schema",
            r"The registry holds another key schema",
            r"would both be the field",
            r"The key of \S+ .* began with the key",
            r"is captured without a key",
            r"is outside the replica identity",
            r"has no replica identity",
            r"lacks some of its root's",
            r"is unlogged",
            r"Cannot tell which column of",
            r"includes the virtual column",
            r"looks like a copy or a part of",
            r"The config (names|hides) the column",
            r"the database has no table",
        ]
    )
)
_GOES_ON = re.compile(r"\S+ is held, |The new config is not in use")
_TABLE = re.compile(r"(?<![\w.])(?:public|auto)\.\w+")
_SQL = re.compile(r"(?:ALTER TABLE|ALTER PUBLICATION|CREATE UNIQUE INDEX) [^;]+;")
_SETTING = re.compile(r'`columns: \{"(\w+)": \{(rename|accept_type): "?([^"}]+)"?\}\}`')
_EXCLUDE = re.compile(r'`exclude: \["(\w+)"\]`')


class Stop(NamedTuple):
    problem: str
    fix: str

    @property
    def table(self):
        """The first one that it names."""
        match = _TABLE.search(self.problem)
        return match[0] if match else None


def stops_in(log):
    """The reasons that a connector gave for stopping. Fails unless each is a documented one."""
    errors = re.findall(r"^\S+ (?:ERROR|CRITICAL) (.*)\n  Fix: (.*)", log, re.M)
    stops = [Stop(*pair) for pair in errors if not _GOES_ON.match(pair[0])]
    if not stops:
        raise Failure(f"The connector stopped without a fix: {log[-600:]}")
    for stop in stops:
        if not _DOCUMENTED.search(stop.problem):
            raise Failure(f"An unknown stop: {stop.problem} Fix: {stop.fix}")
    return stops


def holds_in(status):
    """The documented faults for which a running connector holds a table, or fails its backfill."""
    messages = (problem["message"] for problem in status.get("tables", ()) if problem["kind"] in ("held", "failed"))
    stops = [
        Stop(*pair) for text in messages for pair in re.findall(r"(?:\.held|tried again)\. (.*)\n  Fix: (.*)", text)
    ]
    return [stop for stop in stops if _DOCUMENTED.search(stop.problem)]


def skips_in(log):
    """The tables that a connector left out for a documented reason, and went on without."""
    skips = [Stop(*pair) for pair in re.findall(r" (\S+ is not captured\. .*?)\s+Fix: (.*)", log)]
    return [skip for skip in skips if _DOCUMENTED.search(skip.problem)]


def doubts_in(log):
    """The columns that a connector left out, since they may be hidden ones."""
    return [Stop(*pair) for pair in re.findall(r" (Cannot tell which column of .* is left out\.) (.*)", log)]


def hiding(secrets):
    """The settings that hide these columns."""
    return {
        "exclude": [name for name, how in secrets.items() if how == "excluded"],
        "columns": {name: {"mask": "hash"} for name, how in secrets.items() if how == "masked"},
    }


class Fixes:
    def __init__(self, rig, app, entries, topics, trace):
        self._rig = rig
        self._app = app
        self._entries = entries
        self._topics = topics
        self._trace = trace
        self._numbers = count(2)
        self._excluded_tables = set()

    def first_entry(self, table):
        """The settings for a table that has had no entry."""
        entry = hiding(table.secrets if table else {})
        if table and table.secrets:
            entry["columns"][PUBLISHED] = {"publish": True}
        if table and table.family in self._app.history.filtered:
            entry["where"] = ROW_FILTER
        return entry

    def save_config(self):
        self._app.history.configured.update(self._entries)
        for name, entry in self._entries.items():
            self._app.history.hidden_names[name.split(".")[1].split("_")[0]] |= hidden_names(entry)
        named = [{"table": name, **entry} for name, entry in self._entries.items()]
        self._rig.configure(tables=[*named, "auto.*"], exclude_tables=sorted(self._excluded_tables))

    def apply(self, stop, random, *, again):
        """`again`: the same stop was fixed before, so only a new topic is left to try."""
        if statements := _SQL.findall(stop.fix):
            self._run(statements[0])
            return
        if "looks like a copy" in stop.problem:
            self._settle_copy(stop.table)
            return
        name, table = self._subject(stop)
        if "the database has no table" in stop.problem:
            del self._entries[name]
        else:
            entry = self._entries.setdefault(name, self.first_entry(table))
            self._edit(stop, name, entry, table, random, again)
        self._trace(f"-- fix: the entry of {name} is now {self._entries.get(name)}")
        self.save_config()

    def _settle_copy(self, name):
        """A backup of secrets is left out. A table that only resembles another is captured."""
        if name.endswith("_bak"):
            self._excluded_tables.add(name)
            self._trace(f"-- fix: {name} is now in exclude_tables")
        else:
            self._entries[name] = self.first_entry(self._app.schema.by_name.get(name))
            self._trace(f"-- fix: the entry of {name} is now {self._entries[name]}")
        self.save_config()

    def _run(self, statement):
        self._trace(f"{statement} -- the printed fix")
        try:
            self._rig.sql(statement)
        except psycopg.Error as error:
            raise Failure(f"The printed fix failed: {error}") from None
        self._app.refresh()

    def _subject(self, stop):
        """The name of the entry that the stop is about, and the table that it stands for now."""
        self._topics.catch_up()
        schema = self._app.schema
        states = [state for state in self._topics.states.values() if state["phase"] != "removed"]
        printed = stop.table
        if "the database has no table" in stop.problem or stop.problem.startswith(f"{printed} is not captured."):
            return printed, schema.by_name.get(printed)
        oid = self._app.history.table_names.get(printed)
        words = {word.rstrip(".,").removesuffix("-value") for word in stop.problem.split()}
        meant = [
            *(state for state in states if state["topic"] in words),
            *(state for state in states if configured_name(state) == printed),
            *(state for state in states if state["oid"] == oid),
        ]
        if meant:
            name = configured_name(meant[0])
            return name, schema.by_name.get(name) or schema.by_oid.get(meant[0]["oid"])
        if not printed:
            raise Failure(f"The stop names no table: {stop.problem}")
        return printed, schema.by_name.get(printed)

    def _edit(self, stop, name, entry, table, random, again):
        if doubted := re.search(r'so "(\w+)" is left out', stop.problem):
            was_hidden = hidden_names(entry)
            self._name_secrets(entry, table)
            if hidden_names(entry) == was_hidden or again:
                harmless = [column.name for column in table.columns if not (column.secret or column.from_secret)]
                if doubted[1] not in harmless:
                    raise Failure(f"No fix fits: {stop.problem}")
                entry["columns"].setdefault(doubted[1], {})["publish"] = True
            return
        if "The config hides" in stop.problem:
            self._name_secrets(entry, table)
            return
        if match := re.search(r'The config names the column "(\w+)"', stop.problem):
            if match[1] in hidden_names(entry):
                self._name_secrets(entry, table)
            else:
                entry["columns"].pop(match[1], None)
            return
        ways = [("setting", setting) for setting in _SETTING.findall(stop.fix)] * 3
        ways += [("exclude", column) for column in _EXCLUDE.findall(stop.fix)]
        if "`topic`" in stop.fix:
            ways = [("topic", None)] * 3 + ([] if again else ways)
        if not ways:
            raise Failure(f"An unknown fix: {stop.fix}")
        match random.choice(ways):
            case "setting", (column, setting, value):
                value = f"other_{next(self._numbers)}" if value == "other_name" else value
                entry["columns"].setdefault(column, {})[setting] = value
            case "exclude", column:
                entry["columns"].pop(column, None)
                entry["exclude"] = sorted({*entry["exclude"], column})
            case _:
                entry["topic"] = f"{self._rig.name}.{name}-{next(self._numbers)}"

    def _name_secrets(self, entry, table):
        present = hiding(table.secrets if table else {})
        kept = {name: column for name, column in entry["columns"].items() if "mask" not in column}
        entry["exclude"] = present["exclude"]
        entry["columns"] = {name: kept[name] for name in kept if name not in entry["exclude"]} | present["columns"]
