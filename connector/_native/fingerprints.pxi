# Part of _native/transcoder.pyx: hashes each column of an Avro event to four bytes.
# events/encodings/avro/_fingerprints.py is its specification.

cdef enum Step:
    STEP_NOTHING, STEP_FIXED, STEP_NUMBER, STEP_SIZED, STEP_RECORD, STEP_UNION, STEP_ARRAY, STEP_MAP
    STEP_XID, STEP_OP, STEP_REMARK


@cython.final
cdef class Node:
    cdef int step
    cdef Py_ssize_t size, slot
    cdef tuple children

    def __cinit__(self, node, Py_ssize_t slots):
        self.step, self.size, self.slot = node.step, node.size, node.slot
        self.children = tuple([Node(child, slots) for child in node.children])
        if self.slot >= slots or self.step in (STEP_ARRAY, STEP_MAP) and not self.children:
            raise ValueError(f"{node} is not whole")


@cython.final
cdef class AvroFingerprinter:
    cdef Node root
    cdef uint32_t seed
    cdef dict slots
    cdef Py_ssize_t width
    cdef uint32_t* hashes
    cdef Text rest
    cdef int op
    cdef object xid

    def __cinit__(self, decode_plan, uint32_t seed):
        self.seed, self.width = seed, len(decode_plan.fields)
        self.root = Node(decode_plan.root, 2 * self.width)
        self.slots = {name.encode(): at for at, name in enumerate(decode_plan.fields)}
        self.hashes = <uint32_t*>PyMem_Calloc(2 * self.width + 1, sizeof(uint32_t))
        if not self.hashes:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.hashes)

    def read(self, bytes value not None):
        cdef Py_ssize_t size = self.width * sizeof(uint32_t)
        self.rest, self.op, self.xid = text_of(value), 0, None
        memset(self.hashes, 0, 2 * size)
        self.take(5)
        self.walk(self.root)
        require(not length(self.rest))
        return (
            self.op,
            self.xid,
            PyBytes_FromStringAndSize(<const char*>self.hashes, size),
            PyBytes_FromStringAndSize(<const char*>(self.hashes + self.width), size),
        )

    cdef int64_t walk(self, Node node) except -1:
        cdef Text text = self.rest
        cdef uint32_t digest = 0
        cdef int64_t branch
        cdef Py_ssize_t at
        if node.step == STEP_UNION:
            branch = self.number()
            require(0 <= branch < len(node.children))
            digest = self.walk(<Node>node.children[branch])
        elif node.step == STEP_SIZED:
            digest = murmur2(self.sized(), self.seed)
        elif node.step == STEP_NUMBER:
            self.number()
            digest = murmur2(Text(text.at, self.rest.at), self.seed)
        elif node.step == STEP_FIXED:
            digest = murmur2(self.take(node.size), self.seed)
        elif node.step == STEP_RECORD:
            for at in range(len(node.children)):
                digest = mixed(digest, self.walk(<Node>node.children[at]))
        elif node.step == STEP_ARRAY or node.step == STEP_MAP:
            digest = self.collection(node)
        elif node.step == STEP_XID:
            self.xid = self.number()
        elif node.step == STEP_OP:
            text = self.sized()
            require(length(text) == 1)
            self.op = text.at[0]
        elif node.step == STEP_REMARK:
            self.remark()
        if node.slot >= 0:
            self.hashes[node.slot] = digest
        return digest

    cdef int64_t collection(self, Node node) except -1:
        cdef uint32_t name, digest = 1
        cdef int64_t count
        while count := self.number():
            if count < 0:
                self.number()
            require(-length(self.rest) <= count <= length(self.rest))
            for _ in range(abs(count)):
                if node.step == STEP_ARRAY:
                    digest = mixed(digest, self.walk(<Node>node.children[0]))
                else:
                    name = murmur2(self.sized(), self.seed)
                    digest += mixed(name, self.walk(<Node>node.children[0]))
        return digest

    cdef int remark(self) except -1:
        cdef Text row = self.sized()
        cdef Text text, column = self.sized()
        cdef Py_ssize_t slot
        self.sized()
        if self.number():
            text = self.sized()
            slot = self.slots.get(bytes_of(column), -1)
            if slot >= 0:
                slot += self.width * equals(row, b"after", 5)
                self.hashes[slot] = mixed(self.hashes[slot], murmur2(text, self.seed))
        return 0

    cdef inline int64_t number(self) except? -1:
        cdef uint64_t bits = 0
        cdef int shift = 0
        while True:
            require(shift < 64 and length(self.rest) > 0)
            bits |= <uint64_t>(self.rest.at[0] & 0x7F) << shift
            shift += 7
            self.rest.at += 1
            if (self.rest.at - 1)[0] < 0x80:
                return <int64_t>(bits >> 1) ^ -<int64_t>(bits & 1)

    cdef inline Text sized(self) except *:
        return self.take(self.number())

    cdef inline Text take(self, int64_t count) except *:
        require(0 <= count <= length(self.rest))
        self.rest.at += count
        return Text(self.rest.at - count, self.rest.at)


cdef inline uint32_t mixed(uint32_t digest, uint32_t part) noexcept:
    digest = digest * 0x5BD1E995U + part + 1
    return digest ^ digest >> 15


cdef inline int require(bint condition) except -1:
    if not condition:
        raise ValueError("the event does not fit its schema")
    return 0
