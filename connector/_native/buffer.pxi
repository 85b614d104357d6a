# Part of _native/transcoder.pyx: a span of input, and a growing buffer.

cimport cython

cdef enum:
    BUFFER_KEPT_BYTES = 65536

cdef struct Text:
    const unsigned char* at
    const unsigned char* end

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


cdef inline int put_raw(Buffer* out, Text text) except -1:
    cdef Py_ssize_t count = length(text)
    cdef unsigned char* room = reserve(out, count)
    # Most texts are short, and a copy of a fixed size needs no call. Two that overlap cover the sizes between.
    if count > 16:
        memcpy(room, text.at, count)
    elif count >= 8:
        memcpy(room, text.at, 8)
        memcpy(room + count - 8, text.end - 8, 8)
    elif count >= 4:
        memcpy(room, text.at, 4)
        memcpy(room + count - 4, text.end - 4, 4)
    elif count:
        room[0], room[count >> 1], room[count - 1] = text.at[0], text.at[count >> 1], text.at[count - 1]
    out.size += count
    return 0


cdef inline int put_byte(Buffer* out, unsigned char byte) except -1:
    reserve(out, 1)[0] = byte
    out.size += 1
    return 0


cdef inline Text literal(const char* word) noexcept:
    return Text(<const unsigned char*>word, <const unsigned char*>word + strlen(word))


cdef inline Text written(Buffer* out) noexcept:
    return Text(out.data, out.data + out.size)
