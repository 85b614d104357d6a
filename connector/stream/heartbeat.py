"""Writes a record at each interval, between source transactions. So a heartbeat shows that the stream is flowing.

Shown by tests/system/stream/test_heartbeat.py.
"""

from connector.delivery.batcher import Batcher
from connector.events.metadata import MetadataEncoder
from connector.model.timing import Clock, Interval


class Heartbeat:
    def __init__(self, name: str, interval_ms: int, encoder: MetadataEncoder, batcher: Batcher, clock: Clock) -> None:
        self._name = name
        self._interval = Interval(interval_ms / 1000)
        self._encoder = encoder
        self._batcher = batcher
        self._clock = clock

    def tick(self, now: float) -> None:
        if self._interval.has_passed(now):
            self._batcher.add([self._encoder.record(name=self._name, ts_ms=int(self._clock.time() * 1000))])
