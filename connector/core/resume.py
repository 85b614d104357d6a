"""Decides whether a start may continue from the checkpoint.

PostgreSQL resumes without complaint from a slot that was dropped and made again, or advanced by
someone else, and simply skips what lies between. We confirm an LSN only after a checkpoint has it,
idle advances too. So a slot beyond the checkpoint is never our doing, and always means a gap. A slot
behind it is normal: we died before confirming, or the server crashed and forgot.

Shown by tests/system/test_gaps.py.
"""

import hmac

from connector.config import Settings
from connector.errors import BadSetting, Fatal, Gap
from connector.model import Lsn, Server, Slot
from connector.state import Checkpoint


def first_checkpoint(settings: Settings, server: Server, start_lsn: int, now_s: float) -> Checkpoint:
    return Checkpoint(
        name=settings.name,
        system_id=server.system_id,
        timeline=server.timeline,
        database=server.database,
        slot=settings.slot,
        publication=settings.publication,
        epoch=int(now_s),
        position=None,
        published_lsn=0,
        confirm_lsn=start_lsn,
    )


def check_owner(checkpoint: Checkpoint, settings: Settings, server: Server) -> None:
    """A connector that is aimed at the wrong place must stop before it fences the right one."""
    if checkpoint.name != settings.name:
        raise BadSetting(
            ("name",),
            f"the topics under {settings.topic_prefix} belong to the connector named {checkpoint.name}.",
            "use that name, or another `kafka.topic_prefix`.",
        )
    if (checkpoint.system_id, checkpoint.database) != (server.system_id, server.database):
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


def check_history(checkpoint: Checkpoint, server: Server, state_count: int, *, publication_exists: bool) -> None:
    if state_count < checkpoint.state_count:
        raise Gap("The tables topic has lost records, so the keys and unfinished backfills of tables are unknown.")
    if checkpoint.timeline != server.timeline:
        raise Gap(
            f"The server went from timeline {checkpoint.timeline} to {server.timeline}, by a failover or a "
            "restore, and Walferry cannot tell whether it has all that was published."
        )
    if checkpoint.confirm_lsn > server.flush_lsn or checkpoint.published_lsn > server.flush_lsn:
        raise Gap(
            f"The server's WAL ends at {Lsn(server.flush_lsn)}, before the checkpoint's "
            f"{Lsn(checkpoint.confirm_lsn)}: it was restored from a backup."
        )
    if not publication_exists:
        raise Gap(f"The publication {checkpoint.publication} was dropped, and no slot can decode past that.")


def check_slot(checkpoint: Checkpoint, slot: Slot | None) -> None:
    name, since = checkpoint.slot, Lsn(checkpoint.confirm_lsn)
    if slot is None:
        raise Gap(f"The slot {name} is gone, and with it the changes since {since}.")
    if slot.lost:
        raise Gap(
            f"PostgreSQL invalidated the slot {name}, and the changes since {since} with it "
            "(see max_slot_wal_keep_size)."
        )
    if slot.confirmed_lsn > checkpoint.confirm_lsn:
        raise Gap(
            f"The slot {name} was advanced or made again: it stands at {Lsn(slot.confirmed_lsn)}, and "
            f"Kafka has the changes only up to {since}."
        )
    check_usable(name, slot, checkpoint.database)


def check_usable(name: str, slot: Slot, database: str) -> None:
    faults = {
        "is not a pgoutput slot": slot.plugin != "pgoutput",
        "belongs to another database": slot.database != database,
        "was invalidated": slot.lost,
        "decodes two-phase commits": slot.two_phase,
    }
    for fault, found in faults.items():
        if found:
            raise Fatal(
                f"The slot {name} {fault}.",
                f"choose another `postgres.slot`, or if nothing needs it: SELECT pg_drop_replication_slot('{name}');",
            )
