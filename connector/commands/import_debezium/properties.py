"""A Debezium connector's properties. Each is read once, and those that cannot be honoured get a note."""

import re
from typing import NamedTuple

from connector.config.limits import PATTERNS_MAX
from connector.config.writing import WithReferences
from connector.errors import BadUsage


class Unhonoured(NamedTuple):
    name: str
    reason: str
    is_visible: bool  # whether consumers would notice the difference


# Reasons for the properties that the importer did not read. Consumers notice only those in _SEEN, or in neither.
# A note never shows a value, since any value may be a secret.
_UNSEEN = {
    r"heartbeat\..*|topic\.heartbeat\.prefix": "an idle slot advances by itself, and there is no heartbeat topic",
    r"signal\..*|incremental\.snapshot\..*|read\.only|notification\..*": "`walferry backfill` needs no signals",
    r"(producer|admin|consumer)\.override\.(?!partitioner).*": "put what Kafka needs of it under `kafka.client`",
    r"topic\.creation\..*": "see `kafka.topics`",
    r"errors\..*|event\.(processing|converting)\.failure\..*": "see `on_bad_row`",
    r"unavailable\.value\.placeholder|toasted\.value\.placeholder": "large values are fetched instead",
    r"(key|value)\.converter\.(ignore\.default\.for\.nullables|replace\.null\.with\.default)": "a NULL stays NULL",
    r"slot\..*|status\.update\..*|offset\..*|offsets\..*|lsn\.flush\..*|flush\.lsn\.source|xmin\..*"
    r"|max\..*|poll\..*|exactly\.once\.support|transaction\.boundary.*"
    r"|retriable\..*|database\.(tcpKeepAlive|initial\.statements|query\.timeout\.ms)|schema\.refresh\.mode|query\..*"
    r"|snapshot\.(fetch\.size|max\.threads|delay\.ms|lock.*|isolation\.mode)"
    r"|schema\.history\..*|database\.history\..*|custom\.metric\.tags|include\.schema\.changes|config\.action\.reload"
    r"|(key|value)\.converter\.auto\.register\.schemas"
    r"|(key|value)\.converter\.apicurio\.registry\.(auto-register|find-latest)": "Walferry has no need of it",
}
_SEEN = {
    r"transforms.*|predicates.*": "Walferry has no transforms",
    r"snapshot\.select\..*": "see `where` in a table's entry, which filters changes too",
}


class Properties:
    def __init__(self, values: dict[str, str]) -> None:
        self._left = {name: value for name, value in values.items() if value != ""}
        self.unhonoured: list[Unhonoured] = []
        self.exposing: set[str] = set()  # properties that hide data which the imported config would publish

    def names(self, regex: str) -> list[str]:
        """The names of the unread properties that match."""
        return [name for name in self._left if re.fullmatch(regex, name, re.DOTALL)]

    def take(self, *names: str, default: str = "") -> str:
        """Removes a property and returns its value. Any further names are its aliases."""
        return next(filter(None, [self._left.pop(name, "") for name in names]), default)

    def take_list(self, *names: str) -> list[str]:
        """Debezium splits a list of regular expressions at each comma that is not escaped."""
        parts = re.split(r"(?<!\\),", self.take(*names), maxsplit=PATTERNS_MAX)
        if len(parts) > PATTERNS_MAX:
            shown = names[0].partition(".with.salt")[0]
            raise BadUsage(f"`{shown}` has more than {PATTERNS_MAX:,} entries.", "shorten the list.")
        return [part.strip().replace("\\,", ",") for part in parts if part.strip()]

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

        return WithReferences(re.sub(r"\$\{(?:(?:env:)?(\w++)|[^{}]*+)\}|\$\{", rewritten, value))

    def name_the_rest(self) -> None:
        for name in self._left:
            if reason := _reason(_UNSEEN, name):
                self.remark(name, reason)
            else:
                self.refuse(name, _reason(_SEEN, name) or "Walferry has nothing like it")


def _reason(reasons: dict[str, str], name: str) -> str | None:
    return next((reason for regex, reason in reasons.items() if re.fullmatch(regex, name)), None)


def _variable(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()
