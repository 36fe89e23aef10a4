"""Measures the memory of worker processes, and hands the server's own back to the system."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterable

import psutil

_M_TRIM_THRESHOLD = -1
_M_MXFAST = 1
_kept: int | None = None


def memory_of(pids: Iterable[int]) -> int:
    """Bytes that would be freed if these processes and their children ended."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            total += sum(map(_own_memory, (parent, *parent.children(recursive=True))))
    return total


def _own_memory(process: psutil.Process) -> int:
    # macOS tells only root which of a process's pages are private, so there the shared ones count too.
    return process.memory_full_info().uss if sys.platform == "linux" else process.memory_info().rss


def keep_free_memory(size: int) -> None:
    """Have glibc keep this many free bytes at the end of each arena. Raises if there is no glibc."""
    global _kept
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, size)
    # A freed block in a fast bin stays unmerged, and would keep `release` from shrinking the arena below it.
    mallopt(_M_MXFAST, 0)
    _kept = size


def release(free: Callable[[], None]) -> None:
    """Call `free` with none kept, since `trim_heap` does not reach the end of a thread's arena."""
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
    """glibc keeps what a model has freed in the arena of a thread that may have ended."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
