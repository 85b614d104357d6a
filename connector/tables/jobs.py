"""How new backfills and sweeps are combined with the jobs that a table already has."""

from collections.abc import Collection, Sequence

from connector.state.tables import Job

# Jobs are stored in the table's state, so they must stay small. Past these limits, a job covers the whole table.
KEYS_MAX = 2000
PARTITIONS_MAX = 100


def with_job(jobs: tuple[Job, ...], new: Job, *, keyed: bool, spared: Collection[int] = ()) -> tuple[Job, ...]:
    """Adds `new` to `jobs`. It replaces a job of the same scope, whose progress is from before the new job's cause.

    `spared` has the serials of jobs to keep all the same. A backfill of the whole table replaces every other backfill.
    """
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
    """Of jobs that have the same cause, drops those that another of them covers."""
    distinct = list(dict.fromkeys(new))
    partitions = [job for job in distinct if job.partition and not job.sweep]
    if len(partitions) > PARTITIONS_MAX or any(map(is_whole_read, distinct)):
        distinct = list(dict.fromkeys(Job() if job in partitions else job for job in distinct))
    return distinct


def is_whole_read(job: Job) -> bool:
    return _scope(job) == _scope(Job())


def is_waiting_already(jobs: Sequence[Job], new: Job) -> bool:
    """Whether `jobs` has one of the same scope that has made no progress yet."""
    return any(_scope(job) == _scope(new) and not job.rows and job.ranges == BACKFILL.ranges for job in jobs)


def description(job: Job, table: object) -> str:
    if job.sweep:
        return f"sweep of {table}"
    if job.keys:
        return f"backfill of some rows of {table}"
    return f"backfill of {'a partition of ' if job.partition else ''}{table}{' with --where' if job.where else ''}"


def _for_keyless(jobs: tuple[Job, ...], new: Job) -> Job:
    """A keyless table has one job at a time. Its backfill reads the whole table, and replaces all the topic had."""
    both = (*jobs, new)
    if all(job.sweep for job in both):
        return new.model_copy(update={"partition": next((job.partition for job in both if job.partition), None)})
    return Job(serial=new.serial, requested=any(job.requested for job in both))


def _scope(job: Job) -> object:
    return job.sweep, job.where, job.partition, bool(job.keys)


BACKFILL = Job()
SWEEP = Job(sweep=True)
