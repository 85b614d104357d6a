"""After a takeover, skips what Debezium has sent and reports what may come twice. debezium.py explains the rules."""

from collections import Counter

from connector import ports
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.model.names import counted
from connector.model.records import Record
from connector.model.wal import Lsn, TransactionInfo
from connector.tables.captures import Capture, Captures
from connector.takeover.debezium import DeliveryVerdict, delivery_verdict
from connector.takeover.outbox_events import SentEvents


class TakeoverDedup:
    def __init__(
        self, captures: Captures, journal: Journal, tracker: PositionTracker, reader: ports.RecordReader
    ) -> None:
        self._captures = captures
        self._journal = journal
        self._tracker = tracker
        self._reader = reader
        self._sent_events = SentEvents(reader)
        self._counts: Counter[tuple[str, DeliveryVerdict]] = Counter()
        self.is_possible = any(capture.state.takeover for capture in captures.active.values())

    def unsent(
        self, capture: Capture, records: list[Record], transaction: TransactionInfo, lsn: int, ordinal: int
    ) -> list[Record]:
        kept = []
        for record in records:
            state = capture.state
            partition = record[3]
            if not state.takeover or transaction.commit_lsn >= state.takeover.until_lsn:
                return records
            mark = state.takeover.marks.get(partition)
            outbox = capture.entry.outbox
            if outbox and state.key_names == [outbox.id]:
                verdict = self._sent_events.verdict(record)
            elif outbox or state.is_flat:  # nothing in these records shows whether Debezium has sent a change
                verdict = DeliveryVerdict.DOUBTFUL
            else:
                verdict = delivery_verdict(mark, record, transaction, lsn, ordinal)
            self._counts[state.destination, verdict] += 1
            if verdict is DeliveryVerdict.SENT:
                continue
            kept.append(record)
            is_truncate = bool(state.key) and record[2] is None  # every later change must follow it
            ended = {
                n: each for n, each in state.takeover.marks.items() if each.skips and (is_truncate or n == partition)
            }
            if ended:
                marks = state.takeover.marks | {
                    n: each.model_copy(update={"skips": False}) for n, each in ended.items()
                }
                self._captures.update(capture, takeover=state.takeover.model_copy(update={"marks": marks}))
            if verdict is DeliveryVerdict.DOUBTFUL and self._counts[state.destination, verdict] == 1:
                message = (
                    f"{state.topic} may get changes again that Debezium has sent, from {Lsn(transaction.commit_lsn)} on"
                )
                self._journal.note("overlap", state.table, message)
        return kept

    def tick(self) -> None:
        """Call between source transactions."""
        if not self.is_possible:
            return
        captures = self._captures.active.values()
        for capture in captures:
            state = capture.state
            if state.takeover and not state.hold and self._tracker.confirm_lsn >= state.takeover.until_lsn:
                sent = self._counts[state.destination, DeliveryVerdict.SENT]
                doubtful = self._counts[state.destination, DeliveryVerdict.DOUBTFUL]
                counts = (
                    f"it has skipped {counted(sent, 'record')} that Debezium had sent, and {doubtful:,} may be doubled"
                )
                self._journal.note("takeover", state.table, f"{state.topic} is taken over. Since this start, {counts}")
                self._captures.update(capture, takeover=None)
        self.is_possible = any(capture.state.takeover for capture in captures)
        if not self.is_possible:
            self._sent_events = SentEvents(self._reader)  # which frees its ids
