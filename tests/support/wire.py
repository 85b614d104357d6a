"""Writes pgoutput messages. tests/system/postgres/test_protocol.py holds these writers to a real server's bytes."""

import struct

UNCHANGED = object()


def xlog(lsn, payload):
    return struct.pack(">cQQq", b"w", lsn, lsn, 0) + payload


def keepalive(wal_end, reply_requested=False):
    return struct.pack(">cQq?", b"k", wal_end, 0, reply_requested)


def begin(commit_lsn, xid=1, commit_us=0):
    return struct.pack(">cQqI", b"B", commit_lsn, commit_us, xid)


def commit(commit_lsn, end_lsn, commit_us=0):
    return struct.pack(">cBQQq", b"C", 0, commit_lsn, end_lsn, commit_us)


def relation(oid, schema, table, columns, identity="d"):
    """`columns` are (in the identity, name, type OID, modifier)."""
    described = b"".join(
        bytes([flag]) + name.encode() + struct.pack(">xIi", type_oid, modifier)
        for flag, name, type_oid, modifier in columns
    )
    head = struct.pack(">cI", b"R", oid) + f"{schema}\0{table}\0{identity}".encode()
    return head + struct.pack(">H", len(columns)) + described


def row(values):
    def cell(value):
        return b"n" if value is None else b"u" if value is UNCHANGED else b"t" + struct.pack(">I", len(value)) + value

    return struct.pack(">H", len(values)) + b"".join(map(cell, values))


def insert(oid, new):
    return struct.pack(">cIc", b"I", oid, b"N") + row(new)


def update(oid, new, old=None, old_kind=b"K"):
    return struct.pack(">cI", b"U", oid) + (b"" if old is None else old_kind + row(old)) + b"N" + row(new)


def delete(oid, old, old_kind=b"K"):
    return struct.pack(">cIc", b"D", oid, old_kind) + row(old)


def truncate(*oids):
    return struct.pack(f">cIB{len(oids)}I", b"T", len(oids), 0, *oids)
