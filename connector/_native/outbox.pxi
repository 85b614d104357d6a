# Part of _native/transcoder.pyx: writes records of chosen columns, and the events of an outbox.
# `_of_columns` and `_outbox_record` in events/_reference.py are its specification.

cdef tuple NO_FRAME = (b"", b"")


@cython.final
cdef class ColumnsRecord:
    cdef Program program
    cdef tuple fields
    cdef str name
    cdef Py_ssize_t bare_at  # -1 for a struct
    cdef bint is_always_null
    cdef bytes null_text
    cdef list remarks  # of the last record

    def __cinit__(self, layout, Py_ssize_t width):
        self.program = Program(columns_program(layout), layout, width, False)
        self.fields = tuple([(field.at, field.column) for field in layout.fields])
        first = layout.fields[0]
        self.name = first.name
        self.bare_at = first.at if layout.shape.is_bare else -1
        self.is_always_null = first.codec.kind == ALWAYS_NULL
        self.null_text = layout.shape.null_text

    cdef bytes write(self, Cell* row, tuple frame):
        cdef Py_ssize_t at
        for at, column in self.fields:
            if row[at].presence == UNCHANGED:
                raise BadKey(column, "PostgreSQL sent no value for it")
        cdef Event event = Event(0, NULL, True, row, EventPosition(0, 0, 0, 0))
        cdef bytes text = self.null_text
        self.remarks = None
        if self.bare_at < 0 or row[self.bare_at].presence == PRESENT and not self.is_always_null:
            text = self.program.value(&event, None, None)
            self.remarks = self.program.remarks
        return text if text is None or not frame[0] else frame[0] + text + frame[1]


@cython.final
cdef class Outbox:
    cdef object plan, timestamp
    cdef dict topics
    cdef list constant_headers
    cdef ColumnsRecord key, value
    cdef tuple headers
    cdef Py_ssize_t route_at, payload_at, partition_at, timestamp_at
    cdef bint empty_as_tombstone
    cdef list remarks  # of the event in hand

    def __cinit__(self, plan):
        outbox = plan.outbox
        self.plan, self.topics, self.timestamp = plan, outbox.topics, outbox.timestamp
        self.constant_headers = plan.headers
        self.key, self.value = ColumnsRecord(outbox.key, plan.width), ColumnsRecord(outbox.value, plan.width)
        self.headers = tuple([ColumnsRecord(each, plan.width) for each in outbox.headers])
        self.route_at, self.payload_at = place_of(outbox.route, plan.width), outbox.value.fields[0].at
        self.partition_at = place_of(outbox.partition, plan.width) if outbox.partition else -1
        self.timestamp_at = place_of(outbox.timestamp, plan.width) if outbox.timestamp else -1
        self.empty_as_tombstone = outbox.empty_as_tombstone

    cdef Py_ssize_t append(self, Cell* row, int64_t now_ms, list out) except -1:
        topic = self.topics.get(bytes_of(row[self.route_at].text)) if row[self.route_at].presence == PRESENT else None
        if topic is None:
            raise BadEvent(NO_TOPIC)
        name, partitions, key_frame, value_frame = topic
        self.remarks = None
        cdef bytes key = self.write(self.key, row, key_frame), value = None, text
        if not (self.empty_as_tombstone and is_empty(row[self.payload_at])):
            value = self.write(self.value, row, value_frame)
        cdef list added = []
        cdef ColumnsRecord header
        for header in self.headers:
            added.append((header.name, self.write(header, row, NO_FRAME)))
        partition = 0 if key is None else partition_of(key, max(partitions, 1))
        if self.partition_at >= 0 and row[self.partition_at].presence == PRESENT:
            partition = stated_partition(bytes_of(row[self.partition_at].text), topic)
        time_ms = 0
        if self.timestamp_at >= 0 and row[self.timestamp_at].presence == PRESENT:
            time_ms = stated_time_ms(self.timestamp, bytes_of(row[self.timestamp_at].text), now_ms)
        if self.remarks is not None:
            added = headers(self.plan, self.remarks, None) + added
        elif self.constant_headers:
            added = self.constant_headers + added
        out.append((name, value, key, partition, None, None, time_ms, added))
        return size_of(key) + size_of(value) + size_of_headers(added)

    cdef inline bytes write(self, ColumnsRecord record, Cell* row, tuple frame):
        cdef bytes text = record.write(row, frame)
        if record.remarks is not None:
            self.remarks = (self.remarks or []) + record.remarks
        return text


cdef Py_ssize_t place_of(field, Py_ssize_t width) except -1:
    if not 0 <= field.at < width:
        raise ValueError(f"{field} is outside the row")
    return field.at


cdef bint is_empty(Cell cell) noexcept:
    if cell.presence != PRESENT:
        return True
    while length(cell.text) and cell.text.at[0] <= b" ":
        cell.text.at += 1
    return not length(cell.text)


cdef inline Py_ssize_t size_of(bytes text) noexcept:
    return 0 if text is None else len(text)


cdef Py_ssize_t size_of_headers(list added) except -1:
    cdef Py_ssize_t size = 0
    cdef tuple header
    for header in added:
        size += len(<str>header[0]) + size_of(header[1]) + 4
    return size


cdef inline uint32_t partition_of(bytes key, uint32_t partitions) noexcept:
    return (murmur2(text_of(key), 0x9747B28CU) & 0x7FFFFFFFU) % partitions
