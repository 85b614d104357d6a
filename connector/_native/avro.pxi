# Part of _native/transcoder.pyx: Avro's primitives.

cdef enum:
    LONG_BYTES_MAX = 10


cdef inline Py_ssize_t zigzag(unsigned char* room, int64_t number) noexcept:
    cdef uint64_t bits = <uint64_t>number << 1 ^ <uint64_t>(number >> 63)
    cdef Py_ssize_t count = 0
    while bits > 0x7F:
        room[count] = bits & 0x7F | 0x80
        bits >>= 7
        count += 1
    room[count] = bits
    return count + 1


cdef inline int put_long(Buffer* out, int64_t number) except -1:
    cdef unsigned char* room = reserve(out, LONG_BYTES_MAX)
    out.size += zigzag(room, number)
    return 0


cdef inline int put_bytes(Buffer* out, Text text) except -1:
    put_long(out, length(text))
    return put_raw(out, text)


cdef inline int put_little_endian(Buffer* out, uint64_t bits, int count) except -1:
    cdef unsigned char* room = reserve(out, count)
    cdef int at
    for at in range(count):
        room[at] = bits >> 8 * at & 0xFF
    out.size += count
    return 0


cdef int close_array(Buffer* out, Py_ssize_t start, Py_ssize_t items) except -1:
    """Puts the count in front of the items that were written from `start` on, and ends the array."""
    cdef unsigned char count[LONG_BYTES_MAX]
    cdef Py_ssize_t width = zigzag(count, items)
    if items:
        reserve(out, width)
        memmove(out.data + start + width, out.data + start, out.size - start)
        memcpy(out.data + start, count, width)
        out.size += width
    return put_long(out, 0)
