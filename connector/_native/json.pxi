# Part of _native/transcoder.pyx: quotes and validates JSON, and hashes each column of an event in it.
# text.py and _fingerprints.py in events/encodings/json are its specification.

cdef enum:
    EMBEDDED_DEPTH_MAX = 200
    EVENT_DEPTH_MAX = 216
    XID_DIGITS_MAX = 18


cdef int put_quoted(Buffer* out, Text text, bint like_java) except -1:
    """The text must be UTF-8."""
    cdef const char* meanings = '"\\\b\f\n\r\t'
    cdef const char* letters = '"\\bfnrt'
    cdef const char* meaning
    cdef const unsigned char* plain
    cdef unsigned char byte, highest = 0xEF if like_java else 0xFF
    cdef uint32_t code
    put_byte(out, b'"')
    while True:
        plain = text.at
        while text.at < text.end and 0x20 <= text.at[0] <= highest and text.at[0] not in b'"\\':
            text.at += 1
        put_raw(out, Text(plain, text.at))
        if not length(text):
            return put_byte(out, b'"')
        byte = text.at[0]
        if byte > highest:
            code = (byte & 7) << 18 | (text.at[1] & 63) << 12 | (text.at[2] & 63) << 6 | text.at[3] & 63
            put_escaped(out, 0xD800 + (code - 0x10000 >> 10))
            put_escaped(out, 0xDC00 + (code & 0x3FF))
            text.at += 4
            continue
        meaning = <const char*>memchr(meanings, byte, 7)
        if meaning:
            put_byte(out, b"\\")
            put_byte(out, letters[meaning - meanings])
        else:
            put_escaped(out, byte)
        text.at += 1


cdef int put_escaped(Buffer* out, uint32_t unit) except -1:
    cdef const char* digits = "0123456789ABCDEF"
    cdef int shift
    put_raw(out, literal("\\u"))
    for shift in range(12, -1, -4):
        put_byte(out, digits[unit >> shift & 15])
    return 0


cdef bint is_json(Text text, int depth_max) noexcept:
    skip_space(&text)
    if not skip_value(&text, depth_max):
        return False
    skip_space(&text)
    return not length(text)


cdef bint is_json_null(Text text) noexcept:
    """The text must be JSON."""
    skip_space(&text)
    return text.at[0] == b"n"


cdef inline void skip_space(Text* text) noexcept:
    while text.at < text.end and text.at[0] in b" \t\n\r":
        text.at += 1


cdef inline bint skip_word(Text* text, const char* word) noexcept:
    cdef Py_ssize_t count = strlen(word)
    if length(text[0]) < count or memcmp(text.at, word, count):
        return False
    text.at += count
    return True


cdef bint skip_value(Text* text, int depth_left) noexcept:
    if not length(text[0]):
        return False
    cdef unsigned char first = text.at[0]
    if first == b'"':
        return skip_string(text)
    if first not in b"[{":
        return skip_word(text, "null") or skip_word(text, "true") or skip_word(text, "false") or skip_number(text)
    cdef unsigned char last = first + 2  # as ASCII has its brackets
    text.at += 1
    skip_space(text)
    if depth_left == 0 or skip(text, last):
        return depth_left > 0
    while True:
        if first == b"{":
            if not skip_string(text):
                return False
            skip_space(text)
            if not skip(text, b":"):
                return False
            skip_space(text)
        if not skip_value(text, depth_left - 1):
            return False
        skip_space(text)
        if not skip(text, b","):
            return skip(text, last)
        skip_space(text)


cdef bint skip_string(Text* text) noexcept:
    cdef unsigned char byte
    if not skip(text, b'"'):
        return False
    while text.at < text.end:
        byte = text.at[0]
        text.at += 1
        if byte == b'"' or byte < 0x20:
            return byte == b'"'
        if byte != b"\\":
            continue
        if skip(text, b"u"):
            for _ in range(4):
                if not length(text[0]) or text.at[0] not in b"0123456789abcdefABCDEF":
                    return False
                text.at += 1
        elif length(text[0]) and text.at[0] in b'"\\/bfnrt':
            text.at += 1
        else:
            return False
    return False


cdef bint skip_number(Text* text) noexcept:
    cdef uint64_t unused = 0
    skip(text, b"-")
    if not (skip(text, b"0") or digits(text, &unused)) or skip(text, b".") and not digits(text, &unused):
        return False
    if not (skip(text, b"e") or skip(text, b"E")):
        return True
    if not skip(text, b"+"):
        skip(text, b"-")
    return digits(text, &unused) > 0


cdef int enter(Text* text, unsigned char bracket) except -1:
    """Stops on the bracket. This and the next two functions are for JSON that is known to be valid."""
    skip_space(text)
    return require(text.at[0] == bracket)


cdef bint next_part(Text* rest, Text* part) noexcept:
    """From a bracket, a comma or a colon, it reads one name or value and stops on the next such sign."""
    if rest.at[0] in b"]}":
        return False
    rest.at += 1
    skip_space(rest)
    if rest.at[0] in b"]}":
        return False
    part.at = rest.at
    skip_value(rest, EVENT_DEPTH_MAX)
    part.end = rest.at
    skip_space(rest)
    return True


cdef Text member(Text whole, const char* quoted_name) except *:
    """The last one of that name, or null."""
    cdef Text name, part, found = literal("null")
    enter(&whole, b"{")
    while next_part(&whole, &name) and next_part(&whole, &part):
        if is_word(name, quoted_name):
            found = part
    return found


cdef inline bint is_word(Text text, const char* word) noexcept:
    return equals(text, word, strlen(word))


@cython.final
cdef class JsonFingerprinter:
    cdef uint32_t seed
    cdef bint is_wrapped
    cdef dict slots
    cdef Py_ssize_t width
    cdef uint32_t* hashes

    def __cinit__(self, quoted_names, uint32_t seed, bint is_wrapped):
        self.seed = seed
        self.is_wrapped = is_wrapped
        self.width = len(quoted_names)
        self.slots = {name: at for at, name in enumerate(quoted_names)}
        self.hashes = <uint32_t*>PyMem_Calloc(2 * self.width + 1, sizeof(uint32_t))
        if not self.hashes:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.hashes)

    def read(self, bytes value not None):
        cdef Py_ssize_t size = self.width * sizeof(uint32_t)
        cdef Text name, part, rest = text_of(value)
        op = xid = None
        require(is_json(rest, EVENT_DEPTH_MAX))
        if self.is_wrapped:
            rest = member(rest, '"payload"')
        memset(self.hashes, 0, 2 * size)
        enter(&rest, b"{")
        while next_part(&rest, &name) and next_part(&rest, &part):
            if is_word(part, "null"):
                continue
            if is_word(name, '"before"') or is_word(name, '"after"'):
                self.hash_row(part, self.row(name))
            elif is_word(name, '"source"'):
                xid = xid_of(member(part, '"txId"'))
            elif is_word(name, '"op"'):
                require(length(part) == 3 and part.at[0] == b'"')
                op = part.at[1]
            elif is_word(name, '"remarks"'):
                self.mix_in(part)
        require(op is not None)
        return (
            op,
            xid,
            PyBytes_FromStringAndSize(<const char*>self.hashes, size),
            PyBytes_FromStringAndSize(<const char*>(self.hashes + self.width), size),
        )

    cdef inline uint32_t* row(self, Text name) noexcept:
        return self.hashes + self.width * is_word(name, '"after"')

    cdef int hash_row(self, Text rest, uint32_t* hashes) except -1:
        cdef Text name, part
        cdef Py_ssize_t slot
        enter(&rest, b"{")
        while next_part(&rest, &name) and next_part(&rest, &part):
            slot = self.slots.get(bytes_of(name), -1)
            if slot >= 0:
                hashes[slot] = 0 if is_word(part, "null") else murmur2(part, self.seed)
        return 0

    cdef int mix_in(self, Text remarks) except -1:
        cdef Text remark, text
        cdef Py_ssize_t slot
        cdef uint32_t* hashes
        enter(&remarks, b"[")
        while next_part(&remarks, &remark):
            text = member(remark, '"text"')
            slot = self.slots.get(bytes_of(member(remark, '"column"')), -1)
            if slot >= 0 and not is_word(text, "null"):
                hashes = self.row(member(remark, '"row"'))
                hashes[slot] = mixed(hashes[slot], murmur2(text, self.seed))
        return 0


cdef object xid_of(Text text):
    cdef uint64_t xid = 0
    if is_word(text, "null"):
        return None
    require(1 <= digits(&text, &xid) <= XID_DIGITS_MAX and not length(text))
    return xid
