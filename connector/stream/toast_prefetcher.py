"""Reads the next batch of TOAST values on a thread and a connection of its own, while the pipeline encodes the last.

It only saves time. If its read fails in any way, the pipeline makes the same read itself, and deals with the error.

Shown by tests/system/stream/test_toast.py.
"""

import threading
from collections.abc import Callable

from connector import ports
from connector.errors import Fatal, TableBusy, TableDropped, Transient
from connector.events.transcoder import Transcoder
from connector.stream.toast_reads import Fetched, read_values
from connector.tables.encoder_factory import TableEncoder

IDLE_S = 10.0  # after which it disconnects


class ToastPrefetcher:
    def __init__(self, reader: ports.TableReader, wake_pipeline: Callable[[], None]) -> None:
        self._reader = reader
        self._wake_pipeline = wake_pipeline
        self._request: tuple[TableEncoder, list[bytes], int] | None = None  # until its result is there
        self._result: Fetched | None = None
        self._failure: Exception | None = None
        self._woken = threading.Event()
        self._closed = False

    def start(self) -> None:
        threading.Thread(target=self._work, name="TOAST prefetcher", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    @property
    def is_free(self) -> bool:
        return not (self._request or self._result)

    def is_reading(self, message: bytes) -> bool:
        request = self._request
        return bool(request and message in request[1])

    def request(self, encoder: TableEncoder, messages: list[bytes], rows_max: int) -> None:
        """Call only while `is_free`."""
        self._request = encoder, messages, rows_max
        self._woken.set()

    def take(self) -> Fetched | None:
        """Raises if the thread has met a bug."""
        if self._failure:
            raise self._failure
        if self._request:
            return None
        result, self._result = self._result, None
        return result

    def step(self) -> bool:
        if not (request := self._request):
            return False
        encoder, messages, rows_max = request
        try:
            with self._reader.reading(encoder.row_type.oid) as reading:
                fetched = read_values(encoder, Transcoder(encoder.plan), reading, messages, rows_max)
            fetched.is_durable = self._reader.is_durable(fetched.snapshot.high_lsn)
            self._result = fetched
        except (TableBusy, TableDropped, Transient, Fatal):
            self._reader.close()
        except Exception as error:  # noqa: BLE001 - `take` raises it
            self._failure = error
        self._request = None
        self._wake_pipeline()
        return True

    def _work(self) -> None:
        while not self._closed:
            if not self._woken.wait(IDLE_S):
                self._reader.close()
            self._woken.clear()
            self.step()
        self._reader.close()
