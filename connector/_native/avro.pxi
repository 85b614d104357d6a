# Part of _native/transcoder.pyx: a span of input, a growing buffer, and Avro's primitives.

cimport cython

cdef enum:
    LONG_BYTES_MAX = 10
    BUFFER_KEPT_BYTES = 65536

cdef struct Text:
    const unsigned char* at
    const unsigned char* end

cdef struct EventPosition:
    int64_t lsn
    int64_t ordinal
    int64_t now_ms
    int64_t earlier_events

cdef struct Buffer:
    unsigned char* data
    Py_ssize_t size
    Py_ssize_t capacity


cdef inline Py_ssize_t length(Text text) noexcept:
    return text.end - text.at


cdef inline Text text_of(bytes owner) noexcept:
    """The result points into `owner`, so it is valid only while `owner` lives."""
    cdef const unsigned char* start = owner
    return Text(start, start + len(owner))


cdef inline bytes bytes_of(Text text):
    return PyBytes_FromStringAndSize(<const char*>text.at, length(text))


cdef int grow(Buffer* out, Py_ssize_t needed) except -1:
    cdef Py_ssize_t capacity = needed + needed // 2 + 256
    cdef unsigned char* data = <unsigned char*>PyMem_Realloc(out.data, capacity)
    if not data:
        raise MemoryError
    out.data, out.capacity = data, capacity
    return 0


cdef inline unsigned char* reserve(Buffer* out, Py_ssize_t count) except NULL:
    """Returns a pointer to space for `count` more bytes. It is valid until the next call."""
    if out.size + count >= out.capacity:
        grow(out, out.size + count)
    return out.data + out.size


cdef inline void empty(Buffer* out) noexcept:
    out.size = 0
    if out.capacity > BUFFER_KEPT_BYTES:  # otherwise every table would keep a buffer as big as its largest row
        PyMem_Free(out.data)
        out.data, out.capacity = NULL, 0


cdef inline bytes finish(Buffer* out):
    cdef bytes whole = PyBytes_FromStringAndSize(<const char*>out.data, out.size)
    empty(out)
    return whole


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


cdef inline int put_raw(Buffer* out, Text text) except -1:
    memcpy(reserve(out, length(text)), text.at, length(text))
    out.size += length(text)
    return 0


cdef inline int put_bytes(Buffer* out, Text text) except -1:
    put_long(out, length(text))
    return put_raw(out, text)


cdef inline int put_optional_long(Buffer* out, number) except -1:
    put_long(out, number is not None)
    return 0 if number is None else put_long(out, number)


cdef int put_string(Buffer* out, str text) except -1:
    cdef bytes encoded = text.encode()
    return put_bytes(out, text_of(encoded))


def strings(*texts):
    return b"".join([encode('"string"', text) for text in texts])


cdef inline int put_little_endian(Buffer* out, uint64_t bits, int count) except -1:
    cdef unsigned char* room = reserve(out, count)
    cdef int at
    for at in range(count):
        room[at] = bits >> 8 * at & 0xFF
    out.size += count
    return 0


cdef int put_twos_complement(Buffer* out, int64_t number) except -1:
    cdef unsigned char room[8]
    cdef uint64_t magnitude = ~number if number < 0 else number
    cdef int at, count = 1
    while count < 8 and magnitude >> 8 * count - 1:
        count += 1
    for at in range(count):
        room[at] = <uint64_t>number >> 8 * (count - 1 - at) & 0xFF
    return put_bytes(out, Text(&room[0], &room[count]))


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
