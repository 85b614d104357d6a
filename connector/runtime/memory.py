"""Keeps freed memory from staying with the process, where the C library is glibc.

glibc gives each new thread one of up to eight arenas for each core, and each arena keeps the most that it ever held.
Each session has new threads, so the process would grow with every reload and reconnect.

Shown by tests/soak and tests/slow/runtime/test_memory.py.
"""

import ctypes
import os
import platform

ARENAS_MAX = 2
_M_ARENA_MAX = -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def limit_arenas() -> None:
    """Call before any thread starts."""
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, ARENAS_MAX)


def release_free_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
