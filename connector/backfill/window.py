"""The dedup window: the keys that streamed transactions changed, kept while a backfill's snapshot may not see them.

A chunk is merged into the stream after everything that its snapshot saw. Its row is stale exactly if a transaction
that the snapshot did not see has already been streamed for that key. LSNs cannot tell which those are:
a commit is in WAL, and streamed, before it is visible, and a synchronous standby can stretch that moment
without limit. So the test is by transaction id, against the snapshot itself.

Snapshots reach us in the order in which they were taken. A transaction that one snapshot sees is seen by all later
ones, so its keys are forgotten. Changes that were streamed before tracking began need no keys here: the reader
first waits for the end of each transaction that was running then.

Shown by tests/unit/backfill/test_window.py and tests/system/backfill/test_under_load.py.
"""

from collections.abc import Iterable

from connector.model.wal import Snapshot

KEYS_MAX = 200_000


class DedupWindow:
    def __init__(self) -> None:
        self._by_topic: dict[str, dict[int, list[bytes]]] = {}
        self._low_watermark: Snapshot | None = None
        self._count = 0

    def note(self, topic: str, xid: int, keys: Iterable[bytes]) -> bool:
        """Remembers the keys. False once there are too many to keep: the topic's reads must then start again."""
        if not (self._low_watermark and self._low_watermark.sees(xid)):
            touched = self._by_topic.setdefault(topic, {}).setdefault(xid, [])
            self._count -= len(touched)
            touched.extend(keys)
            self._count += len(touched)
        return self._count <= KEYS_MAX

    def unseen_by(self, snapshot: Snapshot, topic: str) -> set[bytes]:
        by_xid = self._by_topic.get(topic, {})
        return {key for xid, keys in by_xid.items() if not snapshot.sees(xid) for key in keys}

    def advance(self, oldest: Snapshot) -> None:
        """Forgets the transactions that `oldest` sees. No chunk that is still to come may have an older snapshot."""
        if oldest == self._low_watermark:
            return
        self._low_watermark = oldest
        for by_xid in self._by_topic.values():
            for xid in [xid for xid in by_xid if oldest.sees(xid)]:
                self._count -= len(by_xid.pop(xid))

    def forget(self, topic: str) -> None:
        self._count -= sum(map(len, self._by_topic.pop(topic, {}).values()))

    def reset(self) -> None:
        """Call between backfills. After billions of transactions, ids wrap around an old low watermark."""
        self._low_watermark = None
