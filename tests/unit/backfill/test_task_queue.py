"""Which backfills run at once."""

from types import SimpleNamespace

from connector.backfill.task_queue import TaskQueue
from connector.state.tables import Job


class Task:
    cancelled = waits_for_lock = False

    def __init__(self, *, key=True, **job):
        self.job, self.capture, self.readers = Job(**job), SimpleNamespace(state=SimpleNamespace(key=key)), []

    def steps(self, reader):
        self.readers.append(reader.number)


def started(tasks, workers=2):
    worker = SimpleNamespace(add=lambda *_: None)
    queue = TaskQueue([SimpleNamespace(number=number, worker=worker) for number in range(workers)])
    for task in tasks:
        queue.add(task)
    queue.start_next()
    return queue


def test_a_few_run_on_all_workers_and_the_others_follow_in_order():
    queue = started(tasks := [Task() for _ in range(9)])
    assert [task.readers for task in tasks] == [[0, 1]] * 5 + [[]] * 4
    tasks[0].cancelled = tasks[5].cancelled = tasks[1].waits_for_lock = True
    queue.start_next()
    assert queue.running == [*tasks[1:5], *tasks[6:8]]


def test_repairs_and_tables_without_a_key_do_not_wait_behind_large_ones():
    keyless, others = [Task(key=None) for _ in range(3)], [Task(sweep=True), Task(keys=(("1",),))]
    started([*(Task() for _ in range(9)), *keyless, *others])
    assert [task.readers for task in (*keyless, *others)] == [[0], [1], [], [0], [0]]


def test_one_that_has_begun_goes_on_first():
    begun = Task(rows=1)
    assert begun in started([*(Task() for _ in range(9)), begun]).running
