"""Matches the config's `sequences` against those of the database."""

import logging
from collections.abc import Collection, Iterable, Sequence

from connector import ports
from connector.config.patterns import pattern
from connector.errors import BadSetting, Fatal, raise_all
from connector.model.names import TableName, nearest
from connector.model.sequences import ListedSequence
from connector.model.tables import Table

log = logging.getLogger(__name__)

OWNED = "owned"


class SequenceSelection:
    def __init__(self, entries: Sequence[str], reader: ports.SequenceReader, *, may_be_late: bool = False) -> None:
        """With `may_be_late`, a sequence that this role may not read is no reason to stop."""
        self._may_be_late = may_be_late
        self.unreadable: dict[TableName, Fatal] = {}
        self._entries = entries
        self._reader = reader
        self.chosen: list[ListedSequence] = []
        self.unmatched: list[str] = []  # entries

    def check(self, tables: Iterable[Table], published: Collection[TableName], *, strictly: bool) -> None:
        """For a start. `strictly`: a name that neither the database nor the topic has is a mistake."""
        names = [sequence.name for sequence in self.choose(tables)]
        for at, entry in enumerate(self._entries):
            name = pattern(entry).name if strictly and entry in self.unmatched else None
            if name and name not in published:
                near = nearest(entry, [OWNED]) or nearest(str(name), map(str, names))
                fix = f"did you mean {near}?" if near else "create it, or remove the entry."
                raise BadSetting(("sequences", at), f"the database has no sequence {name}.", fix)
        for entry in self.unmatched:
            log.warning("No sequence matches %s", entry)

    def choose(self, tables: Iterable[Table]) -> list[ListedSequence]:
        """Chooses anew, for these captured tables. Returns all sequences of the database."""
        listing = self._reader.listing([each.oid for table in tables for each in (table, *table.partitions)])
        patterns = [pattern(entry) for entry in self._entries if entry != OWNED]
        self.chosen = [
            sequence
            for sequence in listing
            if (sequence.owned and OWNED in self._entries) or any(each.matches(sequence.name) for each in patterns)
        ]
        names = [sequence.name for sequence in self.chosen]
        self.unmatched = [
            entry for entry in self._entries if entry != OWNED and not any(map(pattern(entry).matches, names))
        ]
        self.unreadable = {each.name: _unreadable(each.name) for each in self.chosen if not each.may_read}
        if not self._may_be_late:
            raise_all(list(self.unreadable.values()))
        return listing


def _unreadable(name: TableName) -> Fatal:
    return Fatal(
        f"This role may not read the sequence {name}.",
        f"GRANT SELECT ON SEQUENCE {name} TO the role, which also needs USAGE on its schema.",
    )
