"""Hands the memory that an unloaded model or a burst of requests has freed back to the system."""

import contextlib
import ctypes
from collections.abc import Callable

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MXFAST = 1
_BURST = 16 << 20
_CALM_LOOKS = 4
_kept: int | None = None


def tune_allocator() -> None:
    """glibc would hand each large tensor's memory back to the kernel, and fresh pages cost several times the copy."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        keep_free_memory(32 << 20)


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


class Trimmer:
    """Says when to call `trim_heap`. Under steady traffic it never does, since fresh pages are slow."""

    def __init__(self) -> None:
        self._peak = 0
        self._calm_looks = 0

    def burst_has_ended(self, held: int) -> bool:
        """Call it at even intervals, with the most bytes that were held since the last call."""
        self._peak = max(self._peak, held)
        calm = self._peak >= _BURST and held <= self._peak // 4
        self._calm_looks = self._calm_looks + 1 if calm else 0
        if self._calm_looks < _CALM_LOOKS:
            return False
        self._peak, self._calm_looks = held, 0
        return True
