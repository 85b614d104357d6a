# Part of _native/transcoder.pyx: writes an ordinary JSON object as events/expanded_json.py and Connect's JSON do.
# At anything unusual it gives up, and the conversion in Python takes the whole document.
#
# Each value also adds its type to `shape`, as text. An array is ordinary if all its items have the same one.

cdef enum:
    EXPANDED_DEPTH_MAX = 32
    MEMBERS_MAX = 64

cdef enum Expansion:
    GIVEN_UP, WRITTEN, VANISHED


cdef bint put_expanded(Buffer* out, Buffer* shape, Text text) except -1:
    shape.size = 0
    cdef bint is_done = length(text) > 0 and text.at[0] == b"{" and expand(out, shape, &text, EXPANDED_DEPTH_MAX) == WRITTEN
    empty(shape)
    return is_done


cdef int expand(Buffer* out, Buffer* shape, Text* text, int depth_left) except -1:
    if not (length(text[0]) and depth_left):
        return GIVEN_UP
    cdef Text part = text[0]
    if skip(text, b"{"):
        return expand_object(out, shape, text, depth_left - 1)
    if skip(text, b"["):
        return expand_array(out, shape, text, depth_left - 1)
    if skip_word(text, "null"):
        return VANISHED
    if skip_word(text, "true") or skip_word(text, "false"):
        put_byte(shape, b"b")
    elif part.at[0] != b'"':
        return expand_number(out, shape, text)
    elif skip_plain_string(text):
        put_byte(shape, b"s")
    else:
        return GIVEN_UP
    put_raw(out, Text(part.at, text.at))
    return WRITTEN


cdef bint skip_plain_string(Text* text) noexcept:
    """One that Java's writer would spell in the same way."""
    cdef unsigned char byte
    if not skip(text, b'"'):
        return False
    while text.at < text.end:
        byte = text.at[0]
        text.at += 1
        if byte == b'"' or byte < 0x20 or byte > 0xEF:
            return byte == b'"'
        if byte == b"\\":
            if not length(text[0]) or text.at[0] not in b'"\\bfnrt':
                return False
            text.at += 1
    return False


cdef int expand_number(Buffer* out, Buffer* shape, Text* text) except -1:
    cdef Text number = text[0]
    cdef int64_t whole
    if not skip_number(text):
        return GIVEN_UP
    number.end = text.at
    if read_integer(number, &whole):
        put_byte(shape, b"i" if INT32_MIN <= whole <= INT32_MAX else b"l")
        put_integer(out, CONNECT_JSON, whole)
        return WRITTEN
    put_byte(shape, b"d")
    if not memchr(number.at, ord("."), length(number)):
        return GIVEN_UP
    return WRITTEN if write_float(out, CONNECT_JSON, number, False) == EXACT else GIVEN_UP


cdef int expand_object(Buffer* out, Buffer* shape, Text* text, int depth_left) except -1:
    cdef uint32_t names[MEMBERS_MAX]  # their hashes, since a name may come twice
    cdef Py_ssize_t count = 0, at, first = out.size + 1, start, shape_start
    cdef Text name
    cdef int outcome
    put_byte(out, b"{")
    put_byte(shape, b"{")
    skip_space(text)
    while not skip(text, b"}"):
        if count == MEMBERS_MAX or count and not skip(text, b","):
            return GIVEN_UP
        skip_space(text)
        name.at = text.at
        if not skip_plain_string(text):
            return GIVEN_UP
        name.end = text.at
        names[count] = murmur2(name, 0)
        for at in range(count):
            if names[at] == names[count]:
                return GIVEN_UP
        count += 1
        skip_space(text)
        if not skip(text, b":"):
            return GIVEN_UP
        skip_space(text)
        start, shape_start = out.size, shape.size
        if start > first:
            put_byte(out, b",")
        put_raw(out, name)
        put_byte(out, b":")
        put_raw(shape, name)
        outcome = expand(out, shape, text, depth_left)
        if outcome == GIVEN_UP:
            return GIVEN_UP
        if outcome == VANISHED:
            out.size, shape.size = start, shape_start
        skip_space(text)
    put_byte(out, b"}")
    put_byte(shape, b"}")
    return WRITTEN


cdef int expand_array(Buffer* out, Buffer* shape, Text* text, int depth_left) except -1:
    cdef Py_ssize_t size = 0
    skip_space(text)
    if skip(text, b"]"):
        return VANISHED
    put_byte(out, b"[")
    put_byte(shape, b"[")
    cdef Py_ssize_t start = shape.size
    while True:
        if expand(out, shape, text, depth_left) != WRITTEN:
            return GIVEN_UP
        if not size:
            size = shape.size - start
        elif shape.size != start + 2 * size or memcmp(shape.data + start, shape.data + start + size, size):
            return GIVEN_UP
        shape.size = start + size
        skip_space(text)
        if skip(text, b"]"):
            put_byte(out, b"]")
            return WRITTEN
        if not skip(text, b","):
            return GIVEN_UP
        put_byte(out, b",")
        skip_space(text)
