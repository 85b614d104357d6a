"""A Debezium connector's properties. Each is read once, and those that cannot be honoured get a note."""

import re
from typing import NamedTuple

from connector.config.limits import PATTERNS_MAX
from connector.config.writing import WithReferences
from connector.errors import BadUsage

ENVIRONMENT = re.compile(r"\$\{(?:(?:strimzi)?env:)?([A-Za-z_]\w*+)\}")  # a reference to a variable


class Unhonoured(NamedTuple):
    name: str
    reason: str
    is_visible: bool  # whether consumers would notice the difference
    is_assumption: bool = False  # it is honoured, if that holds


# Reasons for the properties that the importer did not read. A note never shows a value, since any may be a secret.
# Between them, the importer and these tables know each property of Debezium 3.7 and of Connect 4.3.
_SEEN = {
    r"(transforms|predicates)(\..*)?": "its step is not honoured",
    r"snapshot\.(select\..*|query\.mode\.custom\.name)": "see `where` in a table's entry, which filters changes too",
    r"snapshot\.include\.collection\.list": "give the other tables' entries `backfill: false`",
    r"slot\.stream\.params": "Walferry chooses pgoutput's options itself",
    r"transaction\.topic": "write that topic's name under `topic_routes`",
    r"(column|datatype)\.propagate\.source\.type": "Walferry's schemas do not have these parameters",
    r"converters|post\.processors|producer\.override\.(partitioner|interceptor)\..*": "Walferry runs no plug-ins",
    r"(key|value)\.converter\.(?!auto\.register\.schemas$|apicurio\.registry\.(auto-register|find-latest)$"
    r"|plugin\.version$|schema\.registry\.ssl\.).*": "it may change what the converter writes",
}
_UNSEEN = {
    r"heartbeat\.action\.query": "an idle slot advances by itself, so Walferry runs no such query",
    r"heartbeat\..*|topic\.heartbeat\..*": "an idle slot advances by itself. See `heartbeat`",
    r"signal\..*|incremental\.snapshot\..*|read\.only|notification\..*": "`walferry backfill` needs no signals",
    r"(producer|admin|consumer)\.override\..*": "put what Kafka needs of it under `kafka.client`",
    r"(key|value)\.converter\.schema\.registry\.ssl\..*": "put what the registry needs under `schema_registry.client`",
    r"driver\..*|database\.sslfactory": "put what libpq needs of it in `postgres.dsn`",
    r"replica\.identity\.autoset\.values": "the tables keep the identity that they have. Set a new table's yourself",
    r"topic\.creation\..*": "Connect ignores a group that `topic.creation.groups` does not list",
    r"errors\..*|event\.(processing|converting)\.failure\..*": "see `on_bad_row`",
    r"unavailable\.value\.placeholder|toasted\.value\.placeholder": "large values are fetched instead",
    r"(slot|status\.update|offsets?|lsn\.flush|xmin|max|poll|retriable|query|queue|snapshot|streaming|connection"
    r"|executor|guardrail|internal|legacy|memory|openlineage|statistics|custom|schema\.history|database\.history"
    r"|(key|value)\.converter)\..*"
    r"|flush\.lsn\.source|exactly\.once\.support|transaction\.boundary.*|tasks\.max\.enforce|connector\.plugin\.version"
    r"|database\.(tcpKeepAlive|initial\.statements|query\.timeout\.ms|(in|ex)clude\.list)|schema\.refresh\.mode"
    r"|include\.schema\.changes|config\.action\.reload|table\.ignore\.builtin|topic\.cache\.size": (
        "Walferry has no need of it"
    ),
}
UNKNOWN = "Debezium 3.7 has no such property, and ignores it"


class Properties:
    def __init__(self, values: dict[str, str]) -> None:
        self._left = {name: value for name, value in values.items() if value != ""}
        self._empty = values.keys() - self._left.keys()
        self.unhonoured: list[Unhonoured] = []
        self.exposing: set[str] = set()  # properties that hide data which the imported config would publish

    def names(self, regex: str) -> list[str]:
        """The names of the unread properties that match."""
        return [name for name in self._left if re.fullmatch(regex, name, re.DOTALL)]

    def has(self, name: str) -> bool:
        return name in self._left

    def peek(self, name: str) -> str:
        return self._left.get(name, "")

    def add(self, values: dict[str, str]) -> None:
        """The connector's own properties win."""
        self._left = {name: value for name, value in values.items() if value != ""} | self._left

    def take(self, *names: str, default: str = "") -> str:
        """Removes a property and returns its value. Any further names are its aliases."""
        return next(filter(None, [self._left.pop(name, "") for name in names]), default)

    def take_even_if_empty(self, name: str, *, default: str) -> str:
        return self.take(name, default="" if name in self._empty else default)

    def take_list(self, *names: str) -> list[str]:
        """Debezium splits a list of regular expressions at each comma that is not escaped."""
        parts = re.split(r"(?<!\\),", self.take(*names), maxsplit=PATTERNS_MAX)
        if len(parts) > PATTERNS_MAX:
            shown = names[0].partition(".with.salt")[0]
            raise BadUsage(f"`{shown}` has more than {PATTERNS_MAX:,} entries.", "shorten the list.")
        return [part.strip().replace("\\,", ",") for part in parts if part.strip()]

    def take_flag(self, name: str, *, default: bool = False) -> bool:
        return self.take(name, default=str(default)).strip().lower() == "true"

    def take_names(self, *names: str, may_hide: bool = False) -> list[str]:
        """A list of columns or fields, each perhaps with more after a colon. Empty if any is not plain."""
        entries = self.take_list(*names)
        if all(re.fullmatch(r"[\w .:-]+", entry) for entry in entries):
            return entries
        (self.refuse_as_exposing if may_hide else self.refuse)(
            names[0], "it has a reference, or a name that is not plain"
        )
        return []

    def insist(self, name: str, usual: str, reason: str) -> None:
        if self.take(name, default=usual).lower() != usual.lower():
            self.refuse(name, reason)

    def refuse(self, name: str, reason: str) -> None:
        self.unhonoured.append(Unhonoured(name, reason, is_visible=True))

    def refuse_as_exposing(self, name: str, reason: str) -> None:
        self.refuse(name, reason)
        self.exposing.add(name)

    def remark(self, name: str, reason: str) -> None:
        self.unhonoured.append(Unhonoured(name, reason, is_visible=False))

    def assume(self, name: str, assumption: str) -> None:
        self.unhonoured.append(Unhonoured(name, assumption, is_visible=False, is_assumption=True))

    def remark_on(self, regex: str, reason: str) -> None:
        """Removes each property that matches."""
        for name in self.names(regex):
            del self._left[name]
            self.remark(name, reason)

    def with_our_references(self, name: str, value: str) -> WithReferences:
        """Rewrites Kafka Connect's references as Walferry's, and escapes each `${` that begins no reference."""

        def rewritten(match: re.Match[str]) -> str:
            if match[0] == "${":
                return "$${"
            variable = match[1]
            if not variable:
                variable = _variable(name)
                self.remark(name, f"Walferry cannot follow its reference, so set ${{{variable}}}")
            return f"${{{variable}}}"

        return WithReferences(re.sub(ENVIRONMENT.pattern + r"|\$\{[^{}]*+\}|\$\{", rewritten, value))

    def name_the_rest(self) -> None:
        for name in self._left:
            if reason := _reason(_SEEN, name):
                self.refuse(name, reason)
            else:
                self.remark(name, _reason(_UNSEEN, name) or UNKNOWN)


def _reason(reasons: dict[str, str], name: str) -> str | None:
    return next((reason for regex, reason in reasons.items() if re.fullmatch(regex, name, re.DOTALL)), None)


def _variable(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()
