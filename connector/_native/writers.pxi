# Part of _native/transcoder.pyx: writes a single value in each notation.
# The encoders in events/encodings are its specification.

from libc.math cimport fabs, isinf, isnan, ldexp, signbit
from libc.stdlib cimport atoi, strtod, strtof

cdef extern from "Python.h":
    char* PyOS_double_to_string(double number, char code, int precision, int flags, int* kind) except NULL

cdef enum Notation:
    AVRO, JSON, CONNECT_JSON, JAVA_TEXT

cdef enum:
    DIGITS_MAX = 32  # of a long, or of a float in its shortest spelling

cdef double SMALLEST_NORMAL = 1e-300  # or a little more
cdef double SMALLEST_NORMAL_SINGLE = 1e-37


cdef inline int put_integer(Buffer* out, int notation, int64_t number) except -1:
    if notation == AVRO:
        return put_long(out, number)
    if number < 0:
        put_byte(out, b"-")
    return put_digits(out, ~<uint64_t>number + 1 if number < 0 else <uint64_t>number)


cdef inline int put_digits(Buffer* out, uint64_t number) except -1:
    cdef unsigned char room[DIGITS_MAX]
    return put_raw(out, Text(digits_before(&room[DIGITS_MAX], number), &room[DIGITS_MAX]))


cdef inline unsigned char* digits_before(unsigned char* at, uint64_t number) noexcept:
    """Writes up to 20 digits that end just before `at`, and returns where they begin."""
    while True:
        at -= 1
        at[0] = 48 + number % 10
        number //= 10
        if not number:
            return at


cdef inline int put_boolean(Buffer* out, int notation, bint truth) except -1:
    if notation == AVRO:
        return put_byte(out, truth)
    return put_raw(out, literal("true") if truth else literal("false"))


cdef inline int put_text(Buffer* out, int notation, Text text) except -1:
    """The text must be UTF-8."""
    if notation == AVRO:
        return put_bytes(out, text)
    return put_raw(out, text) if notation == JAVA_TEXT else put_quoted(out, text, notation == CONNECT_JSON)


cdef int put_binary(Buffer* out, int notation, Text data) except -1:
    cdef const char* letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
    cdef uint32_t three
    cdef Py_ssize_t count, at
    cdef unsigned char* room
    if notation == AVRO:
        return put_bytes(out, data)
    if notation != JAVA_TEXT:
        put_byte(out, b'"')
    while count := min(length(data), 3):
        three = data.at[0] << 16 | (data.at[1] << 8 if count > 1 else 0) | (data.at[2] if count > 2 else 0)
        room = reserve(out, 4)
        for at in range(4):
            room[at] = letters[three >> 18 - 6 * at & 63] if at <= count else ord("=")
        out.size += 4
        data.at += count
    return 0 if notation == JAVA_TEXT else put_byte(out, b'"')


cdef int put_twos_complement(Buffer* out, int notation, int64_t number) except -1:
    cdef unsigned char room[8]
    cdef uint64_t magnitude = ~number if number < 0 else number
    cdef int at, count = 1
    while count < 8 and magnitude >> 8 * count - 1:
        count += 1
    for at in range(count):
        room[at] = <uint64_t>number >> 8 * (count - 1 - at) & 0xFF
    return put_binary(out, notation, Text(&room[0], &room[count]))


cdef int put_java_decimal(Buffer* out, bint negative, Text unscaled, Py_ssize_t scale) except -1:
    """`unscaled` has the digits, without any zero in front."""
    if not length(unscaled):
        unscaled, negative = literal("0"), False
    cdef Py_ssize_t exponent = length(unscaled) - 1 - scale
    if negative:
        put_byte(out, b"-")
    if exponent >= -6:
        return put_with_point(out, unscaled, exponent)
    put_with_point(out, unscaled, 0)
    put_byte(out, b"E")
    return put_integer(out, JSON, exponent)


cdef int put_with_point(Buffer* out, Text digits, Py_ssize_t exponent) except -1:
    """The first digit counts ten to the power of `exponent`. A whole number gets no point."""
    cdef Py_ssize_t whole = min(max(exponent + 1, 0), length(digits))
    put_raw(out, Text(digits.at, digits.at + whole))
    for _ in range(exponent + 1 - whole if exponent >= 0 else 1):
        put_byte(out, b"0")
    if whole < length(digits):
        put_byte(out, b".")
        for _ in range(-exponent - 1):
            put_byte(out, b"0")
        put_raw(out, Text(digits.at + whole, digits.end))
    return 0


cdef int put_float(Buffer* out, int notation, double number, bint single) except -1:
    cdef float narrow = <float>number
    cdef uint32_t narrow_bits
    cdef uint64_t bits
    if notation == AVRO and single:
        memcpy(&narrow_bits, &narrow, 4)
        return put_little_endian(out, narrow_bits, 4)
    if notation == AVRO:
        memcpy(&bits, &number, 8)
        return put_little_endian(out, bits, 8)
    if isnan(number):
        return put_text(out, notation, literal("NaN"))
    if isinf(number):
        return put_text(out, notation, literal("Infinity") if number > 0 else literal("-Infinity"))
    if signbit(number):
        put_byte(out, b"-")
    if number == 0:
        return put_raw(out, literal("0.0"))
    cdef char* shortest = shortest_single(fabs(number)) if single else shortest_double(fabs(number))
    try:
        return put_java_float(out, shortest)
    finally:
        PyMem_Free(shortest)


cdef char* shortest_double(double number) except NULL:
    cdef char* text = PyOS_double_to_string(number, b"r", 0, 0, NULL)
    if number >= SMALLEST_NORMAL or text[1] == b".":
        return text
    PyMem_Free(text)
    return PyOS_double_to_string(number, b"e", 1, 0, NULL)


cdef char* shortest_single(double number) except NULL:
    """If up to six digits give a normal float, then so do its first six, with zeros at their end."""
    cdef int places = 5 if number >= SMALLEST_NORMAL_SINGLE else 1
    cdef char* text
    while True:
        text = PyOS_double_to_string(number, b"e", places, 0, NULL)
        if places == 8 or strtof(text, NULL) == <float>number:
            return text
        PyMem_Free(text)
        places += 1


cdef int put_java_float(Buffer* out, const char* text) except -1:
    """`text` is Python's spelling of a positive number."""
    cdef unsigned char digits[DIGITS_MAX]
    cdef Py_ssize_t count = 0, exponent = -1
    cdef bint is_past_point = False
    while text[0] and text[0] != b"e":
        if text[0] == b".":
            is_past_point = True
        elif count or text[0] != b"0":
            digits[count] = text[0]
            count += 1
            exponent += not is_past_point
        else:
            exponent -= is_past_point
        text += 1
    if text[0]:
        exponent += atoi(text + 1)
    while digits[count - 1] == b"0":
        count -= 1
    cdef bint is_plain = -3 <= exponent < 7
    cdef Py_ssize_t shown = exponent if is_plain else 0
    put_with_point(out, Text(&digits[0], &digits[count]), shown)
    if count <= shown + 1:
        put_raw(out, literal(".0"))
    if is_plain:
        return 0
    put_byte(out, b"E")
    return put_integer(out, JSON, exponent)


cdef inline int open_list(Buffer* out, int notation) except -1:
    return 0 if notation == AVRO else put_byte(out, b"[")


cdef inline int separate_items(Buffer* out, int notation) except -1:
    if notation == AVRO:
        return 0
    return put_raw(out, literal(", ")) if notation == JAVA_TEXT else put_byte(out, b",")


cdef inline int close_list(Buffer* out, int notation, Py_ssize_t start, Py_ssize_t items) except -1:
    return close_array(out, start, items) if notation == AVRO else put_byte(out, b"]")


cdef inline int put_null_item(Buffer* out, int notation) except -1:
    return put_byte(out, 0) if notation == AVRO else put_raw(out, literal("null"))
