# Part of _native/transcoder.pyx: what follows the rows in Debezium's envelope.
# `around_rows` in events/envelopes/debezium/envelope.py is its specification.


@cython.final
cdef class DebeziumEnvelope:
    cdef object plan
    cdef bytes source_head, database, table
    cdef bint tombstones
    cdef list headers
    cdef Py_ssize_t header_bytes

    def __cinit__(self, plan):
        self.plan, envelope = plan, plan.value.debezium
        self.source_head, self.database, self.table = strings(*envelope.source), strings(plan.database), strings(*plan.table)
        self.tombstones, self.headers, self.header_bytes = envelope.tombstones, envelope.headers, header_bytes(envelope.headers)

    cdef int write_rest(self, Buffer* out, unsigned char op, tuple transaction, EventPosition position) except -1:
        xid, committed_us, _, _, previous_lsn, origin, orders = transaction
        cdef int64_t ts_us = committed_us
        put_raw(out, text_of(self.source_head))
        put_long(out, ts_us // 1000)
        put_raw(out, text_of(b"\0\x16incremental" if op == b"r" else b"\0\x0afalse"))
        put_raw(out, text_of(self.database))
        put_sequence(out, previous_lsn, position.lsn)
        put_present_long(out, ts_us)
        put_present_long(out, ts_us * 1000)
        put_raw(out, text_of(self.table))
        put_optional_long(out, xid)
        put_present_long(out, position.lsn) if position.lsn else put_long(out, 0)
        put_long(out, 0)  # xmin
        put_long(out, origin is not None)
        if origin is not None:
            put_string(out, origin[0])
        put_optional_long(out, None if origin is None else origin[1])
        put_long(out, orders is not None)
        if orders is not None:
            put_string(out, f"{xid}:{position.lsn}")
            put_long(out, orders[0] + position.earlier_events + 1)
            put_long(out, orders[1] + position.earlier_events + 1)
        put_bytes(out, Text(&op, &op + 1))
        put_present_long(out, position.now_ms)
        put_present_long(out, position.now_ms * 1000)
        return put_present_long(out, position.now_ms * 1_000_000)


cdef inline int put_present_long(Buffer* out, int64_t number) except -1:
    put_long(out, 1)
    return put_long(out, number)


cdef int put_sequence(Buffer* out, uint64_t previous_lsn, uint64_t lsn) except -1:
    """Writes `source.sequence`. The text is built backwards, since division gives the last digit first."""
    cdef unsigned char room[48]
    cdef unsigned char* end = &room[47]
    end[0] = b"]"
    cdef unsigned char* at = quoted_before(end, lsn) - 1
    at[0] = b","
    at = quoted_before(at, previous_lsn) - 1
    at[0] = b"["
    put_long(out, 1)
    return put_bytes(out, Text(at, end + 1))


cdef inline unsigned char* quoted_before(unsigned char* at, uint64_t number) noexcept:
    if not number:
        memcpy(at - 4, b"null", 4)
        return at - 4
    at -= 1
    at[0] = b'"'
    while number:
        at -= 1
        at[0] = 48 + number % 10
        number //= 10
    (at - 1)[0] = b'"'
    return at - 1
