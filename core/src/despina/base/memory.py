"""Hands the memory that an unloaded model has freed back to the system."""

import contextlib
import ctypes
from collections.abc import Callable

_M_TRIM_THRESHOLD = -1
_M_MXFAST = 1
_kept: int | None = None


def keep_free_memory(size: int) -> None:
    """Have glibc keep this many free bytes at the end of each arena. Raises if there is no glibc."""
    global _kept
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, size)
    # A freed block in a fast bin stays unmerged, and would keep `release` from shrinking the arena below it.
    mallopt(_M_MXFAST, 0)
    _kept = size


def release(free: Callable[[], None]) -> None:
    """Call `free` while glibc keeps no spare bytes, since `trim_heap` cannot shrink the end of a thread's arena."""
    if _kept is None:
        free()
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 0)
    try:
        free()
    finally:
        mallopt(_M_TRIM_THRESHOLD, _kept)


def trim_heap() -> None:
    """Return free pages to the system. glibc would keep them, in the arena of a thread that may have ended."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
