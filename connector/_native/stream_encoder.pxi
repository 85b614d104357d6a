# Part of _native/transcoder.pyx: encodes rows of any tables and whole transactions in one call.
# events/_stream_encoder.py and pgoutput.py are its specification.

cdef enum:
    SENT_AT = 17
    TAG_AT = 25
    OID_AT = 26
    TUPLES_AT = 30
    XID_AT = 26
    XID_END = 30
    BEGIN_BYTES = 46
    COMMIT_BYTES = 51

cdef int64_t POSTGRES_EPOCH_US = 946_684_800_000_000
cdef int64_t TIME_END_US = 9_007_199_254_740_992

cdef struct Ended:
    int64_t commit_lsn, commit_us, lsn, ordinal, end_lsn


def tags(list messages not None):
    cdef bytes found = PyBytes_FromStringAndSize(NULL, len(messages))
    cdef Py_ssize_t at
    for at in range(len(found)):
        PyBytes_AS_STRING(found)[at] = tag_of(text_of(as_message(messages[at])))
    return found


def without_xids(list messages not None):
    cdef list stripped = []
    cdef bytes shorter
    cdef Text text
    cdef Py_ssize_t head, tail
    for message in messages:
        text = text_of(as_message(message))
        head, tail = min(length(text), XID_AT), max(length(text) - XID_END, 0)
        shorter = PyBytes_FromStringAndSize(NULL, head + tail)
        memcpy(PyBytes_AS_STRING(shorter), text.at, head)
        memcpy(PyBytes_AS_STRING(shorter) + head, text.end - tail, tail)
        stripped.append(shorter)
    return stripped


cdef inline bytes as_message(message):
    if message is None:
        raise TypeError("a message must be bytes")
    return message


cdef inline unsigned char tag_of(Text message) noexcept:
    return message.at[TAG_AT] if length(message) > TAG_AT and message.at[0] == b"w" else ord("k")


cdef inline int64_t big_endian(const unsigned char* at, int count) noexcept:
    cdef uint64_t bits = 0
    cdef int place
    for place in range(count):
        bits = bits << 8 | at[place]
    return <int64_t>bits


@cython.final
cdef class TransactionEvents:
    """Writes BEGIN and END. They all go to the first partition, which keeps them in order."""

    cdef object encoder
    cdef str topic
    cdef Program begin_key, begin_value, end_key, end_value
    cdef dict count_bytes  # by table
    cdef Buffer counts

    def __cinit__(self, encoder):
        self.encoder = encoder
        self.topic = encoder.topic
        key, value = transaction_programs(encoder, "BEGIN")
        self.begin_key, self.begin_value = Program(key, encoder.key, 0, False), Program(value, encoder.value, 0, False)
        key, value = transaction_programs(encoder, "END")
        self.end_key, self.end_value = Program(key, encoder.key, 0, False), Program(value, encoder.value, 0, False)
        self.count_bytes = {}

    def __dealloc__(self):
        PyMem_Free(self.counts.data)

    cdef tuple begin(self, Transaction transaction, int64_t lsn):
        return self.record(self.begin_key, self.begin_value, transaction, lsn)

    cdef tuple end(self, Transaction transaction, int64_t lsn, dict counts):
        """There is at least one count."""
        cdef Buffer* out = &self.counts
        cdef int notation = self.end_value.notation
        cdef tuple around = None
        cdef bint is_first = True
        out.size = 0
        for table, count in counts.items():
            if table not in self.count_bytes:
                self.count_bytes[table] = tuple(count_bytes(self.encoder, table))
            around = self.count_bytes[table]
            if not is_first:
                separate_items(out, notation)
            elif notation == AVRO:
                put_long(out, len(counts))
            else:
                put_raw(out, text_of(around[2]))
            is_first = False
            put_raw(out, text_of(around[0]))
            put_integer(out, notation, count)
            put_raw(out, text_of(around[1]))
        put_raw(out, text_of(around[3]))
        transaction.table_counts = written(out)
        return self.record(self.end_key, self.end_value, transaction, lsn)

    cdef tuple record(self, Program key, Program value, Transaction transaction, int64_t lsn):
        cdef Event event = Event(0, NULL, True, NULL, EventPosition(lsn, 0, 0, 0))
        return self.topic, value.value(&event, transaction, None), key.value(&event, transaction, None), 0


@cython.final
cdef class Observation:
    """What a backfill asks of one table's rows in one run, and those of them that wait."""

    cdef bytes tags
    cdef bint all_wait, are_inserts
    cdef int64_t xmax
    cdef object running  # None if there is no snapshot
    cdef object encoder
    cdef dict records, keys  # by transaction

    def __cinit__(self, admission):
        self.tags, snapshot, self.all_wait = admission
        if self.tags is None:
            raise TypeError("an admission must have tags")
        if snapshot is not None:
            self.xmax, self.running = snapshot.xmax, snapshot.running
        self.records, self.keys, self.are_inserts = {}, {}, True

    cdef bint passes(self, unsigned char tag, int64_t xid) except -1:
        cdef uint32_t behind = <uint32_t>self.xmax - <uint32_t>xid
        if tag not in self.tags:
            return False
        return self.running is None or 0 < behind <= <uint32_t>INT32_MAX and self.xmax - behind not in self.running


@cython.final
cdef class StreamEncoder:
    cdef object batch, observer, fetched
    cdef TransactionEvents events
    cdef int64_t epoch
    cdef Py_ssize_t row_bytes_max

    # Of the run:
    cdef list out
    cdef object encoders, uncaptured, observed_destinations
    cdef dict observed  # by OID
    cdef dict observations  # by destination
    cdef int64_t now_ms, confirm_lsn
    cdef Py_ssize_t size_bytes, waiting_bytes
    cdef Ended last, last_with_rows

    # Of the open transaction:
    cdef Transaction transaction
    cdef bint is_open
    cdef int64_t lsn, ordinal
    cdef dict counts
    cdef Py_ssize_t whole_records, whole_bytes  # before it

    # Of the table of the last row. Its counts are kept here until another table's row comes.
    cdef int64_t oid
    cdef object encoder
    cdef Transcoder transcoder  # None if the table is not captured
    cdef Observation observation  # None if it is not observed
    cdef Py_ssize_t inserts, updates, deletes, table_bytes
    cdef int64_t table_us

    def __cinit__(self, batch, observer, fetched, events, int64_t epoch, Py_ssize_t row_bytes_max):
        self.batch, self.observer, self.epoch, self.row_bytes_max = batch, observer, epoch, row_bytes_max
        self.fetched = fetched
        self.events = None if events is None else TransactionEvents(events)
        self.transaction = Transaction()

    def run(self, list messages not None, Py_ssize_t at, start, encoders, uncaptured, int64_t until_lsn, int64_t now_ms):
        cdef Py_ssize_t first = max(at, 0), begin_at = -1
        cdef Py_ssize_t records_max = self.batch.records_max, room_bytes = self.batch.room_bytes
        cdef bytes message
        cdef unsigned char tag
        self.start(start)
        self.encoders, self.uncaptured, self.now_ms = encoders, uncaptured, now_ms
        at = first
        while at < len(messages):
            message = as_message(messages[at])
            tag = tag_of(text_of(message))
            if not self.is_open:
                if not (tag == b"B" and self.begin(text_of(message), until_lsn)):
                    break
                begin_at = at
            elif tag == b"C":
                if begin_at < 0 or not self.commit(text_of(message)):
                    break
            elif at > first and (len(self.out) >= records_max or self.size_bytes + self.waiting_bytes >= room_bytes):
                break
            elif tag not in b"IUD" or not self.row(message, tag):
                break
            at += 1
        self.leave_table()
        return self.result(at, begin_at)

    cdef int start(self, start) except -1:
        info, self.lsn, self.ordinal, self.counts, self.confirm_lsn, previous_lsn = start
        self.ordinal -= 1
        self.is_open = info is not None
        self.transaction.info = None
        if self.is_open:
            self.transaction.take(info)
            self.transaction.has_orders |= self.events is not None
            self.transaction.total_order = sum(self.counts.values()) if self.counts else 0
        else:
            self.transaction.previous_lsn = previous_lsn
        self.out = self.batch.records
        if self.out is None:
            raise TypeError("a batch must have a list of records")
        self.observed_destinations = self.observer.tasks
        self.observed, self.observations, self.waiting_bytes = {}, {}, 0
        self.whole_records = len(self.out)
        self.size_bytes = self.whole_bytes = self.last.end_lsn = self.last_with_rows.end_lsn = 0
        self.oid = -1
        self.inserts = self.updates = self.deletes = self.table_bytes = 0
        return 0

    cdef result(self, Py_ssize_t stop, Py_ssize_t begin_at):
        cdef list ended = []
        if self.last_with_rows.end_lsn:
            ended.append(as_ended(self.last_with_rows))
        if self.last.end_lsn != self.last_with_rows.end_lsn:
            ended.append(as_ended(self.last))
        cdef Observation each
        cdef list waiting = []
        for each in self.observations.values():
            if each.records:
                waiting.append(WaitingRows(each.encoder, each.records, each.keys, each.are_inserts))
        so_far = stop, self.size_bytes, list(self.observed.values()), waiting, ended, begin_at
        self.observed = self.observations = self.observation = None  # so that those records are freed
        if not self.is_open:
            return Run(*so_far, False, 0, 0, None, 0, 0)
        open_records, open_bytes = len(self.out) - self.whole_records, self.size_bytes - self.whole_bytes
        return Run(*so_far, True, self.lsn, self.ordinal, self.counts, open_records, open_bytes)

    cdef bint begin(self, Text message, int64_t until_lsn) except -1:
        if length(message) != BEGIN_BYTES:
            return False
        cdef int64_t commit_lsn = big_endian(message.at + 26, 8)
        cdef int64_t commit_us = big_endian(message.at + 34, 8) or big_endian(message.at + SENT_AT, 8)
        if not self.confirm_lsn <= commit_lsn < until_lsn:
            return False
        if not -POSTGRES_EPOCH_US <= commit_us < TIME_END_US - POSTGRES_EPOCH_US:
            return False
        cdef Transaction transaction = self.transaction
        transaction.has_xid, transaction.xid = True, big_endian(message.at + 42, 4)
        transaction.ts_us, transaction.epoch, transaction.commit_lsn = commit_us + POSTGRES_EPOCH_US, self.epoch, commit_lsn
        transaction.origin = None
        transaction.has_orders, transaction.total_order = self.events is not None, 0
        self.is_open, self.lsn, self.ordinal, self.counts = True, 0, 0, None
        return True

    cdef bint commit(self, Text message) except -1:
        if length(message) != COMMIT_BYTES:
            return False
        cdef int64_t end_lsn = big_endian(message.at + 35, 8)
        if end_lsn <= self.transaction.commit_lsn:
            return False
        if self.counts is not None:
            self.add_event(len(self.out), self.events.end(self.transaction, end_lsn, self.counts))
        self.last = Ended(self.transaction.commit_lsn, self.transaction.ts_us, self.lsn, self.ordinal, end_lsn)
        if self.lsn:
            self.last_with_rows = self.last
        self.confirm_lsn = self.transaction.previous_lsn = end_lsn
        self.is_open, self.whole_records, self.whole_bytes = False, len(self.out), self.size_bytes
        return True

    cdef bint row(self, bytes message, unsigned char tag) except -1:
        cdef Text text = text_of(message)
        if length(text) < TUPLES_AT:
            return False
        cdef int64_t lsn = big_endian(text.at + 1, 8), oid = big_endian(text.at + OID_AT, 4)
        cdef int64_t ordinal = self.ordinal + 1 if lsn == self.lsn else 0
        if lsn < max(self.lsn, 1) or oid != self.oid and not self.enter_table(oid):
            return False
        if self.transcoder is not None and not self.encode(message, tag, lsn, ordinal):
            return False
        self.lsn, self.ordinal = lsn, ordinal
        return True

    cdef bint encode(self, bytes message, unsigned char tag, int64_t lsn, int64_t ordinal) except -1:
        cdef Py_ssize_t size, first = len(self.out)
        cdef bint waits = self.observation is not None and self.observation.all_wait
        if len(message) > self.row_bytes_max:
            return False
        if self.observation is not None and not (waits or self.observation.passes(tag, self.transaction.xid)):
            return False
        if self.events is not None:
            self.transaction.table_order = self.counts.get(self.transcoder.table, 0) if self.counts else 0
        try:
            size = self.transcoder.one_change(message, self.transaction, lsn, ordinal, self.now_ms, self.out, None)
            if size == NEEDS_TOAST and (values := self.fetched(self.encoder, self.transaction.xid, message)) is not None:
                size = self.transcoder.one_change(message, self.transaction, lsn, ordinal, self.now_ms, self.out, values)
        except (BadRow, MalformedMessage):
            size = -1
        if not 0 <= size <= self.row_bytes_max:
            del self.out[first:]
            return False
        if len(self.out) == first:  # an operation that is skipped
            return True
        self.inserts += tag == b"I"
        self.updates += tag == b"U"
        self.deletes += tag == b"D"
        self.table_bytes += size
        self.table_us = self.transaction.ts_us
        if waits:
            self.keep_back(first, tag)
            self.waiting_bytes += size
            return True
        if self.observation is not None:
            if self.oid not in self.observed:
                self.observed[self.oid] = self.encoder, {}
            self.note_keys(first, self.observed[self.oid][1])
        if self.events is not None:
            self.count_events(first, lsn)
        self.size_bytes += size
        return True

    cdef int keep_back(self, Py_ssize_t first, unsigned char tag) except -1:
        self.observation.encoder = self.encoder
        self.observation.are_inserts &= tag == b"I"
        self.note_keys(first, self.observation.keys)
        (<list>self.observation.records.setdefault(self.transaction.xid, [])).extend(self.out[first:])
        del self.out[first:]
        return 0

    cdef int note_keys(self, Py_ssize_t first, dict keys_by_xid) except -1:
        cdef list keys = keys_by_xid.setdefault(self.transaction.xid, [])
        keys.extend(self.transcoder.row_keys(self.out[first:]))
        return 0

    cdef int count_events(self, Py_ssize_t first, int64_t lsn) except -1:
        cdef Py_ssize_t events = self.transcoder.event_count
        if self.counts is None:
            self.counts = {}
            self.add_event(first, self.events.begin(self.transaction, lsn))
        self.counts[self.transcoder.table] = self.transaction.table_order + events
        self.transaction.total_order += events
        return 0

    cdef inline int add_event(self, Py_ssize_t at, tuple record) except -1:
        self.out.insert(at, record)
        self.size_bytes += len(<bytes>record[1]) + len(<bytes>record[2])
        return 0

    cdef bint enter_table(self, int64_t oid) except -1:
        self.leave_table()
        cdef object key = oid
        self.encoder = self.encoders.get(key)
        self.transcoder = self.observation = None
        if self.encoder is None and key not in self.uncaptured:
            return False
        if self.encoder is not None:
            self.transcoder = <Transcoder?>self.encoder.transcoder
            destination = self.encoder.destination
            if destination in self.observed_destinations:
                if destination not in self.observations:
                    self.observations[destination] = Observation(self.observer.admission(destination))
                self.observation = self.observations[destination]
        self.oid = oid
        return True

    cdef int leave_table(self) except -1:
        """Adds to the fields of tables/counts.py."""
        self.oid = -1
        if not (self.inserts or self.updates or self.deletes):
            return 0
        counts = self.encoder.capture.counts
        cdef dict rows = counts.rows
        rows[ord("I")] += self.inserts
        rows[ord("U")] += self.updates
        rows[ord("D")] += self.deletes
        counts.size_bytes += self.table_bytes
        counts.last_us = self.table_us
        self.inserts = self.updates = self.deletes = self.table_bytes = 0
        return 0


cdef as_ended(Ended ended):
    return EndedTransaction(ended.commit_lsn, ended.commit_us, ended.lsn, ended.ordinal, ended.end_lsn)
