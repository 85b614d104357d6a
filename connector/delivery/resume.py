"""Decides whether the stream may go on from a checkpoint. `assess` gives every command the same answer.

PostgreSQL resumes without complaint from a slot that was dropped and made again, or advanced by
someone else, and simply skips what lies between. We confirm an LSN only after a checkpoint has it,
idle advances too. So a slot beyond the checkpoint is never our doing, and always means a gap. A slot
behind it is normal: we died before confirming, or the server crashed and forgot.

After a promotion, WAL past the switch is another history under the same LSNs. If nothing from there was
published, the stream resumes at the switch at the latest. Otherwise Kafka has changes that the database has not.

Shown by tests/unit/delivery/test_resume.py, tests/system/delivery/test_gaps.py and
tests/system/delivery/test_failover.py.
"""

import hashlib
import hmac
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from connector.config import Settings
from connector.delivery.slot_checks import check_two_phase, check_usable
from connector.errors import BadSetting, Fatal, Gap, OutdatedConfig
from connector.model.server import ServerIdentity, Slot, Timeline
from connector.model.wal import Lsn
from connector.state.checkpoint import Checkpoint


class Fault(Enum):
    """What can keep the stream from going on, in the order in which a start reports it."""

    OTHER_CONNECTOR = auto()
    OTHER_FORMAT = auto()
    UNFINISHED_RECOVERY = auto()
    OTHER_DATABASE = auto()
    OTHER_SLOT = auto()  # or another publication
    LOST_TABLE_STATE = auto()
    GAP = auto()
    TWO_PHASE = auto()
    OTHER_MASK = auto()


# With one of these, the checkpoint was written for another config or another server.
NOT_OURS = (Fault.OTHER_CONNECTOR, Fault.OTHER_FORMAT, Fault.OTHER_DATABASE, Fault.OTHER_SLOT)


class StreamFacts(NamedTuple):
    """These hold only while no connector runs, since that moves the slot and the checkpoint on."""

    slot: Slot | None
    publication_exists: bool
    state_count: int  # of the records in the tables topic


@dataclass(frozen=True)
class Assessment:
    faults: dict[Fault, Fatal]
    continued: Checkpoint | None  # from which the slot would go on exactly, if it is known to

    def first(self, among: Iterable[Fault] = Fault) -> Fatal | None:
        return next((self.faults[fault] for fault in among if fault in self.faults), None)

    def raise_first(self, among: Iterable[Fault] = Fault) -> None:
        if error := self.first(among):
            raise error

    def raise_if_not_ours(self) -> None:
        """A connector that is aimed at the wrong place must stop before it fences the right one."""
        self.raise_first(fault for fault in Fault if fault in (*NOT_OURS, Fault.UNFINISHED_RECOVERY))


def assess(
    checkpoint: Checkpoint, settings: Settings, server: ServerIdentity, facts: StreamFacts | None = None
) -> Assessment:
    """Without `facts`, only the config and the server's identity are compared with the checkpoint."""
    faults: dict[Fault, Fatal] = {}

    @contextmanager
    def finding(fault: Fault) -> Iterator[None]:
        try:
            yield
        except Fatal as error:
            faults[fault] = error

    with finding(Fault.OTHER_CONNECTOR):
        _check_name(checkpoint, settings)
    with finding(Fault.OTHER_FORMAT):
        check_format(checkpoint, settings)
    if checkpoint.recovering:
        faults[Fault.UNFINISHED_RECOVERY] = Gap("`walferry recover` was begun, and did not finish.")
    with finding(Fault.OTHER_DATABASE):
        _check_database(checkpoint, server)
    with finding(Fault.OTHER_SLOT):
        _check_slot_and_publication(checkpoint, settings)
    with finding(Fault.OTHER_MASK):
        with_mask(checkpoint, settings)
    if not facts or any(fault in faults for fault in NOT_OURS):
        return Assessment(faults, None)

    if facts.state_count < checkpoint.state_count:
        lost = "The tables topic has lost records, so the keys and unfinished backfills of tables are unknown."
        faults[Fault.LOST_TABLE_STATE] = Gap(lost)
    resumed = None
    with finding(Fault.GAP):
        resumed = continued(checkpoint, server, facts.slot, publication_exists=facts.publication_exists)
    if facts.slot:
        with finding(Fault.TWO_PHASE):
            check_two_phase(settings, server, facts.slot)
    return Assessment(faults, resumed)


def check_settings(checkpoint: Checkpoint, settings: Settings) -> None:
    """The part of `assess` that needs no server."""
    for check in (_check_name, check_format, _check_slot_and_publication, with_mask):
        check(checkpoint, settings)


def _check_name(checkpoint: Checkpoint, settings: Settings) -> None:
    if checkpoint.name != settings.name:
        raise BadSetting(
            ("name",),
            f"the topics under {settings.topic_prefix} belong to the connector named {checkpoint.name}.",
            "use that name, or another `kafka.topic_prefix`.",
        )


def check_format(checkpoint: Checkpoint, settings: Settings) -> None:
    stored = {
        "format": checkpoint.format,
        "encoding": checkpoint.encoding,
        "binary.handling.mode": checkpoint.binary_mode,
        "key.converter.decimal.format": checkpoint.key_decimals,
        "value.converter.decimal.format": checkpoint.value_decimals,
    }
    check_format_settings(stored, settings)


def check_format_settings(stored: Mapping[str, str], settings: Settings) -> None:
    for name, was in stored.items():
        if was != (configured := settings.format_settings[name]):
            raise BadSetting(
                ("debezium", name) if "." in name else (name,),
                f"was {was} for the events so far. With {configured}, keys would move and values be misread.",
                f"set it to {was}. To change it on purpose, start a connector with a new `name`, and so new "
                "topics. Then move the consumers, and tear this one down.",
            )


def _check_database(checkpoint: Checkpoint, server: ServerIdentity) -> None:
    if (checkpoint.system_id, checkpoint.database) != (server.system_id, server.database):
        raise Gap(
            f"The checkpoint is of the database {checkpoint.database} in the cluster {checkpoint.system_id}, "
            f"but this is {server.database} in {server.system_id}."
        )


def _check_slot_and_publication(checkpoint: Checkpoint, settings: Settings) -> None:
    for setting, stored, configured in (
        ("slot", checkpoint.slot, settings.slot),
        ("publication", checkpoint.publication, settings.publication),
    ):
        if stored != configured:
            raise BadSetting(
                ("postgres", setting),
                f"the checkpoint was written with the {setting} {stored}, and {configured} cannot continue it.",
                f"set it back to {stored}.",
            )


def first_checkpoint(settings: Settings, server: ServerIdentity, start_lsn: int, epoch: int) -> Checkpoint:
    return Checkpoint(
        name=settings.name,
        system_id=server.system_id,
        timeline=server.timeline.number,
        timeline_lsn=server.timeline.begin_lsn,
        database=server.database,
        slot=settings.slot,
        publication=settings.publication,
        format=settings.format,
        encoding=settings.format_settings["encoding"],
        key_decimals=settings.debezium.key_decimals,
        value_decimals=settings.debezium.value_decimals,
        binary_mode=settings.debezium.binary,
        epoch=epoch,
        position=None,
        published_lsn=0,
        confirm_lsn=start_lsn,
    )


def with_mask(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Another secret would give equal values different hashes, and nobody downstream could tell."""
    if not settings.mask_secret:
        return checkpoint
    secret = settings.mask_secret.get_secret_value().encode()
    fingerprint = hmac.digest(secret, b"the fingerprint of a mask's secret", "sha256").hex()[:16]
    if checkpoint.mask_fingerprint not in (None, fingerprint):
        raise BadSetting(
            ("mask_secret",),
            "is not the secret that earlier events were masked with.",
            "use that secret. A new one needs a new `name`, and so new topics.",
        )
    return checkpoint.model_copy(update={"mask_fingerprint": fingerprint})


def config_fingerprint(settings: Settings) -> str:
    deciding = {"tables", "exclude_tables", "sequences", "messages", "transaction_events", "on_truncate", "debezium"}
    deciding |= {"include_descendants", "topic_routes", "outbox_messages"}
    return hashlib.sha256(settings.model_dump_json(include=deciding, exclude_defaults=True).encode()).hexdigest()[:16]


def with_config(checkpoint: Checkpoint, settings: Settings, read_ms: int) -> Checkpoint:
    """An instance that stood by through a change of config would undo it, and could publish a hidden column."""
    if (fingerprint := config_fingerprint(settings)) == checkpoint.config_fingerprint:
        return checkpoint
    if read_ms < checkpoint.config_read_ms:
        raise OutdatedConfig
    return checkpoint.model_copy(update={"config_fingerprint": fingerprint, "config_read_ms": read_ms})


def continued(
    checkpoint: Checkpoint, server: ServerIdentity, slot: Slot | None, *, publication_exists: bool
) -> Checkpoint:
    """The checkpoint from which this server's stream goes on exactly."""
    if Timeline(checkpoint.timeline, checkpoint.timeline_lsn) != server.timeline:
        checkpoint = _on_new_timeline(checkpoint, server, slot)
    if checkpoint.confirm_lsn > server.flush_lsn or checkpoint.published_lsn > server.flush_lsn:
        raise Gap(
            f"The server's WAL ends at {Lsn(server.flush_lsn)}, before the checkpoint's "
            f"{Lsn(checkpoint.confirm_lsn)}: it was restored from a backup. {_last_published(checkpoint)}"
        )
    if not publication_exists:
        raise Gap(f"The publication {checkpoint.publication} was dropped, and no slot can decode past that.")
    check_slot(checkpoint, slot)
    return checkpoint


def switch_lsn(checkpoint: Checkpoint, server: ServerIdentity) -> int | None:
    """Where the server's history leaves the checkpoint's timeline. None if it does not, or never was on it."""
    ours = Timeline(checkpoint.timeline, checkpoint.timeline_lsn)
    return next((later.begin_lsn for earlier, later in pairwise(server.history) if earlier == ours), None)


def _on_new_timeline(checkpoint: Checkpoint, server: ServerIdentity, slot: Slot | None) -> Checkpoint:
    timeline = server.timeline
    if (switch := switch_lsn(checkpoint, server)) is None:
        raise Gap(
            f"The server is on timeline {timeline.number}, which does not descend from the checkpoint's timeline "
            f"{checkpoint.timeline}: it is an old primary, another promoted standby, or a restore. "
            f"{_last_published(checkpoint)}"
        )
    # For a transaction that was cut, `published_lsn` is where its commit begins.
    if checkpoint.published_lsn + checkpoint.is_cut > switch:
        raise Gap(
            f"The server left timeline {checkpoint.timeline} at {Lsn(switch)}, by a failover or a restore. Kafka has "
            f"events from {Lsn(switch)} to {Lsn(checkpoint.published_lsn)} that this server never had. "
            f"{_last_published(checkpoint)}"
        )
    changes: dict[str, int | None] = {"timeline": timeline.number, "timeline_lsn": timeline.begin_lsn}
    if checkpoint.confirm_lsn > switch:
        # A rollback past the switch is undone too, and that transaction's rows are wanted again.
        held_lsn = slot.confirmed_lsn if slot and slot.two_phase else switch
        held_lsn = min(held_lsn, checkpoint.slot_lsn)
        changes |= {"confirm_lsn": switch, "held_lsn": held_lsn if held_lsn < switch else None, "sequence_floors": None}
    return checkpoint.model_copy(update=changes)


def _last_published(checkpoint: Checkpoint) -> str:
    if checkpoint.published_us is None:
        return "No streamed change was published."
    moment = datetime.fromtimestamp(checkpoint.published_us / 1e6, UTC)
    return f"The last change published is from {moment:%Y-%m-%d %H:%M:%S} UTC."


def check_slot(checkpoint: Checkpoint, slot: Slot | None) -> None:
    name, since = checkpoint.slot, Lsn(checkpoint.slot_lsn)
    if slot is None:
        raise Gap(f"The slot {name} is gone, and with it the changes since {since}. {_last_published(checkpoint)}")
    if slot.lost:
        raise Gap(
            f"PostgreSQL invalidated the slot {name}, and the changes since {since} with it "
            f"(see max_slot_wal_keep_size). {_last_published(checkpoint)}"
        )
    if slot.confirmed_lsn > since:
        raise Gap(
            f"The slot {name} was advanced or made again: it stands at {Lsn(slot.confirmed_lsn)}, and "
            f"Kafka has the changes only up to {since}."
        )
    check_usable(name, slot, checkpoint.database)
