"""Anonymous shared memory for large tensors. It has no name, so /dev/shm is not involved and nothing is left behind."""

import collections
import contextlib
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

from despina.base.datatypes import Array

CAPACITY = 256 << 20
"""Address space for each direction of a worker. Only the pages in use take memory."""

THRESHOLD = 64 << 10
"""Below this many bytes the socket is as fast."""

_PIECE = 4 << 20
"""Memory goes back to the system in pieces of this size. The first piece stays, for ordinary traffic."""
_PIECES_IN_A_TRIM = 16  # Nothing else is sent meanwhile.


def create() -> int:
    """A new arena's descriptor, or -1 where the system has none."""
    try:
        descriptor = os.memfd_create("despina")
    except (AttributeError, OSError):
        return -1
    try:
        os.ftruncate(descriptor, CAPACITY)
    except OSError:
        os.close(descriptor)
        return -1
    return descriptor


def create_arenas(closing: contextlib.ExitStack) -> tuple[int, int]:
    """An arena for each direction. `closing` closes the descriptors, which a mapping does not need."""
    pair = create(), create()
    for descriptor in pair:
        if descriptor >= 0:
            closing.callback(os.close, descriptor)
    return pair


class ArenaWriter:
    """Fills blocks and reuses them, since touching fresh pages costs twenty times the copy."""

    def __init__(self, descriptor: int, on_growth: Callable[[], None]) -> None:
        """`on_growth` hears of each block that takes memory which `trim` can give back."""
        self._memory = mmap.mmap(descriptor, CAPACITY) if descriptor >= 0 else None
        self._on_growth = on_growth
        self._resident: set[int] = set()
        """The pieces, after the first, that take memory."""
        self._recent: set[int] = set()
        """Those that have been written since the last trim."""
        self._top = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._lent: dict[int, int] = {}
        self.filled = 0

    def put(self, array: Array) -> int | None:
        """Copy an array into a block and return its offset, or None if it has to go through the socket."""
        if self._memory is None or not THRESHOLD <= array.nbytes <= CAPACITY:
            return None
        size = 1 << (array.nbytes - 1).bit_length()
        if self._free[size]:
            offset = self._free[size].pop()
        else:
            if self._top + size > CAPACITY and not self._lent:
                self._top = 0
                self._free.clear()
            if self._top + size > CAPACITY:
                return None
            offset, self._top = self._top, self._top + size
        self._lent[offset] = size
        self.filled += 1
        if offset + size > _PIECE:
            self._recent.update(_pieces(offset, size))
            self._on_growth()
        np.ndarray(array.shape, array.dtype, self._memory, offset)[...] = array
        return offset

    def release(self, offset: int) -> None:
        self._free[self._lent.pop(offset)].append(offset)

    def trim(self) -> bool:
        """Give back pieces that have lain unused since the last call. Returns whether any still take memory."""
        # At any line the collector may run a finalizer that sends a tensor, so `_recent` is consulted to the last.
        recent, self._recent = self._recent, set()
        self._resident |= recent
        busy = recent.union(*(_pieces(*block) for block in self._lent.copy().items()))
        memory = self._memory
        for piece in sorted(self._resident - busy)[-_PIECES_IN_A_TRIM:]:
            self._resident.remove(piece)
            with contextlib.suppress(AttributeError, OSError):  # Some systems and sandboxes lack it.
                if memory is not None and piece not in self._recent:
                    memory.madvise(mmap.MADV_REMOVE, piece * _PIECE, _PIECE)
        return bool(self._resident or self._recent)

    def close(self) -> None:
        self._memory = None


def _pieces(offset: int, size: int) -> range:
    return range(max(offset // _PIECE, 1), (offset + size - 1) // _PIECE + 1)


class ArenaReader:
    """Lends out the other side's blocks. One is reported as released when the last array that views it has gone."""

    def __init__(self, descriptor: int, on_growth: Callable[[], None]) -> None:
        """`on_growth` hears of each block that takes memory which the other side's `trim` can give back."""
        self._memory = mmap.mmap(descriptor, CAPACITY) if descriptor >= 0 else b""
        self._on_growth = on_growth
        self.released: collections.deque[int] = collections.deque()

    def view(self, offset: int, size: int) -> memoryview:
        block = np.frombuffer(self._memory, np.uint8, size, offset)
        weakref.finalize(block, self.released.append, offset).atexit = False
        if offset + size > _PIECE:
            self._on_growth()
        return block.data

    def take_released(self) -> list[int]:
        offsets = []
        while self.released:
            offsets.append(self.released.popleft())
        return offsets

    def close(self) -> None:
        """The memory and its descriptor go with the last array that views it."""
        self._memory = b""
