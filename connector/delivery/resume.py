"""Decides whether a start may continue from the checkpoint.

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
from datetime import UTC, datetime
from itertools import pairwise

from connector.config import Settings
from connector.errors import BadSetting, Fatal, Gap
from connector.model.server import FAILOVER_SINCE, TWO_PHASE_SINCE, ServerIdentity, Slot, Timeline
from connector.model.wal import Lsn
from connector.state.checkpoint import Checkpoint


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
        binary_mode=settings.debezium.binary,
        epoch=epoch,
        position=None,
        published_lsn=0,
        confirm_lsn=start_lsn,
    )


def check_features(settings: Settings, server: ServerIdentity) -> None:
    if settings.postgres.two_phase and server.version < TWO_PHASE_SINCE:
        raise BadSetting(
            ("postgres", "two_phase"),
            f"needs PostgreSQL {TWO_PHASE_SINCE} or later, and this is {server.version}.",
            "remove it. Prepared transactions are delivered without it too.",
        )


def check_name(checkpoint: Checkpoint, settings: Settings) -> None:
    if checkpoint.name != settings.name:
        raise BadSetting(
            ("name",),
            f"the topics under {settings.topic_prefix} belong to the connector named {checkpoint.name}.",
            "use that name, or another `kafka.topic_prefix`.",
        )


def check_format(checkpoint: Checkpoint, settings: Settings) -> None:
    for path, stored, configured in (
        (("format",), checkpoint.format, settings.format),
        (("debezium", "binary.handling.mode"), checkpoint.binary_mode, settings.debezium.binary),
    ):
        if stored != configured:
            raise BadSetting(
                path,
                f"was {stored} for the events so far. With {configured}, keys would move and values be misread.",
                f"set it to {stored}. Another needs a new `name`, and so new topics.",
            )


def is_of(checkpoint: Checkpoint, server: ServerIdentity) -> bool:
    return (checkpoint.system_id, checkpoint.database) == (server.system_id, server.database)


def check_owner(checkpoint: Checkpoint, settings: Settings, server: ServerIdentity) -> None:
    """A connector that is aimed at the wrong place must stop before it fences the right one."""
    check_name(checkpoint, settings)
    check_format(checkpoint, settings)
    if checkpoint.recovering:
        raise Gap("`walferry recover` was begun, and did not finish.")
    if not is_of(checkpoint, server):
        raise Gap(
            f"The checkpoint is of the database {checkpoint.database} in the cluster {checkpoint.system_id}, "
            f"but this is {server.database} in {server.system_id}."
        )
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
    deciding.add("include_descendants")
    return hashlib.sha256(settings.model_dump_json(include=deciding, exclude_defaults=True).encode()).hexdigest()[:16]


def with_config(checkpoint: Checkpoint, settings: Settings, read_ms: int) -> Checkpoint:
    """An instance that stood by through a change of config would undo it, and could publish a hidden column."""
    if (fingerprint := config_fingerprint(settings)) == checkpoint.config_fingerprint:
        return checkpoint
    if read_ms < checkpoint.config_read_ms:
        raise Fatal(
            "Another instance has run with a newer config since this one started, and this one would undo it.",
            "start it again with the present config. If it has that, check this machine's clock.",
        )
    return checkpoint.model_copy(update={"config_fingerprint": fingerprint, "config_read_ms": read_ms})


def check_states(checkpoint: Checkpoint, state_count: int) -> None:
    if state_count < checkpoint.state_count:
        raise Gap("The tables topic has lost records, so the keys and unfinished backfills of tables are unknown.")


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


def check_two_phase(settings: Settings, server: ServerIdentity, slot: Slot) -> None:
    """A standby of version 17 does not learn from where on a slot decodes two-phase commits."""
    if settings.postgres.two_phase and not slot.two_phase and slot.failover and server.version == FAILOVER_SINCE:
        raise BadSetting(
            ("postgres", "two_phase"),
            f"cannot be turned on later for the failover slot {settings.slot}: on PostgreSQL 17, a promoted standby "
            "would then leave out the rows of transactions that were prepared before.",
            "remove it, since prepared transactions are delivered without it too. Or, with writes frozen: "
            "`walferry run --until now` without it, and then `walferry recover --no-backfill` with it.",
        )


def may_become_failover_slot(settings: Settings, server: ServerIdentity, slot: Slot) -> bool:
    risky = server.version == FAILOVER_SINCE and (slot.two_phase or settings.postgres.two_phase)
    return server.version >= FAILOVER_SINCE and not (slot.failover or slot.active_pid or risky)


def check_usable(name: str, slot: Slot, database: str) -> None:
    if slot.database and slot.database != database:
        raise Fatal(
            f"The slot {name} belongs to the database {slot.database}, and this is {database}.",
            "correct `postgres.dsn`, or choose another `postgres.slot`.",
        )
    faults = {
        "is not a pgoutput slot": slot.plugin != "pgoutput",
        "was invalidated": slot.lost,
    }
    for fault, found in faults.items():
        if found:
            raise Fatal(
                f"The slot {name} {fault}.",
                f"choose another `postgres.slot`, or if nothing needs it: SELECT pg_drop_replication_slot('{name}');",
            )
