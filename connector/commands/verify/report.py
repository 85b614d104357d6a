"""What `verify` found, with keys and columns given by name."""

from dataclasses import dataclass, field
from typing import Literal

from connector.commands.verify.diff import Example, Faults
from connector.events.key_reader import KeyReader
from connector.events.partitioner import partition_of
from connector.events.plan import EncodingPlan

LIMITS = (
    "It compares each key's latest state. It cannot show that every earlier change is in the topic.",
    "Excluded columns and filtered rows are not compared, and masked columns only by their hashes.",
    "Values are compared by 32-bit hashes, seeded anew for each run, so one in 4 billion differences goes unseen.",
)


@dataclass
class NamedKey:
    key: dict[str, str]  # PostgreSQL's text, by column
    columns: list[str] = field(default_factory=list)  # that differ
    foreign: bool = False  # another producer's, with other bytes or in another partition


@dataclass
class Named:
    count: int = 0
    keys: list[NamedKey] = field(default_factory=list)  # not all, if there are thousands


@dataclass
class Verdict:
    table: str
    topic: str
    outcome: Literal["equal", "different", "unverified", "repaired"]
    reason: str | None = None  # why it is unverified, or not repaired
    position: str | None = None
    rows: int = 0
    overtaken: int = 0
    kept: int = 0  # rows that only the topic has, where `on_truncate: ignore` has kept some
    missing: Named = field(default_factory=Named)
    extra: Named = field(default_factory=Named)
    differing: Named = field(default_factory=Named)
    notes: list[str] = field(default_factory=list)
    repairable: bool = False

    @property
    def faults(self) -> dict[str, Named]:
        kinds = {"missing": self.missing, "extra": self.extra, "differing": self.differing}
        return {kind: named for kind, named in kinds.items() if named.count}

    @property
    def finding(self) -> str:
        return ", ".join(f"{named.count:,} {kind}" for kind, named in self.faults.items())


def named(faults: Faults, plan: EncodingPlan) -> Named:
    if not plan.key:
        return Named(faults.count)
    reader = KeyReader(plan.key, plan.key_schema_id)
    fields = plan.key.fields

    def name(example: Example) -> NamedKey:
        row = reader.row(example.key, plan.width)
        if row is None:
            return NamedKey({"bytes": example.key.hex()}, foreign=True)
        return NamedKey(
            {each.column: (row[each.at] or b"").decode() for each in fields},
            [plan.value.fields[at].column for at in example.places],
            foreign=not plan.partition_by and partition_of(example.key, plan.partitions) != example.partition,
        )

    return Named(faults.count, list(map(name, faults.examples)))
