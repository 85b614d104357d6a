# Part of _native/transcoder.pyx: reads PostgreSQL's text for one value, and hands it to writers.pxi.
# events/pg_text.py is its specification.

cdef extern from *:
    ctypedef unsigned long long uint128_t "__uint128_t"
    int leading_zeros "__builtin_clzll"(unsigned long long bits)

cdef enum Kind:
    BOOLEAN, INT, LONG, FLOAT, DOUBLE, DECIMAL, MONEY, DATE, TIME, TIMESTAMP, TIMESTAMPTZ
    BYTES, STRING, VECTOR, ARRAY, MASK, ZONED, CONVERTED, ALWAYS_NULL, NUMBER, ISO, EMBEDDED, EXPANDED

cdef enum Outcome:
    EXACT, APPROXIMATE, UNREADABLE, NO_VALUE

cdef enum:
    FIRST_DAY = -719162
    LAST_DAY = 2932896
    FIRST_YEAR_BC = 4714
    DIMENSIONS_MAX = 6
    FLOAT_TEXT_MAX = 40
    LONG_DIGITS = 18  # this many decimal digits always fit in a long

cdef int64_t DAY_US = 86_400_000_000


@cython.final
cdef class Codec:
    """A writer of events/program.py, with its codec."""

    cdef int kind, precision, scale, notation
    cdef bint is_count, keeps_dimensions, decimals_are_numbers
    cdef unsigned char delimiter
    cdef int64_t unit_us
    cdef object inner_hash, outer_hash  # of a mask: HMAC's two, as they stand after their keys
    cdef Codec element
    cdef object conversion, encode
    cdef Buffer scratch

    def __cinit__(self, writer):
        codec = writer.codec
        self.kind, self.precision, self.scale = codec.kind, codec.precision, codec.scale
        self.is_count, self.keeps_dimensions = codec.is_count, codec.keeps_dimensions
        self.delimiter = ord(codec.delimiter)
        self.unit_us = max(codec.unit_us, 1)
        if self.kind == MASK:
            key = (sha256(codec.secret).digest() if len(codec.secret) > 64 else codec.secret).ljust(64, b"\0")
            self.inner_hash = sha256(bytes([byte ^ 0x36 for byte in key]))
            self.outer_hash = sha256(bytes([byte ^ 0x5C for byte in key]))
        self.conversion = codec.conversion
        self.notation, self.decimals_are_numbers = writer.notation, writer.decimals_are_numbers
        self.encode = writer.encode
        if self.kind in (ARRAY, VECTOR):
            self.element = Codec(writer.element)

    def __dealloc__(self):
        PyMem_Free(self.scratch.data)


cdef inline int write_nullable(Buffer* out, Codec codec, Text text) except -1:
    cdef Py_ssize_t start = out.size
    if codec.notation == AVRO:
        put_long(out, 1)
    cdef int outcome = write_value(out, codec, text)
    if outcome != NO_VALUE:
        return outcome
    out.size = start
    put_null_item(out, codec.notation)
    return APPROXIMATE


cdef inline int write_value(Buffer* out, Codec codec, Text text) except -1:
    cdef Py_ssize_t start = out.size
    cdef int outcome = UNREADABLE if codec.kind == CONVERTED else write_by_kind(out, codec, text)
    if outcome == EXACT or codec.conversion is None:
        return outcome
    out.size = start
    return write_converted(out, codec, text)


cdef int write_converted(Buffer* out, Codec codec, Text text) except -1:
    value = converted_bytes(codec.conversion, codec.encode, bytes_of(text))
    if value is None or value.datum is None:
        return UNREADABLE if value is None else NO_VALUE
    cdef bytes encoded = value.datum
    put_raw(out, text_of(encoded))
    return EXACT if value.exact else APPROXIMATE


cdef int write_by_kind(Buffer* out, Codec codec, Text text) except -1:
    cdef int64_t number
    cdef bytes replaced
    cdef int notation = codec.notation
    if codec.kind == STRING:
        if is_utf8(text):
            put_text(out, notation, text)
            return EXACT
        replaced = bytes_of(text).decode(errors="replace").encode()
        put_text(out, notation, text_of(replaced))
        return APPROXIMATE
    if codec.is_count:
        return write_count(out, codec, text)
    if codec.kind == DECIMAL:
        return NO_VALUE if equals(text, b"NaN", 3) else write_decimal(out, codec, text)
    if codec.kind == MONEY:
        return put_unscaled(out, codec, number) if read_money(text, &number) else UNREADABLE
    if codec.kind == DATE:
        return put_clamped(out, notation, number, FIRST_DAY, LAST_DAY) if read_date(text, &number) else UNREADABLE
    if codec.kind == TIME:
        return put_clamped(out, notation, number, 0, DAY_US - 1) if read_time(text, &number) else UNREADABLE
    if codec.kind == TIMESTAMP or codec.kind == TIMESTAMPTZ:
        if not (read_infinite(text, &number) or read_timestamp(codec, text, &number)):
            return UNREADABLE
        return put_timestamp(out, notation, number, codec.unit_us)
    if codec.kind == ZONED:
        return write_zoned(out, codec, text)
    if codec.kind == ISO:
        return write_iso(out, notation, text)
    if codec.kind == EMBEDDED:
        if not (is_utf8(text) and is_json(text, EMBEDDED_DEPTH_MAX)) or is_json_null(text):
            return NO_VALUE
        put_raw(out, text)
        return EXACT
    if codec.kind == EXPANDED:
        return EXACT if is_utf8(text) and put_expanded(out, &codec.scratch, text) else UNREADABLE
    if codec.kind == MASK:
        return write_masked(out, codec, text)
    if codec.kind == VECTOR:
        return write_vector(out, codec.element, text)
    if codec.kind == ARRAY:
        return write_array(out, codec, text)
    return write_plain(out, codec, text)


cdef int write_masked(Buffer* out, Codec codec, Text text) except -1:
    """`hmac.digest` would run Python and set the key up again for each value."""
    inner, outer = codec.inner_hash.copy(), codec.outer_hash.copy()
    inner.update(bytes_of(text))
    outer.update(inner.digest())
    cdef bytes digest = (<str>outer.hexdigest()).encode()
    put_text(out, codec.notation, text_of(digest))
    return EXACT


cdef int write_count(Buffer* out, Codec codec, Text text) except -1:
    cdef int64_t number
    cdef bint readable
    cdef int outcome = EXACT
    if codec.kind == MONEY:
        readable = read_money(text, &number)
    elif codec.kind == DATE:
        readable = read_date(text, &number)
    elif codec.kind == TIME:
        readable = read_time(text, &number)
    else:
        readable = read_infinite(text, &number)
        if not readable:
            readable = read_timestamp(codec, text, &number)
            outcome = APPROXIMATE if number == INT64_MAX else EXACT
    if not readable:
        return UNREADABLE
    put_integer(out, codec.notation, number)
    return outcome


cdef int write_plain(Buffer* out, Codec codec, Text text) except -1:
    cdef int64_t number
    if codec.kind == LONG or codec.kind == INT:
        if not read_integer(text, &number) or codec.kind == INT and not INT32_MIN <= number <= INT32_MAX:
            return UNREADABLE
        put_integer(out, codec.notation, number)
        return EXACT
    if codec.kind == BOOLEAN:
        if length(text) != 1 or text.at[0] not in b"tf":
            return UNREADABLE
        put_boolean(out, codec.notation, text.at[0] == b"t")
        return EXACT
    if codec.kind == BYTES:
        return write_hex(out, codec, text)
    if codec.kind == NUMBER:
        return write_number(out, codec.notation, text)
    return write_float(out, codec.notation, text, codec.kind == FLOAT)


cdef inline int put_clamped(Buffer* out, int notation, int64_t number, int64_t low, int64_t high) except -1:
    put_integer(out, notation, min(max(number, low), high))
    return EXACT if low <= number <= high else APPROXIMATE


cdef inline int put_timestamp(Buffer* out, int notation, int64_t micros, int64_t unit_us) except -1:
    cdef int64_t first = FIRST_DAY * DAY_US
    cdef int64_t since_first = min(max(micros, first), (LAST_DAY + 1) * DAY_US - 1) - first  # so it rounds down
    cdef int64_t units = first + since_first if unit_us == 1 else first // unit_us + since_first // unit_us
    put_integer(out, notation, units)
    return EXACT if units * unit_us == micros else APPROXIMATE


# Scanning


cdef inline bint equals(Text text, const char* word, Py_ssize_t count) noexcept:
    return length(text) == count and memcmp(text.at, word, count) == 0


cdef inline bint skip(Text* text, unsigned char expected) noexcept:
    if text.at < text.end and text.at[0] == expected:
        text.at += 1
        return True
    return False


cdef inline bint at_digit(Text text) noexcept:
    return text.at < text.end and 48 <= text.at[0] <= 57


cdef inline Py_ssize_t digits(Text* text, uint64_t* number) noexcept:
    """Appends a run of digits to `number`, and counts them. Past 19 digits the number is meaningless."""
    cdef const unsigned char* start = text.at
    while at_digit(text[0]):
        number[0] = number[0] * 10 + (text.at[0] - 48)
        text.at += 1
    return text.at - start


cdef bint is_utf8(Text text) noexcept:
    cdef uint64_t eight
    cdef unsigned char lead, low, high
    cdef Py_ssize_t following
    while text.at < text.end:
        if length(text) >= 8:
            memcpy(&eight, text.at, 8)
            if not eight & 0x8080808080808080ULL:
                text.at += 8
                continue
        lead = text.at[0]
        text.at += 1
        if lead < 0x80:
            continue
        following = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
        if not 0xC2 <= lead <= 0xF4 or length(text) < following:
            return False
        # These bounds rule out overlong forms, surrogates, and what lies past U+10FFFF.
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        for _ in range(following):
            if not low <= text.at[0] <= high:
                return False
            low, high = 0x80, 0xBF
            text.at += 1
    return True


# Numbers


cdef inline bint signed_long(bint negative, uint64_t magnitude, Py_ssize_t count, int64_t* number) noexcept:
    number[0] = <int64_t>(~magnitude + 1 if negative else magnitude)
    return 1 <= count <= LONG_DIGITS + 1 and magnitude <= <uint64_t>INT64_MAX + negative


cdef bint read_integer(Text text, int64_t* number) noexcept:
    cdef uint64_t magnitude = 0
    cdef bint negative = skip(&text, b"-")
    cdef Py_ssize_t count = digits(&text, &magnitude)
    return not length(text) and signed_long(negative, magnitude, count, number)


cdef bint read_money(Text text, int64_t* number) noexcept:
    cdef uint64_t magnitude = 0
    cdef bint negative = skip(&text, b"-")
    if not skip(&text, b"$") or skip(&text, b"."):
        return False
    cdef Py_ssize_t count = digits(&text, &magnitude)
    while skip(&text, b","):
        count += digits(&text, &magnitude)
    if not skip(&text, b".") or digits(&text, &magnitude) != 2 or length(text):
        return False
    return signed_long(negative, magnitude, count + 2, number)


cdef bint is_finite_float(Text text) noexcept:
    cdef uint64_t unused = 0
    skip(&text, b"-")
    if not digits(&text, &unused) or skip(&text, b".") and not digits(&text, &unused):
        return False
    if skip(&text, b"e") and not ((skip(&text, b"+") or skip(&text, b"-")) and 1 <= digits(&text, &unused) <= 3):
        return False
    return not length(text)


cdef inline bint is_special_float(Text text) noexcept:
    return equals(text, b"NaN", 3) or equals(text, b"Infinity", 8) or equals(text, b"-Infinity", 9)


cdef bint read_plain_double(Text text, double* number) noexcept:
    """For up to 19 digits without an exponent, for which `strtod` takes as long as several other columns."""
    cdef uint64_t magnitude = 0, divisor = 1
    cdef bint negative = skip(&text, b"-")
    cdef Py_ssize_t whole = digits(&text, &magnitude)
    cdef Py_ssize_t places = digits(&text, &magnitude) if skip(&text, b".") else 0
    if not whole or length(text) or whole + places > LONG_DIGITS + 1 or not magnitude or (text.end - 1)[0] == b".":
        return False
    for _ in range(places):
        divisor *= 10
    # The quotient gets 63 or 64 bits, and its last is set if anything remains. So the conversion rounds it rightly.
    cdef int shift = 63 + leading_zeros(magnitude) - leading_zeros(divisor)
    cdef uint128_t dividend = <uint128_t>magnitude << shift
    cdef uint64_t quotient = <uint64_t>(dividend // divisor)
    quotient |= <uint128_t>quotient * divisor != dividend
    number[0] = ldexp(-<double>quotient if negative else <double>quotient, -shift)
    return True


cdef int write_float(Buffer* out, int notation, Text text, bint single) except -1:
    cdef char terminated[FLOAT_TEXT_MAX + 1]
    cdef char* stop
    cdef double number
    if not single and read_plain_double(text, &number):
        put_float(out, notation, number, False)
        return EXACT
    cdef bint finite = length(text) <= FLOAT_TEXT_MAX and is_finite_float(text)
    if not (finite or is_special_float(text)):
        return UNREADABLE
    memcpy(terminated, text.at, length(text))
    terminated[length(text)] = 0
    number = strtof(terminated, &stop) if single else strtod(terminated, &stop)
    # It stops short if something in this process chose a locale with a decimal comma.
    if stop[0] or finite and isinf(number):
        return UNREADABLE
    put_float(out, notation, number, single)
    return EXACT


cdef int write_number(Buffer* out, int notation, Text text) except -1:
    if is_special_float(text):
        put_text(out, notation, text)
    elif is_finite_float(text) and is_json(text, 0):
        put_raw(out, literal("-0.0") if equals(text, b"-0", 2) else text)
    else:
        return UNREADABLE
    return EXACT


cdef int put_unscaled(Buffer* out, Codec codec, int64_t number) except -1:
    if not codec.decimals_are_numbers:
        put_twos_complement(out, codec.notation, number)
        return EXACT
    codec.scratch.size = 0
    put_integer(&codec.scratch, JSON, number)
    cdef Text unscaled = written(&codec.scratch)
    cdef bint negative = skip(&unscaled, b"-")
    put_java_decimal(out, negative, unscaled, codec.scale)
    return EXACT


cdef int write_decimal(Buffer* out, Codec codec, Text text) except -1:
    cdef uint64_t magnitude = 0
    cdef Py_ssize_t fraction = 0
    cdef bint negative = skip(&text, b"-")
    if not at_digit(text):
        return UNREADABLE
    while skip(&text, b"0"):
        pass
    cdef Text significant = text
    cdef Py_ssize_t whole = digits(&text, &magnitude)
    if skip(&text, b"."):
        fraction = digits(&text, &magnitude)
        if not fraction:
            return UNREADABLE
    if length(text) or fraction > codec.scale or whole + codec.scale > codec.precision:
        return UNREADABLE
    if whole + codec.scale <= LONG_DIGITS:
        for _ in range(codec.scale - fraction):
            magnitude *= 10
        return put_unscaled(out, codec, -<int64_t>magnitude if negative else <int64_t>magnitude)
    cdef bytes unscaled = (bytes_of(significant).replace(b".", b"") + b"0" * (codec.scale - fraction)).lstrip(b"0")
    if codec.decimals_are_numbers:
        put_java_decimal(out, negative, text_of(unscaled), codec.scale)
        return EXACT
    large = -int(b"0" + unscaled) if negative else int(b"0" + unscaled)
    cdef bytes packed = large.to_bytes((~large if large < 0 else large).bit_length() // 8 + 1, signed=True)
    put_binary(out, codec.notation, text_of(packed))
    return EXACT


cdef inline int nibble(unsigned char digit) noexcept:
    return digit - 48 if 48 <= digit <= 57 else digit - 87 if 97 <= digit <= 102 else 256


cdef int write_hex(Buffer* out, Codec codec, Text text) except -1:
    if not (skip(&text, b"\\") and skip(&text, b"x")) or length(text) % 2:
        return UNREADABLE
    cdef Py_ssize_t at, count = length(text) // 2
    cdef int byte
    if codec.notation == AVRO:
        put_long(out, count)
    cdef unsigned char* room = reserve(out if codec.notation == AVRO else &codec.scratch, count)
    for at in range(count):
        byte = nibble(text.at[2 * at]) << 4 | nibble(text.at[2 * at + 1])
        if byte > 255:
            return UNREADABLE
        room[at] = byte
    if codec.notation == AVRO:
        out.size += count
    else:
        put_binary(out, codec.notation, Text(room, room + count))
        empty(&codec.scratch)
    return EXACT


# Dates and times


cdef inline bint read_infinite(Text text, int64_t* number) noexcept:
    number[0] = INT64_MIN if skip(&text, b"-") else INT64_MAX
    return equals(text, b"infinity", 8)


cdef inline bint cut_era(Text* text) noexcept:
    if length(text[0]) >= 3 and memcmp(text.end - 3, b" BC", 3) == 0:
        text.end -= 3
        return True
    return False


cdef bint scan_days(Text* text, bint before_christ, int64_t* days) noexcept:
    cdef uint64_t written_year = 0, month = 0, day = 0
    if not (
        4 <= digits(text, &written_year) <= 7
        and skip(text, b"-") and digits(text, &month) == 2
        and skip(text, b"-") and digits(text, &day) == 2
        and written_year >= 1 and 1 <= month <= 12 and 1 <= day <= 31
        and not (before_christ and written_year > FIRST_YEAR_BC)
    ):
        return False
    # Twelve cycles of 400 years keep the year positive, where C divides as Python does.
    cdef int64_t year = (1 - <int64_t>written_year if before_christ else <int64_t>written_year) + 4800
    year, month = (year, month - 3) if month > 2 else (year - 1, month + 9)
    days[0] = year * 365 + year // 4 - year // 100 + year // 400 + <int64_t>((153 * month + 2) // 5 + day)
    days[0] -= 719_469 + 12 * 146_097
    return True


cdef bint scan_micros(Text* text, int64_t* micros) noexcept:
    cdef uint64_t hours = 0, minutes = 0, seconds = 0, fraction = 0
    cdef Py_ssize_t places
    if not (
        digits(text, &hours) == 2
        and skip(text, b":") and digits(text, &minutes) == 2 and minutes < 60
        and skip(text, b":") and digits(text, &seconds) == 2 and seconds < 60
    ):
        return False
    if skip(text, b"."):
        places = digits(text, &fraction)
        if not 1 <= places <= 6:
            return False
        for _ in range(6 - places):
            fraction *= 10
    micros[0] = ((hours * 60 + minutes) * 60 + seconds) * 1_000_000 + fraction
    return micros[0] <= DAY_US


cdef bint read_date(Text text, int64_t* days) noexcept:
    if read_infinite(text, days):
        return True
    cdef bint before_christ = cut_era(&text)
    return scan_days(&text, before_christ, days) and not length(text)


cdef bint read_time(Text text, int64_t* micros) noexcept:
    return scan_micros(&text, micros) and not length(text)


cdef bint read_timestamp(Codec codec, Text text, int64_t* micros) noexcept:
    """A timestamp whose microseconds overflow a long comes out as the largest long."""
    cdef int64_t days, of_day
    cdef bint before_christ = cut_era(&text)
    if not (scan_days(&text, before_christ, &days) and skip(&text, b" ") and scan_micros(&text, &of_day)):
        return False
    micros[0] = INT64_MAX if days > (INT64_MAX - of_day) // DAY_US else days * DAY_US + of_day
    return equals(text, b"+00", 3) if codec.kind != TIMESTAMP else not length(text)


cdef int write_zoned(Buffer* out, Codec codec, Text text) except -1:
    """Only for the years 1 to 9999, in which the text has its parts at fixed places."""
    cdef int64_t micros
    if not read_timestamp(codec, text, &micros) or text.at[4] != b"-" or (text.end - 1)[0] != b"0":
        return UNREADABLE
    cdef Py_ssize_t given = length(text) - 3, size = 19 + (codec.precision + 1 if codec.precision else 0)
    if given > size or size >= DIGITS_MAX:
        return UNREADABLE
    cdef unsigned char room[DIGITS_MAX]
    memset(room, 48, size)
    memcpy(room, text.at, given)
    room[10], room[19], room[size] = b"T", b".", b"Z"
    put_text(out, codec.notation, Text(&room[0], &room[size + 1]))
    return EXACT


cdef int write_iso(Buffer* out, int notation, Text text) except -1:
    """Only for the years 1 to 9999, in which PostgreSQL's text is nearly that of ISO 8601."""
    cdef unsigned char room[35]
    cdef uint64_t year = 0
    cdef Text rest = text
    cdef Py_ssize_t at, size = length(text)
    if not (10 <= size <= 35 and digits(&rest, &year) == 4 and skip(&rest, b"-")):
        return UNREADABLE
    for at in range(size):
        if text.at[at] not in b"0123456789- :.+":
            return UNREADABLE
        room[at] = ord("T") if text.at[at] == b" " else text.at[at]
    if memcmp(text.end - 3, b"+00", 3) == 0:
        size -= 2
        room[size - 1] = b"Z"
    put_text(out, notation, Text(&room[0], &room[size]))
    return EXACT


# Collections


cdef int write_vector(Buffer* out, Codec element, Text text) except -1:
    cdef Py_ssize_t start = out.size, items = 0
    cdef Text item
    if not skip(&text, b"[") or not length(text) or (text.end - 1)[0] != b"]":
        return UNREADABLE
    text.end -= 1
    open_list(out, element.notation)
    while not items or skip(&text, b","):
        if items:
            separate_items(out, element.notation)
        item.at = text.at
        while text.at < text.end and text.at[0] != b",":
            text.at += 1
        item.end = text.at
        if write_plain(out, element, item) == UNREADABLE:
            return UNREADABLE
        items += 1
    close_list(out, element.notation, start, items)
    return EXACT


cdef int write_array(Buffer* out, Codec codec, Text text) except -1:
    cdef Py_ssize_t start = out.size, items = 0, depth = 0
    cdef int outcome = EXACT
    if skip(&text, b"["):
        outcome = APPROXIMATE
        while text.at < text.end and text.at[0] != b"=":
            text.at += 1
        skip(&text, b"=")
    if not length(text) or text.at[0] != b"{":
        return UNREADABLE
    open_list(out, codec.notation)
    while items or not equals(text, b"{}", 2):
        if items:
            separate_items(out, codec.notation)
        while skip(&text, b"{"):
            depth += 1
            if depth > 1 and codec.keeps_dimensions:
                put_byte(out, b"[")
        if depth > DIMENSIONS_MAX:
            return UNREADABLE
        if depth > 1 and not codec.keeps_dimensions:
            outcome = APPROXIMATE
        outcome = max(outcome, write_element(out, codec, &text))
        if outcome == UNREADABLE:
            return UNREADABLE
        items += 1
        while skip(&text, b"}"):
            depth -= 1
            if depth > 0 and codec.keeps_dimensions:
                put_byte(out, b"]")
        if depth == 0 and not length(text):
            break
        if depth <= 0 or not skip(&text, codec.delimiter):
            return UNREADABLE
    close_list(out, codec.notation, start, items)
    return outcome


cdef int write_element(Buffer* out, Codec codec, Text* text) except -1:
    cdef Text element = text[0]
    cdef unsigned char* room
    cdef int outcome
    if not skip(text, b'"'):
        while text.at < text.end and text.at[0] not in b'{}"\\' and text.at[0] != codec.delimiter:
            text.at += 1
        element.end = text.at
        if equals(element, b"NULL", 4):
            put_null_item(out, codec.notation)
            return EXACT
        return write_nullable(out, codec.element, element) if length(element) else UNREADABLE
    element.at = room = reserve(&codec.scratch, length(text[0]))
    while not skip(text, b'"'):
        skip(text, b"\\")
        if not length(text[0]):
            return UNREADABLE
        room[0] = text.at[0]
        room += 1
        text.at += 1
    element.end = room
    outcome = write_nullable(out, codec.element, element)
    if length(text[0]) <= DIMENSIONS_MAX:  # the array ends here
        empty(&codec.scratch)
    return outcome
