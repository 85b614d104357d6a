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
from connector.events.program import count_bytes, header_program, key_program, transaction_programs, value_program
from connector.events.runs import Run, WaitingRows
from connector.errors import BadKey, MalformedMessage
from connector.model.records import header_bytes
from connector.model.wal import EndedTransaction

include "buffer.pxi"
include "avro.pxi"
include "json.pxi"
include "writers.pxi"
include "pg_text.pxi"
include "program.pxi"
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
    cdef Transaction transaction
    cdef Cell* old
    cdef Cell* new
    cdef Buffer unescaped
    cdef bint has_tombstones
    cdef list headers  # of every record; None in a format without any
    cdef Py_ssize_t header_bytes
    cdef Py_ssize_t event_count  # of the last change
    # Of flat rows:
    cdef bint sends_deletes, rewrites_deletes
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
        self.transaction = Transaction()
        debezium = plan.value.debezium
        flat = plan.value.flat
        self.has_tombstones = plan.has_tombstones
        if debezium or flat:
            self.headers = debezium.headers if debezium else []
            self.header_bytes = header_bytes(self.headers)
        self.sends_deletes = flat.sends_deletes if flat else True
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

        if old and new:
            for at in range(self.width):
                if new[at].presence == UNCHANGED and old[at].presence != ABSENT:
                    new[at] = old[at]
        cdef bytes old_key = self.key(old), new_key = self.key(new)
        if new and fetched is None:
            for at in self.read_places:
                if new[at].presence == UNCHANGED:
                    return NEEDS_TOAST

        cdef bytes gone = self.delete_value, present = None
        cdef list gone_remarks = None, gone_headers = None, added = None
        cdef bint moved = old != NULL and new != NULL and old_key != new_key
        cdef bint is_gone = (not new or moved) and self.sends_deletes
        if is_gone:
            if self.rewrites_deletes:
                gone = self.event(b"d", old, whole, NULL, transaction, position, None)
                gone_remarks = self.value_program.remarks
            gone_headers = self.added_headers(b"d", transaction, position)
            position.earlier_events = 1
        if moved or tag == b"I":
            present = self.event(b"c", NULL, True, new, transaction, position, fetched)
            added = self.added_headers(b"c", transaction, position)
        elif new:
            present = self.event(b"u", old if whole else NULL, True, new, transaction, position, fetched)
            added = self.added_headers(b"u", transaction, position)

        cdef Py_ssize_t size = 0
        self.event_count = is_gone + (present is not None)
        if is_gone:
            other_key = (NEW_KEY, new_key) if moved else None
            size += self.append(old_key, gone, gone_remarks, other_key, gone_headers, out)
            if self.has_tombstones:
                if gone_headers is not None:
                    gone_headers = gone_headers[: len(gone_headers) - 1] + self.tombstone_headers
                size += self.append(old_key, None, None, other_key, gone_headers, out)
        if present is not None:
            other_key = (OLD_KEY, old_key) if moved else None
            size += self.append(new_key, present, self.value_program.remarks, other_key, added, out)
        return size

    def truncate(self, transaction, int64_t lsn, int64_t ordinal, int64_t now_ms, list out not None):
        cdef EventPosition position = EventPosition(lsn, ordinal, now_ms, 0)
        self.transaction.take(transaction)
        cdef bytes value = self.event(b"t", NULL, True, NULL, self.transaction, position, None)
        return self.append(None, value, None, None, None, out)

    def rows(self, list lines not None, transaction, int64_t ordinal, int64_t now_ms, list out not None, skipped):
        cdef EventPosition position = EventPosition(0, ordinal, now_ms, 0)
        cdef Py_ssize_t size = 0
        cdef bytes line, key, value
        cdef list records = []
        self.transaction.take(transaction)
        for line in lines:
            if line is None:
                raise TypeError("a line must be bytes")
            self.read_copy_row(text_of(line))
            key = self.key(self.new)
            if key is None or key not in skipped:
                value = self.event(b"r", NULL, True, self.new, self.transaction, position, None)
                added = self.added_headers(b"r", self.transaction, position)
                size += self.append(key, value, self.value_program.remarks, None, added, records)
        empty(&self.unescaped)
        out.extend(records)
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
        self, bytes key, bytes value, list remarks, tuple other_key, list flat_headers, list out
    ) except -1:
        cdef Py_ssize_t size = 0 if value is None else len(value)
        cdef uint32_t partition = 0
        if key is not None:
            size += len(key)
            partition = (murmur2(text_of(key), 0x9747B28CU) & 0x7FFFFFFFU) % self.partitions
        cdef list added = None
        if self.headers is None:
            pass
        elif remarks is None and other_key is None:
            added, size = self.headers, size + self.header_bytes
        else:
            added = headers(self.plan, remarks, other_key)
            size += header_bytes(added)
        if flat_headers:
            added = added + flat_headers if added else flat_headers
            for name, text in flat_headers:
                size += len(name) + (0 if text is None else len(text)) + 4
        out.append((self.topic, value, key, partition, None, None, 0, added) if added else (self.topic, value, key, partition))
        return size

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
