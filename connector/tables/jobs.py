"""How new backfills and sweeps join those that a table already has."""

from collections.abc import Collection, Sequence

from connector.state.tables import Job

# They are stored with the table's state.
KEYS_MAX = 2000
PARTITIONS_MAX = 100


def with_job(jobs: tuple[Job, ...], new: Job, *, keyed: bool, spared: Collection[int] = ()) -> tuple[Job, ...]:
    """A job of the same scope is replaced, since what it has done is from before the new cause, or else `spared`."""
    if not keyed:
        return (_for_keyless(jobs, new),)
    if new.keys:
        keys = dict.fromkeys(key for job in (*jobs, new) for key in job.keys)
        new = new.model_copy(update={"keys": tuple(keys) if len(keys) <= KEYS_MAX else ()})
    if new.partition and sum(bool(job.partition) for job in jobs) >= PARTITIONS_MAX:
        new = new.model_copy(update={"partition": None})
    if is_whole_read(new):
        replaced = [job for job in jobs if not job.sweep]
    else:
        replaced = [job for job in jobs if _scope(job) == _scope(new) and job.serial not in spared]
    if any(job.requested for job in replaced):
        new = new.model_copy(update={"requested": True})
    return (*(job for job in jobs if job not in replaced), new)


def without_covered(new: Sequence[Job]) -> list[Job]:
    """Jobs that have one cause, without those that another of them covers."""
    distinct = list(dict.fromkeys(new))
    partitions = [job for job in distinct if job.partition and not job.sweep]
    if len(partitions) > PARTITIONS_MAX or any(map(is_whole_read, distinct)):
        distinct = list(dict.fromkeys(Job() if job in partitions else job for job in distinct))
    return distinct


def is_whole_read(job: Job) -> bool:
    return _scope(job) == _scope(Job())


def is_waiting_already(jobs: Sequence[Job], new: Job) -> bool:
    """Whether a job like it has yet to get anywhere."""
    return any(_scope(job) == _scope(new) and not (job.rows or job.cursor) for job in jobs)


def description(job: Job, table: object) -> str:
    if job.sweep:
        return f"sweep of {table}"
    if job.keys:
        return f"backfill of some rows of {table}"
    return f"backfill of {'a partition of ' if job.partition else ''}{table}{' with --where' if job.where else ''}"


def _for_keyless(jobs: tuple[Job, ...], new: Job) -> Job:
    """It has one job at a time. A read is always of the whole table, and replaces all that the topic had."""
    both = (*jobs, new)
    if all(job.sweep for job in both):
        return new.model_copy(update={"partition": next((job.partition for job in both if job.partition), None)})
    return Job(serial=new.serial, requested=any(job.requested for job in both))


def _scope(job: Job) -> object:
    return job.sweep, job.where, job.partition, bool(job.keys)


BACKFILL, SWEEP = Job(), Job(sweep=True)
