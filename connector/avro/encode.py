"""Picks the compiled module, or its readable twins where nothing could be compiled."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from connector.avro._fingerprints import Fingerprinter
    from connector.avro._reference import LACKS_VALUES, Transcoder

    COMPILED: bool
else:
    try:
        from connector.avro._compiled import LACKS_VALUES, Fingerprinter, Transcoder

        COMPILED = True
    except ImportError:
        from connector.avro._fingerprints import Fingerprinter
        from connector.avro._reference import LACKS_VALUES, Transcoder

        COMPILED = False

__all__ = ["COMPILED", "LACKS_VALUES", "Fingerprinter", "Transcoder"]
