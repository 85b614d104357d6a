"""Picks the compiled module, or the Python reference implementations if it cannot be imported."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from connector.events._reference import NEEDS_TOAST, Transcoder
    from connector.events.encodings.avro._fingerprints import Fingerprinter

    COMPILED: bool
else:
    try:
        from connector._native.transcoder import NEEDS_TOAST, Fingerprinter, Transcoder

        COMPILED = True
    except ImportError:
        from connector.events._reference import NEEDS_TOAST, Transcoder
        from connector.events.encodings.avro._fingerprints import Fingerprinter

        COMPILED = False

__all__ = ["COMPILED", "NEEDS_TOAST", "Fingerprinter", "Transcoder"]
