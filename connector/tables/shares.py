"""Reads one table's share of a topic as if it were the whole. So sweeps and `verify` never see another table's rows.

Shown by tests/system/tables/test_shared_topics.py.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import compress

from connector import ports
from connector.events.encodings import Encoding
from connector.events.schema import STRING
from connector.model.records import FetchedRecords
from connector.state.tables import CaptureState
from connector.tables.layouts import TABLE_HEADER


def own_records(
    state: CaptureState, key_encoding: Encoding, *, of_any_schema: bool = False
) -> Callable[[FetchedRecords], FetchedRecords]:
    """Gives a filter. It passes all records of a topic whose records do not say whose they are."""
    field, share = state.key_field, state.share
    if not (field and share):
        return lambda records: records
    if not state.key:
        header = TABLE_HEADER, share.encode()
        return lambda records: chosen(records, [header in (each or ()) for each in records.headers()])

    head, tail = key_encoding.framing(state.key.schema_text, state.key.schema_id)
    name = key_encoding.punctuation(field, STRING, is_first=False).before
    end = name + key_encoding.encoder(STRING)(share) + key_encoding.brackets[1] + tail
    decode = key_encoding.decoder(key_encoding.parse(state.key.schema_text))

    def is_own(key: bytes | None) -> bool:
        if not (key and (of_any_schema or key.startswith(head)) and key.endswith(end)):
            return False
        try:  # in Avro, a longer share could end with this one and its length
            return bool(name) or decode(key)[field] == share
        except ValueError:
            return False

    return lambda records: chosen(records, list(map(is_own, records.keys)))


def chosen(records: FetchedRecords, flags: list[bool]) -> FetchedRecords:
    keys, values = list(compress(records.keys, flags)), list(compress(records.values, flags))
    return records._replace(keys=keys, values=values, headers=lambda: compress(records.headers(), flags))


class ShareReader:
    def __init__(self, reader: ports.RecordReader, state: CaptureState, key_encoding: Encoding) -> None:
        self._reader = reader
        self._own_records = own_records(state, key_encoding)

    def spans(self, topic: str, *, to_log_end: bool) -> dict[int, range]:
        return self._reader.spans(topic, to_log_end=to_log_end)

    def batches(self, topic: str, spans: Iterable[tuple[int, range]]) -> Generator[FetchedRecords]:
        with closing(self._reader.batches(topic, spans)) as batches:
            yield from map(self._own_records, batches)
