# Part of _native/transcoder.pyx: runs the programs of events/program.py.
# The facts are those of `event_facts` in events/template.py.

cdef enum:
    REMARKS_KEPT_BYTES = 1024

cdef enum Action:
    CONSTANT, COLUMN, FACT, ROW, PROVIDED, TAKE_BACK_COMMA

cdef enum Fact:
    OP, XID, EPOCH, COMMIT_LSN, LSN, ORDINAL, COMMIT_MS, COMMIT_US, COMMIT_NS, NOW_MS, NOW_US, NOW_NS
    STREAMED_LSN, SNAPSHOT, SEQUENCE, ORIGIN, ORIGIN_LSN, EVENT_ID, TOTAL_ORDER, TABLE_ORDER, REMARKS, SNAPSHOT_OR_NULL
    EVENT_COUNT, TABLE_COUNTS, DELETED

cdef enum Image:
    BEFORE, AFTER, FLAT

cdef enum Presence:
    ABSENT, UNCHANGED, PRESENT

cdef struct Cell:
    Presence presence
    Text text

cdef struct EventPosition:
    int64_t lsn
    int64_t ordinal
    int64_t now_ms
    int64_t earlier_events

cdef struct Event:
    unsigned char op
    Cell* before
    bint before_is_whole
    Cell* after
    EventPosition position


@cython.final
cdef class Transaction:
    """A TransactionInfo, unpacked once for all its events."""

    cdef tuple info
    cdef bint has_xid, has_orders
    cdef int64_t xid, ts_us, epoch, commit_lsn, origin_lsn, total_order, table_order
    cdef uint64_t previous_lsn
    cdef bytes origin
    cdef Text table_counts  # encoded, while its END is written

    cdef int take(self, info) except -1:
        if info is self.info and info is not None:
            return 0
        if not isinstance(info, tuple):
            raise TypeError("the transaction must be a TransactionInfo")
        self.info = None
        xid, self.ts_us, self.epoch, self.commit_lsn, self.previous_lsn, origin, orders = <tuple>info
        self.has_xid = xid is not None
        self.xid = xid or 0
        self.origin = None if origin is None else origin[0].encode()
        self.origin_lsn = 0 if origin is None else origin[1]
        self.has_orders = orders is not None
        self.total_order, self.table_order = orders or (0, 0)
        self.info = <tuple>info
        return 0


@cython.final
cdef class Instruction:
    """A step of events/program.py."""

    cdef int action, operand
    cdef Py_ssize_t skipped, at
    cdef Text before, after, null
    cdef object around  # owns those three texts
    cdef bint is_required
    cdef str column, name
    cdef Codec codec

    def __cinit__(self, step, Py_ssize_t width):
        self.action, self.operand, self.skipped = step.action, step.operand, max(step.skipped, 0)
        self.around = step.around
        self.before, self.after, self.null = text_of(step.around[0]), text_of(step.around[1]), text_of(step.around[2])
        if self.action == COLUMN or self.action == FACT and self.operand == REMARKS:
            self.codec = Codec(step.writer)
        if self.action == COLUMN:
            if not 0 <= step.field.at < width:
                raise ValueError(f"{step.field} is outside the row")
            self.at, self.column, self.name = step.field.at, step.field.column, step.field.name
            self.is_required = not step.field.schema.optional

    cdef inline int write(self, Buffer* out, Text text) except -1:
        cdef Py_ssize_t start = out.size
        put_raw(out, self.before)
        cdef int outcome = write_value(out, self.codec, text)
        if outcome == NO_VALUE:
            out.size = start
            put_raw(out, self.null)
        elif length(self.after):
            put_raw(out, self.after)
        return outcome

    cdef unreadable(self):
        return MalformedMessage(f'the column "{self.column}" does not hold a value of its type')


@cython.final
cdef class Program:
    cdef tuple steps
    cdef Py_ssize_t head_steps  # those before the first fact
    cdef int notation
    cdef bint doubts_old_nulls
    cdef Buffer buffer
    cdef list remarks  # of the last event; None if it has none
    cdef list last_remarks
    cdef bytes encoded_remarks

    def __cinit__(self, steps, layout, Py_ssize_t width, bint doubts_old_nulls):
        distinct = {id(step): step for step in steps}
        instructions = {key: Instruction(step, width) for key, step in distinct.items()}
        self.steps = tuple([instructions[id(step)] for step in steps])
        facts = [at for at, step in enumerate(steps) if step.action in (FACT, PROVIDED)]
        self.head_steps = facts[0] if facts else len(steps)
        if any([step.action in (COLUMN, ROW) for step in steps[self.head_steps :]]):
            raise ValueError("an event must have its rows before its facts")
        self.notation = layout.encoding.notation
        self.doubts_old_nulls = doubts_old_nulls

    def __dealloc__(self):
        PyMem_Free(self.buffer.data)

    cdef bytes key(self, Cell* row):
        cdef Buffer* out = &self.buffer
        cdef Instruction step
        cdef int outcome
        out.size = 0
        for step in self.steps:
            if step.action != COLUMN:
                self.punctuate(step)
                continue
            if row[step.at].presence != PRESENT:
                raise BadKey(step.column, "PostgreSQL sent no value for it")
            outcome = step.write(out, row[step.at].text)
            if outcome == UNREADABLE:
                raise step.unreadable()
            if outcome != EXACT:
                raise BadKey(step.column, "the key's encoding cannot hold its value exactly")
        return finish(out)

    cdef bytes value(self, Event* event, Transaction transaction, dict fetched):
        self.buffer.size, self.remarks = 0, None
        return self.run(0, len(self.steps), event, transaction, fetched)

    cdef bytes head(self, Event* event):
        """The start of a value, with its rows."""
        self.buffer.size, self.remarks = 0, None
        return self.run(0, self.head_steps, event, None, None)

    cdef bytes completed(self, bytes head, list remarks, Event* event, Transaction transaction):
        if head is None:
            raise TypeError("a row must have a head")
        self.buffer.size, self.remarks = 0, remarks
        put_raw(&self.buffer, text_of(head))
        return self.run(self.head_steps, len(self.steps), event, transaction, None)

    cdef inline bytes run(self, Py_ssize_t at, Py_ssize_t stop, Event* event, Transaction transaction, dict fetched):
        cdef Buffer* out = &self.buffer
        cdef Instruction step
        cdef Cell* row = NULL
        cdef bint is_after = False, is_present
        while at < stop:
            step = <Instruction>self.steps[at]
            at += 1
            if step.action == COLUMN and row:
                self.column(step, &row[step.at], is_after, is_after or event.before_is_whole, fetched)
            elif step.action == FACT:
                self.fact(step, event, transaction)
            elif step.action == ROW or step.action == PROVIDED:
                if step.action == ROW:
                    is_after = step.operand == AFTER or step.operand == FLAT and event.after != NULL
                    row = event.after if is_after else event.before
                is_present = row != NULL if step.action == ROW else self.has(step.operand, event, transaction)
                put_raw(out, step.before if is_present else step.null)
                if not is_present:
                    at += step.skipped
            else:
                self.punctuate(step)
        return finish(out)

    cdef inline int punctuate(self, Instruction step) except -1:
        if step.action == CONSTANT:
            put_raw(&self.buffer, step.before)
        elif self.buffer.size and self.buffer.data[self.buffer.size - 1] == b",":
            self.buffer.size -= 1
        return 0

    cdef inline int column(self, Instruction step, Cell* cell, bint is_after, bint is_whole, dict fetched) except -1:
        cdef Cell found
        cdef bytes owner
        if step.codec.kind == ALWAYS_NULL:
            return put_raw(&self.buffer, step.null)
        if cell.presence == UNCHANGED and is_after and fetched is not None and step.at in fetched:
            owner = fetched[step.at]
            cell = &found
            found.presence = ABSENT if owner is None else PRESENT
            if owner is not None:
                found.text = text_of(owner)
            self.remark(is_after, step, "fetched", None)
        if cell.presence != PRESENT:
            if cell.presence == UNCHANGED or self.doubts_old_nulls and not is_after:
                self.remark(is_after, step, "unchanged", None)
            elif is_whole and step.is_required:
                self.remark(is_after, step, "approximate", None)
            return put_raw(&self.buffer, step.null)
        cdef int outcome = step.write(&self.buffer, cell.text)
        if outcome == UNREADABLE:
            raise step.unreadable()
        if outcome != EXACT:
            self.remark(is_after, step, "approximate", remark_text(bytes_of(cell.text)))
        return 0

    cdef int remark(self, bint is_after, Instruction step, str kind, str text) except -1:
        self.remarks = self.remarks or []
        self.remarks.append({"row": "after" if is_after else "before", "column": step.name, "kind": kind, "text": text})
        return 0

    cdef inline bint has(self, int fact, Event* event, Transaction transaction) noexcept:
        if fact == XID:
            return transaction.has_xid
        if fact == SNAPSHOT_OR_NULL:
            return event.op == b"r"
        if fact == STREAMED_LSN:
            return event.position.lsn != 0
        if fact in (ORIGIN, ORIGIN_LSN):
            return transaction.origin is not None
        if fact in (EVENT_ID, TOTAL_ORDER, TABLE_ORDER):
            return transaction.has_orders
        return fact != REMARKS or self.remarks is not None

    cdef int fact(self, Instruction step, Event* event, Transaction transaction) except -1:
        cdef Buffer* out = &self.buffer
        cdef int fact = step.operand
        cdef bytes made
        if not self.has(fact, event, transaction):
            return put_raw(out, step.null)
        put_raw(out, step.before)
        if fact == OP:
            put_text(out, self.notation, Text(&event.op, &event.op + 1))
        elif fact in (SNAPSHOT, SNAPSHOT_OR_NULL):
            put_text(out, self.notation, literal("incremental") if event.op == b"r" else literal("false"))
        elif fact == DELETED:
            put_text(out, self.notation, literal("true") if event.op == b"d" else literal("false"))
        elif fact == SEQUENCE:
            put_sequence(out, self.notation, transaction.previous_lsn, event.position.lsn)
        elif fact == ORIGIN:
            put_text(out, self.notation, text_of(transaction.origin))
        elif fact == EVENT_ID:
            put_event_id(out, self.notation, transaction.xid, event.position.lsn)
        elif fact == TABLE_COUNTS:
            put_raw(out, transaction.table_counts)
        elif fact == REMARKS:
            if self.remarks != self.last_remarks:  # updates that need the same TOAST values have the same
                self.last_remarks, self.encoded_remarks = None, step.codec.encode(self.remarks)
                made = self.encoded_remarks
                self.last_remarks = self.remarks if len(made) < REMARKS_KEPT_BYTES else None
            made = self.encoded_remarks
            if self.last_remarks is None:
                self.encoded_remarks = None
            put_raw(out, text_of(made))
        else:
            put_integer(out, self.notation, number_of(fact, &event.position, transaction))
        return put_raw(out, step.after) if length(step.after) else 0


cdef inline int64_t number_of(int fact, EventPosition* position, Transaction transaction) noexcept:
    if fact == XID:
        return transaction.xid
    if fact == EPOCH:
        return transaction.epoch
    if fact == COMMIT_LSN:
        return transaction.commit_lsn
    if fact == LSN or fact == STREAMED_LSN:
        return position.lsn
    if fact == ORDINAL:
        return position.ordinal
    if fact == COMMIT_MS:
        return transaction.ts_us // 1000 - (transaction.ts_us % 1000 < 0)
    if fact == COMMIT_US:
        return transaction.ts_us
    if fact == COMMIT_NS:
        return transaction.ts_us * 1000
    if fact == NOW_MS:
        return position.now_ms
    if fact == NOW_US:
        return position.now_ms * 1000
    if fact == NOW_NS:
        return position.now_ms * 1_000_000
    if fact == EVENT_COUNT:
        return transaction.total_order
    if fact == ORIGIN_LSN:
        return transaction.origin_lsn
    return (transaction.total_order if fact == TOTAL_ORDER else transaction.table_order) + position.earlier_events + 1


cdef int put_sequence(Buffer* out, int notation, uint64_t previous_lsn, uint64_t lsn) except -1:
    """Writes `source.sequence`. The text is built backwards, since division gives the last digit first."""
    cdef unsigned char room[49]
    cdef unsigned char* end = &room[48]
    end[0] = b"]"
    cdef unsigned char* at = quoted_before(end, lsn) - 1
    at[0] = b","
    at = quoted_before(at, previous_lsn) - 1
    at[0] = b"["
    return put_text(out, notation, Text(at, end + 1))


cdef int put_event_id(Buffer* out, int notation, uint64_t xid, uint64_t lsn) except -1:
    cdef unsigned char room[42]
    cdef unsigned char* at = digits_before(&room[41], lsn) - 1
    at[0] = b":"
    return put_text(out, notation, Text(digits_before(at, xid), &room[41]))


cdef inline unsigned char* quoted_before(unsigned char* at, uint64_t number) noexcept:
    if not number:
        memcpy(at - 4, b"null", 4)
        return at - 4
    (at - 1)[0] = b'"'
    at = digits_before(at - 1, number)
    (at - 1)[0] = b'"'
    return at - 1
