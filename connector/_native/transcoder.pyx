# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The fast transcoder. events/_reference.py and events/pg_text.py are its specification, and have the same names.

Input is only ever read through a Text, whose functions check `at` against `end`, and output is only
written to space that `reserve` returned.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from libc.stdint cimport INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, int64_t, uint32_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, memmove, memset, strlen

from hashlib import sha256

from connector.events.pg_text import converted_bytes, remark_text
from connector.events.envelopes.debezium.envelope import NEW_KEY, OLD_KEY, headers
from connector.events.column_partitioner import partition_of_values
from connector.events.outbox_values import NO_TOPIC, stated_partition, stated_time_ms
from connector.events.program import (
    columns_program, count_bytes, header_program, key_program, transaction_programs, value_program,
)
from connector.events.runs import Run, WaitingRows
from connector.errors import BadEvent, BadKey, BadRow, MalformedMessage
from connector.model.wal import EndedTransaction

include "buffer.pxi"
include "avro.pxi"
include "json.pxi"
include "writers.pxi"
include "pg_text.pxi"
include "expanded_json.pxi"
include "program.pxi"
include "outbox.pxi"
include "stream_encoder.pxi"
include "fingerprints.pxi"
include "libpq.pxi"

NEEDS_TOAST = -1


@cython.final
cdef class Transcoder:
    cdef object plan
    cdef str topic, table
    cdef uint32_t partitions
    cdef Py_ssize_t width
    cdef Program key_program, value_program
    cdef tuple read_places  # of the columns whose values an event needs
    cdef tuple key_places
    cdef Transaction transaction
    cdef Cell* old
    cdef Cell* new
    cdef Buffer unescaped
    cdef bint has_tombstones
    cdef bint sends_inserts, sends_updates, sends_deletes
    cdef Outbox outbox
    cdef ColumnsRecord record_key
    cdef tuple record_key_frame
    cdef list last_row_keys  # kept only beside a `record_key`
    cdef list partition_by  # each column's place, kind and name
    cdef list headers  # of every record; None in a format without any
    cdef Py_ssize_t header_bytes
    cdef Py_ssize_t event_count  # of the last change
    # Of flat rows:
    cdef bint rewrites_deletes
    cdef bytes delete_value
    cdef list header_programs  # each with its name; None with an envelope
    cdef list tombstone_headers

    def __cinit__(self, plan):
        if plan.partitions < 1:
            raise ValueError("a topic has at least one partition")
        self.plan = plan
        self.topic = plan.topic
        self.table = str(plan.table)
        self.partitions = plan.partitions
        self.width = plan.width
        self.value_program = Program(value_program(plan), plan.value, plan.width, plan.doubts_old_nulls)
        if plan.key:
            self.key_program = Program(key_program(plan), plan.key, plan.width, False)
        self.read_places = tuple([field.at for field in plan.value.read_fields])
        self.key_places = tuple([place_of(field, plan.width) for field in plan.key.fields]) if plan.key else ()
        self.transaction = Transaction()
        debezium = plan.value.debezium
        flat = plan.value.flat
        self.has_tombstones = plan.has_tombstones
        if debezium or flat or plan.headers:
            self.headers = plan.headers
            self.header_bytes = size_of_headers(self.headers)
        self.sends_inserts, self.sends_updates, self.sends_deletes = plan.sends("c"), plan.sends("u"), plan.sends("d")
        if plan.outbox:
            self.outbox = Outbox(plan)
        if layout := plan.record_key:
            self.record_key = ColumnsRecord(layout, plan.width)
            self.record_key_frame = layout.encoding.framing(layout.schema_text, plan.record_key_schema_id)
            self.last_row_keys = []
        self.partition_by = [(place_of(field, plan.width), field.codec.kind, field.column) for field in plan.partition_by]
        self.rewrites_deletes = flat.rewrites_deletes if flat else True
        if flat:
            self.delete_value, self.tombstone_headers = flat.delete_value, flat.tombstone_headers
            self.header_programs = [
                (each.name, Program(header_program(plan, each), each, 0, False)) for each in flat.headers
            ]
        self.old = <Cell*>PyMem_Calloc(2 * self.width + 1, sizeof(Cell))
        if not self.old:
            raise MemoryError
        self.new = self.old + self.width

    def __dealloc__(self):
        PyMem_Free(self.old)
        PyMem_Free(self.unescaped.data)

    def change(
        self, bytes message not None, transaction, int64_t lsn, int64_t ordinal, int64_t now_ms, list out not None,
        dict fetched=None,
    ):
        self.transaction.take(transaction)
        return self.one_change(message, self.transaction, lsn, ordinal, now_ms, out, fetched)

    cdef Py_ssize_t one_change(
        self, bytes message, Transaction transaction, int64_t lsn, int64_t ordinal, int64_t now_ms, list out,
        dict fetched,
    ) except -2:
        cdef EventPosition position = EventPosition(lsn, ordinal, now_ms, 0)
        cdef Text rest = text_of(message)
        cdef Cell* old = NULL
        cdef Cell* new = NULL
        cdef bint whole = False
        cdef Py_ssize_t at

        cdef unsigned char tag = take(&rest, TUPLES_AT)[TAG_AT]
        cdef unsigned char kind = take(&rest, 1)[0]
        if tag in b"UD" and kind in b"KO":
            old, whole = self.old, kind == b"O"
            self.read_row(&rest, old)
            if tag == b"U":
                kind = take(&rest, 1)[0]
        if tag in b"IU" and kind == b"N":
            new = self.new
            self.read_row(&rest, new)
        elif tag != b"D" or not old:
            raise MalformedMessage("a row has an unknown tag")
        if length(rest):
            raise MalformedMessage("a row has bytes left over")

        if self.outbox is not None:
            self.event_count = tag == b"I"
            return self.outbox.append(new, now_ms, out) if tag == b"I" else 0
        if old and new:
            for at in range(self.width):
                if new[at].presence == UNCHANGED and old[at].presence != ABSENT:
                    new[at] = old[at]
        cdef bytes old_key = self.key(old), new_key = self.key(new)
        cdef bint moved = old != NULL and new != NULL and old_key != new_key
        cdef bint is_created = moved or tag == b"I"
        cdef bint is_present = new != NULL and (self.sends_inserts if is_created else self.sends_updates)
        if is_present and fetched is None:
            for at in self.read_places:
                if new[at].presence == UNCHANGED:
                    return NEEDS_TOAST

        cdef bytes gone = self.delete_value, present = None
        cdef list gone_remarks = None, gone_headers = None, added = None
        cdef bint is_gone = (not new or moved) and self.sends_deletes
        if is_gone:
            if self.rewrites_deletes:
                gone = self.event(b"d", old, whole, NULL, transaction, position, None)
                gone_remarks = self.value_program.remarks
            gone_headers = self.added_headers(b"d", transaction, position)
            position.earlier_events = 1
        if is_present and is_created:
            present = self.event(b"c", NULL, True, new, transaction, position, fetched)
            added = self.added_headers(b"c", transaction, position)
        elif is_present:
            present = self.event(b"u", old if whole else NULL, True, new, transaction, position, fetched)
            added = self.added_headers(b"u", transaction, position)

        cdef Py_ssize_t size = 0
        self.event_count = is_gone + is_present
        cdef bytes gone_key = self.key_of_record(old, old_key) if is_gone else None
        cdef bytes present_key = self.key_of_record(new, new_key) if is_present else None
        cdef uint32_t gone_partition = self.partition(old, gone_key) if is_gone else 0
        cdef uint32_t present_partition = self.partition(new, present_key) if is_present else 0
        if self.record_key is not None:
            self.last_row_keys = [old_key or b"", new_key or b""]
        if is_gone:
            other_key = (NEW_KEY, new_key) if moved else None
            size += self.append(gone_key, gone_partition, gone, gone_remarks, other_key, gone_headers, out)
            if self.has_tombstones:
                if gone_headers is not None:
                    gone_headers = gone_headers[: len(gone_headers) - 1] + self.tombstone_headers
                size += self.append(gone_key, gone_partition, None, None, other_key, gone_headers, out)
        if is_present:
            other_key = (OLD_KEY, old_key) if moved else None
            size += self.append(present_key, present_partition, present, self.value_program.remarks, other_key, added, out)
        return size

    def lacking(self, bytes message not None):
        cdef Text rest = text_of(message)
        cdef Py_ssize_t at
        take(&rest, TUPLES_AT)
        cdef unsigned char kind = take(&rest, 1)[0]
        cdef bint has_old = kind in b"KO"
        if has_old:
            self.read_row(&rest, self.old)
            kind = take(&rest, 1)[0]
        if kind != b"N":
            raise MalformedMessage("a row has an unknown tag")
        self.read_row(&rest, self.new)
        if length(rest):
            raise MalformedMessage("a row has bytes left over")
        for at in range(self.width if has_old else 0):
            if self.new[at].presence == UNCHANGED and self.old[at].presence != ABSENT:
                self.new[at] = self.old[at]
        key = [bytes_of(self.new[at].text) if self.new[at].presence == PRESENT else None for at in self.key_places]
        return key, [at for at in self.read_places if self.new[at].presence == UNCHANGED]

    cpdef list row_keys(self, list records):
        if self.record_key is not None:
            return self.last_row_keys
        return [(<tuple?>record)[2] or b"" for record in records]

    def truncate(self, transaction, int64_t lsn, int64_t ordinal, int64_t now_ms, list out not None):
        cdef EventPosition position = EventPosition(lsn, ordinal, now_ms, 0)
        self.transaction.take(transaction)
        cdef bytes value = self.event(b"t", NULL, True, NULL, self.transaction, position, None)
        return self.append(None, 0, value, None, None, None, out)

    def rows(self, list lines not None, transaction, int64_t ordinal, int64_t now_ms, list out not None, skipped):
        cdef EventPosition position = EventPosition(0, ordinal, now_ms, 0)
        cdef Py_ssize_t size = 0
        cdef bytes line, key, value
        cdef uint32_t partition
        cdef list records = []
        self.transaction.take(transaction)
        for line in lines:
            if line is None:
                raise TypeError("a line must be bytes")
            self.read_copy_row(text_of(line))
            if self.outbox is not None:
                size += self.outbox.append(self.new, now_ms, records)
                continue
            key = self.key(self.new)
            if key is None or key not in skipped:
                value = self.event(b"r", NULL, True, self.new, self.transaction, position, None)
                added = self.added_headers(b"r", self.transaction, position)
                key = self.key_of_record(self.new, key)
                partition = self.partition(self.new, key)
                size += self.append(key, partition, value, self.value_program.remarks, None, added, records)
        empty(&self.unescaped)
        out.extend(records)
        return size

    def unpositioned_rows(self, list lines not None):
        cdef Event event = Event(b"r", NULL, True, self.new, EventPosition(0, 0, 0, 0))
        cdef bytes line, key, head, record_key
        cdef list rows = []
        for line in lines:
            if line is None:
                raise TypeError("a line must be bytes")
            self.read_copy_row(text_of(line))
            key = self.key(self.new)
            head = self.value_program.head(&event)
            record_key = self.key_of_record(self.new, key)
            rows.append((key, record_key, self.partition(self.new, record_key), head, self.value_program.remarks))
        empty(&self.unescaped)
        return rows

    def positioned_rows(
        self, list rows not None, transaction, int64_t ordinal, int64_t now_ms, list out not None, skipped
    ):
        cdef Event event = Event(b"r", NULL, True, NULL, EventPosition(0, ordinal, now_ms, 0))
        cdef Program program = self.value_program
        cdef Py_ssize_t size = 0
        cdef bytes key, record_key, head, value
        cdef list remarks
        cdef uint32_t partition
        self.transaction.take(transaction)
        cdef list added = self.added_headers(b"r", self.transaction, event.position)
        # Most events of a chunk end alike. In a string, the end may take back the comma before it.
        cdef bytes tail = program.completed(b"", None, &event, self.transaction)
        for key, record_key, partition, head, remarks in rows:
            if key is None or key not in skipped:
                if remarks is None and program.notation != JAVA_TEXT:
                    value = head + tail
                else:
                    value = program.completed(head, remarks, &event, self.transaction)
                size += self.append(record_key, partition, value, remarks, None, added, out)
        return size

    cdef int read_copy_row(self, Text line) except -1:
        cdef const unsigned char* tab
        cdef Py_ssize_t at, count = 0
        if not length(line) or (line.end - 1)[0] != b"\n":
            raise MalformedMessage("a row is cut short")
        line.end -= 1
        cdef unsigned char* room = reserve(&self.unescaped, length(line))
        cdef bint escaped = memchr(line.at, ord("\\"), length(line)) != NULL
        cdef bint more = self.width > 0 or length(line) > 0
        while more:
            tab = <const unsigned char*>memchr(line.at, ord("\t"), length(line))
            more = tab != NULL
            if count < self.width:
                self.new[count].presence = PRESENT
                self.new[count].text.at = line.at
                self.new[count].text.end = tab if more else line.end
            count += 1
            if more:
                line.at = tab + 1
        if count != self.width:
            raise MalformedMessage(f"a row has {count} values for {self.width} columns")
        if escaped:
            for at in range(count):
                room = unescape(&self.new[at], room)
        return 0

    cdef int read_row(self, Text* rest, Cell* row) except -1:
        cdef const unsigned char* bytes_ = take(rest, 2)
        cdef Py_ssize_t at, count = bytes_[0] << 8 | bytes_[1]
        cdef unsigned char tag
        if count != self.width:
            raise MalformedMessage(f"a row has {count} values for {self.width} columns")
        for at in range(count):
            tag = take(rest, 1)[0]
            if tag == b"t":
                bytes_ = take(rest, 4)
                row[at].presence = PRESENT
                row[at].text.at = take(
                    rest, <uint32_t>bytes_[0] << 24 | <uint32_t>bytes_[1] << 16 | <uint32_t>bytes_[2] << 8 | bytes_[3]
                )
                row[at].text.end = rest.at
            elif tag == b"n":
                row[at].presence = ABSENT
            elif tag == b"u":
                row[at].presence = UNCHANGED
            else:
                raise MalformedMessage("a value has an unknown tag")
        return 0

    cdef inline list added_headers(self, unsigned char op, Transaction transaction, EventPosition position):
        if self.header_programs is None:
            return None
        cdef Event event = Event(op, NULL, True, NULL, position)
        cdef list added = []
        for name, program in self.header_programs:
            added.append((name, (<Program>program).value(&event, transaction, None) or None))
        return added

    cdef Py_ssize_t append(
        self, bytes key, uint32_t partition, bytes value, list remarks, tuple other_key, list flat_headers, list out
    ) except -1:
        cdef Py_ssize_t size = size_of(key) + size_of(value)
        cdef list added = None
        if self.headers is None:
            pass
        elif remarks is None and other_key is None:
            added, size = self.headers, size + self.header_bytes
        else:
            added = headers(self.plan, remarks, other_key)
            size += size_of_headers(added)
        if flat_headers:
            added = added + flat_headers if added else flat_headers
            size += size_of_headers(flat_headers)
        out.append((self.topic, value, key, partition, None, None, 0, added) if added else (self.topic, value, key, partition))
        return size

    cdef inline bytes key_of_record(self, Cell* row, bytes key):
        return key if self.record_key is None else self.record_key.write(row, self.record_key_frame)

    cdef inline int64_t partition(self, Cell* row, bytes key) except -1:
        cdef Py_ssize_t at
        if self.partition_by:
            values = []
            for at, kind, column in self.partition_by:
                if row[at].presence == UNCHANGED:
                    raise BadKey(column, "PostgreSQL sent no value for it")
                if row[at].presence == PRESENT:
                    values.append((kind, bytes_of(row[at].text)))
            if values:
                return partition_of_values(values, self.partitions)
        return 0 if key is None else partition_of(key, self.partitions)

    cdef inline bytes key(self, Cell* row):
        return self.key_program.key(row) if row and self.key_program is not None else None

    cdef inline bytes event(
        self, unsigned char op, Cell* before, bint whole, Cell* after, Transaction transaction, EventPosition position,
        dict fetched,
    ):
        cdef Event event = Event(op, before, whole, after, position)
        return self.value_program.value(&event, transaction, fetched)


cdef inline const unsigned char* take(Text* rest, uint32_t count) except NULL:
    if count > <size_t>length(rest[0]):
        raise MalformedMessage("a row is cut short")
    rest.at += count
    return rest.at - count


cdef unsigned char* unescape(Cell* cell, unsigned char* room) except NULL:
    """Copies a COPY value to `room` without its escapes, and returns a pointer to the first unused byte."""
    cdef Text text = cell.text
    cdef const char* letters = b"bfnrtv\\"
    cdef const char* meanings = b"\b\f\n\r\t\v\\"
    cdef const char* letter
    if equals(text, b"\\N", 2):
        cell.presence = ABSENT
        return room
    cell.text.at = room
    while length(text):
        if skip(&text, b"\\"):
            letter = <const char*>memchr(letters, text.at[0], 7) if length(text) else NULL
            if not letter:
                raise MalformedMessage("a value has an unknown escape")
            room[0] = meanings[letter - letters]
        else:
            room[0] = text.at[0]
        room += 1
        text.at += 1
    cell.text.end = room
    return room


cdef uint32_t murmur2(Text key, uint32_t seed) noexcept:
    cdef uint32_t word, multiplier = 0x5BD1E995U
    cdef uint32_t digest = seed ^ <uint32_t>length(key)
    cdef Py_ssize_t at
    while length(key) >= 4:
        word = (key.at[0] | key.at[1] << 8 | key.at[2] << 16 | <uint32_t>key.at[3] << 24) * multiplier
        digest = digest * multiplier ^ (word ^ word >> 24) * multiplier
        key.at += 4
    if length(key):
        for at in range(length(key)):
            digest ^= key.at[at] << 8 * at
        digest *= multiplier
    digest = (digest ^ digest >> 13) * multiplier
    return digest ^ digest >> 15
