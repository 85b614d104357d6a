"""After a takeover: leaves out what Debezium has sent, and reports what may come twice. debezium.py has why."""

from collections import Counter

from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.model.names import counted
from connector.model.records import Record
from connector.model.wal import Lsn, TransactionInfo
from connector.tables.captures import Capture, Captures
from connector.takeover.debezium import DeliveryVerdict, delivery_verdict


class TakeoverDedup:
    def __init__(self, captures: Captures, journal: Journal, tracker: PositionTracker) -> None:
        self._captures = captures
        self._journal = journal
        self._tracker = tracker
        self._counts: Counter[tuple[str, DeliveryVerdict]] = Counter()
        self.is_possible = any(capture.state.takeover for capture in captures.active.values())

    def unsent(
        self, capture: Capture, records: list[Record], transaction: TransactionInfo, lsn: int, ordinal: int
    ) -> list[Record]:
        kept = []
        for record in records:
            state, partition = capture.state, record[3]
            if not state.takeover or transaction.commit_lsn >= state.takeover.until_lsn:
                return records
            found = delivery_verdict(mark := state.takeover.marks.get(partition), record, transaction, lsn, ordinal)
            self._counts[state.topic, found] += 1
            if found is DeliveryVerdict.SENT:
                continue
            kept.append(record)
            if mark and mark.skips:
                marks = state.takeover.marks | {partition: mark.model_copy(update={"skips": False})}
                self._captures.update(capture, takeover=state.takeover.model_copy(update={"marks": marks}))
            if found is DeliveryVerdict.DOUBTFUL and self._counts[state.topic, found] == 1:
                message = (
                    f"{state.topic} may get changes again that Debezium has sent, from {Lsn(transaction.commit_lsn)} on"
                )
                self._journal.note("overlap", state.table, message)
        return kept

    def tick(self) -> None:
        """Call between source transactions."""
        captures = self._captures.active.values() if self.is_possible else ()
        for capture in captures:
            if (state := capture.state).takeover and self._tracker.confirm_lsn >= state.takeover.until_lsn:
                sent, doubtful = (
                    self._counts[state.topic, kind] for kind in (DeliveryVerdict.SENT, DeliveryVerdict.DOUBTFUL)
                )
                counts = (
                    f"{counted(sent, 'record')} that Debezium had sent were skipped, and {doubtful:,} may be doubled"
                )
                self._journal.note("takeover", state.table, f"{state.topic} is taken over. Since this start, {counts}")
                self._captures.update(capture, takeover=None)
        self.is_possible = any(capture.state.takeover for capture in captures)
