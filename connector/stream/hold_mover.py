"""Copies held changes to the end of the held topic, so that all records before them can be deleted.

Kafka deletes only the start of a log. So one long pause keeps the replayed changes of every other table, which
`walferry erase` must be able to remove.

The copies go under a new hold id and keep their numbers. Meanwhile new changes are held under the old id, and are
copied too. Once the copy has them all, the table takes the new id. It runs in place of the replay, so no change is
replayed meanwhile.

If we die here: the table has either id with all its changes. Records under the other id are never read.

Shown by tests/system/commands/test_erase.py and tests/simulation.
"""

from collections.abc import Generator, Iterable
from contextlib import closing

from connector import ports
from connector.delivery.batcher import Batcher
from connector.state import held_records
from connector.state.held_records import EntryReader, HeldChanges
from connector.state.holds import HeldRelation
from connector.stream.hold_writer import RecentChanges
from connector.tables.held_topic import HeldQueue
from connector.tables.holds import Holds
from connector.tables.losses import offsets_of


class _Copy:
    def __init__(self, source: HeldQueue, hold_id: str, entries: EntryReader) -> None:
        self.source = source
        self.hold_id = hold_id
        self.next_number = source.replayed
        self.written_relation: HeldRelation | None = None
        # How far the source's records have been read:
        self.entries = entries
        self.offset = source.offset
        self.relation = source.relation


class HoldMover:
    """Its generators yield wherever the pipeline may have a turn. Resume them only between source transactions."""

    def __init__(
        self, holds: Holds, recent: Iterable[RecentChanges], reader: ports.Reader, batcher: Batcher, piece_bytes: int
    ) -> None:
        self._holds = holds
        self._topic = holds.topic
        self._recent = recent
        self._reader = reader
        self._batcher = batcher
        self._piece_bytes = piece_bytes

    def move_all(self) -> Generator[None]:
        while queue := self._topic.next_to_move():
            yield from self._move(queue)

    def _move(self, queue: HeldQueue) -> Generator[None]:
        first_offset = self._log().stop
        copy = _Copy(queue, self._holds.successor_id(queue), EntryReader(self._topic.name))
        queue.is_being_moved = True
        while queue.is_open:
            yield from self._from_topic(copy)
            for each in [each for each in self._recent if each.hold_id == queue.id]:
                if each.changes.number <= copy.next_number:
                    yield from self._write(copy, each.relation, each.changes)
            if queue.is_open and copy.next_number == queue.held:
                self._holds.replace_id(queue, copy.hold_id, first_offset)
            else:
                yield  # the changes that are missing are yet to be committed

    def _from_topic(self, copy: _Copy) -> Generator[None]:
        name, source = self._topic.name, copy.source
        log = self._log()
        self._topic.check_has(copy.offset, log)
        key = source.id.encode()
        with closing(self._reader.batches(name, [(0, range(copy.offset, log.stop))])) as batches:
            for batch in batches:
                for value in (value for its_key, value in zip(batch.keys, batch.values, strict=True) if its_key == key):
                    entry = copy.entries.take(value or b"")
                    if isinstance(entry, HeldChanges):
                        yield from self._write(copy, copy.relation, entry)
                    elif entry:
                        copy.relation = entry
                yield
                if not source.is_open:  # its records may be deleted at any moment
                    return
        copy.offset = log.stop
        if copy.next_number < source.held_at_start:
            raise self._topic.gap(f"{name} ends before the held changes do.")

    def _write(self, copy: _Copy, relation: HeldRelation | None, changes: HeldChanges) -> Generator[None]:
        stop = changes.number + len(changes.messages)
        if stop <= copy.next_number:
            return
        if changes.number > copy.next_number or not relation:
            raise self._topic.gap(f"{self._topic.name} lacks held changes.")
        while self._batcher.full:
            yield
        for entry in (changes,) if relation == copy.written_relation else (relation, changes):
            self._batcher.add(held_records.records(self._topic.name, copy.hold_id, entry, self._piece_bytes))
        copy.written_relation = relation
        copy.next_number = stop

    def _log(self) -> range:
        return offsets_of(self._topic.name, self._reader)[0]
