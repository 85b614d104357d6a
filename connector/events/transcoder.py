"""Picks the compiled module, or the Python reference implementations if it cannot be imported."""

from contextlib import suppress
from typing import TYPE_CHECKING

from connector.events._reference import NEEDS_TOAST, Transcoder
from connector.events._stream_encoder import StreamEncoder
from connector.events.encodings.avro._fingerprints import Fingerprinter as AvroFingerprinter
from connector.events.encodings.json._fingerprints import Fingerprinter as JsonFingerprinter
from connector.pgoutput import tags, without_xids

COMPILED = False
if not TYPE_CHECKING:
    with suppress(ImportError):
        from connector._native.transcoder import (
            AvroFingerprinter,
            JsonFingerprinter,
            StreamEncoder,
            Transcoder,
            tags,
            without_xids,
        )

        COMPILED = True

__all__ = [
    "COMPILED",
    "NEEDS_TOAST",
    "AvroFingerprinter",
    "JsonFingerprinter",
    "StreamEncoder",
    "Transcoder",
    "tags",
    "without_xids",
]
