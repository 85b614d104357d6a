"""How a new backfill or sweep joins those that a table already has."""

from collections.abc import Collection

from connector.state import Job

KEYS_MAX = 2000  # they are stored with the table's state


def joined(jobs: tuple[Job, ...], new: Job, *, keyed: bool, spared: Collection[int] = ()) -> tuple[Job, ...]:
    """A job of the same scope is replaced, since what it has done is from before the new cause, or else `spared`."""
    if new.keys:
        keys = dict.fromkeys(key for job in (*jobs, new) for key in job.keys)
        new = new.model_copy(update={"keys": tuple(keys) if len(keys) <= KEYS_MAX else ()})
    if not keyed:
        return (Job(serial=new.serial, requested=new.requested),)  # its only remedy is one whole read
    if _scope(new) == _scope(Job()):
        return (*(job for job in jobs if job.sweep), new)
    return (*(job for job in jobs if _scope(job) != _scope(new) or job.serial in spared), new)


def words(job: Job, table: object) -> str:
    if job.sweep:
        return f"sweep of {table}"
    if job.keys:
        return f"backfill of some rows of {table}"
    return f"backfill of {'a partition of ' if job.partition else ''}{table}{' with --where' if job.where else ''}"


def _scope(job: Job) -> object:
    return job.sweep, job.where, job.partition, bool(job.keys)
