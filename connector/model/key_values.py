"""The values of keys and cursors as text that JSON can store, and that converts back to the same bytes.

A SQL_ASCII database can hold bytes that are not UTF-8. PostgreSQL's text never has a NUL, so each such byte is
written as a NUL and two hex digits. All other values stand for themselves.
"""

import re

NULL = "\0"  # stands for SQL's NULL, and matches no row

_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_ESCAPE = re.compile(rb"\x00([89a-f][0-9a-f])")


def to_text(value: bytes | None) -> str:
    if value is None:
        return NULL
    if value.isascii():
        return value.decode()
    text = value.decode(errors="surrogateescape")
    return _STRAY_BYTE.sub(lambda stray: f"\0{ord(stray[0]) & 0xFF:x}", text)


def to_bytes(text: str | None) -> bytes | None:
    """None for NULL, and for text that `to_text` cannot have made."""
    if text is None:
        return None
    if text.isascii() and "\0" not in text:
        return text.encode()
    value = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), text.encode(errors="surrogatepass"))
    return None if b"\0" in value else value
