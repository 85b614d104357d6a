"""The dedup window: the keys that streamed transactions changed, kept while a backfill's snapshot may not see them.

A chunk is merged into the stream after everything that its snapshot saw. Its row is stale exactly if a transaction
that the snapshot did not see has already been streamed for that key. LSNs cannot tell which those are:
a commit is in WAL, and streamed, before it is visible, and a synchronous standby can stretch that moment
without limit. So the test is by transaction id, against the snapshot itself.

Each worker's snapshots reach us in the order in which they were taken, and a transaction that one snapshot sees is
seen by all later ones. So its keys are forgotten once every worker's latest snapshot sees it. Any sooner, a slow
worker's old chunk would overwrite a newer change. Changes that were streamed before tracking began need no keys here:
the reader first waits for the end of each transaction that was running then.

Shown by tests/unit/backfill/test_window.py and tests/system/backfill/test_under_load.py.
"""

from itertools import chain

from connector.model.wal import KeysByXid, Snapshot

KEYS_MAX = 200_000


class DedupWindow:
    def __init__(self) -> None:
        self._by_destination: dict[str, KeysByXid] = {}
        self._low_watermark: Snapshot | None = None
        self._count = 0

    def note(self, destination: str, keys: KeysByXid) -> bool:
        """Remembers the keys. False once there are too many to keep: the table's reads must then start again."""
        if self._low_watermark:
            keys = _unseen(keys, self._low_watermark)
        noted = self._by_destination.setdefault(destination, {})
        continued = {xid: noted[xid] for xid in keys.keys() & noted.keys()}
        for xid, earlier in continued.items():
            earlier += keys[xid]
        noted.update(zip(keys, map(list, keys.values()), strict=True))  # copies, since other tasks get the same lists
        noted.update(continued)
        self._count += _count(keys)
        return self._count <= KEYS_MAX

    def unseen_by(self, snapshot: Snapshot, destination: str) -> set[bytes]:
        return set(chain.from_iterable(_unseen(self._by_destination.get(destination, {}), snapshot).values()))

    def advance(self, *watermarks: Snapshot | None) -> None:
        """Forgets the transactions that all of these see. There is one for each worker, or None if it has none yet."""
        if None in watermarks:
            return
        oldest = min(filter(None, watermarks), key=lambda snapshot: snapshot.progress)
        if oldest == self._low_watermark:
            return
        self._low_watermark = oldest
        self._by_destination = {
            destination: _unseen(noted, oldest) for destination, noted in self._by_destination.items() if noted
        }
        self._count = sum(map(_count, self._by_destination.values()))

    def forget(self, destination: str) -> None:
        self._count -= _count(self._by_destination.pop(destination, {}))

    def reset(self) -> None:
        """Call between backfills. After billions of transactions, ids wrap around an old low watermark."""
        self._low_watermark = None


def _count(keys: KeysByXid) -> int:
    return sum(map(len, keys.values()))


def _unseen(keys: KeysByXid, snapshot: Snapshot) -> KeysByXid:
    unseen = snapshot.unseen(keys)
    return dict(zip(unseen, map(keys.__getitem__, unseen), strict=True))
