"""One GPU's memory in this process, taken from the driver in segments and lent out in pieces.

A segment comes from `cuMemAlloc`, so it can always be exported, which a framework's memory cannot.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import threading
from typing import Protocol

from despina.base.cuda.libcuda import Driver, DriverError, capture_lock

ALIGNMENT = 256
"""What `cuMemAlloc` gives, and so what kernels may assume."""

# The driver packs smaller allocations together, and a handle would then show another process its neighbours.
_PAGE = 2 << 20
_SEGMENT = 16 << 20

_serials = itertools.count()


class DeviceContext(Protocol):
    """What a pool needs of its GPU."""

    cuda: Driver
    index: int
    uuid: str

    def current(self) -> contextlib.AbstractContextManager[None]: ...


class Segment:
    """One allocation from the driver, and the holes in it that are not leased."""

    def __init__(self, gpu: DeviceContext, size: int) -> None:
        with gpu.current():
            self.address = int(gpu.cuda.get("cuMemAlloc_v2", size))
        self.gpu = gpu
        self.size = size
        self.serial = next(_serials)
        self.importers: set[object] = set()
        """Whoever may have it mapped. To free it before they have gone is undefined."""
        self._holes = [(0, size)]

    @functools.cached_property
    def handle(self) -> bytes:
        with self.gpu.current():
            return bytes(self.gpu.cuda.get("cuIpcGetMemHandle", self.address))

    @property
    def idle(self) -> bool:
        return self._holes == [(0, self.size)] and not self.importers

    def cut(self, size: int) -> int | None:
        """Take `size` bytes from the first hole that has them, and return their offset."""
        for index, (start, end) in enumerate(self._holes):
            if end - start >= size:
                self._holes[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def restore(self, start: int, end: int) -> None:
        """Make a piece a hole again, and merge it with the holes beside it."""
        holes = self._holes
        first = last = bisect.bisect(holes, (start, end))
        if first and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if last < len(holes) and holes[last][0] == end:
            end = holes[last][1]
            last += 1
        holes[first:last] = [(start, end)]


_Piece = tuple[Segment, int, int]


class Lease:
    """A piece of a segment. It goes back when this object dies, on whichever thread."""

    private = False
    """Whether it belongs to code that may let go of it while its own kernels are still queued."""
    exposed = False
    """Whether a framework has been given it through DLPack, and so may have queued kernels on it."""

    def __init__(self, pool: "Pool", segment: Segment, offset: int, size: int) -> None:
        self._pool = pool
        self.segment = segment
        self.offset = offset
        self.size = size
        self.address = segment.address + offset

    def __del__(self) -> None:
        # This can interrupt a thread that holds the pool's lock, so it only leaves a note.
        notes = self._pool.unsettled if self.private and self.exposed else self._pool.returned
        notes.append((self.segment, self.offset, self.offset + self.size))


class Pool:
    """Owns one GPU's segments. The lock is never held across a call of the driver, so the event loop can take it."""

    def __init__(self, gpu: DeviceContext) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._segments: list[Segment] = []
        self._size = 0
        self.returned: collections.deque[_Piece] = collections.deque()
        self.unsettled: collections.deque[_Piece] = collections.deque()
        """Pieces that some stream, which one is not known, may still be using."""

    def take(self, size: int) -> Lease:
        """This may wait for the GPU."""
        if (lease := self.take_free(size)) is None and self.unsettled:
            self._settle()
            lease = self.take_free(size)
        if lease is None:
            self.trim()
            lease = self.take_within(size, 1 << 62)
        assert lease is not None
        return lease

    def take_free(self, size: int) -> Lease | None:
        """From the segments that there are, without a call of the driver."""
        size = _round_up(size, ALIGNMENT)
        with self._lock:
            self._restore()
            for segment in self._segments:
                if (offset := segment.cut(size)) is not None:
                    return Lease(self, segment, offset, size)
        return None

    def take_within(self, size: int, limit: int) -> Lease | None:
        """None if the pool would have to grow past `limit` bytes."""
        if (lease := self.take_free(size)) is not None:
            return lease
        size = _round_up(size, ALIGNMENT)
        least = _round_up(size, _PAGE)
        with self._lock:
            # Doubling lets a tensor that grows at each step reuse its segment.
            wanted = min(max(_SEGMENT, 1 << (size - 1).bit_length()), (limit - self._size) // _PAGE * _PAGE)
        if wanted > least:
            with contextlib.suppress(DriverError):
                return self._grow(wanted, size, limit)
        return self._grow(least, size, limit)

    def trim(self) -> None:
        """Freeing waits for the whole GPU, so nothing is freed while another thread captures a graph."""
        if capture_lock.acquire(blocking=False):
            try:
                self._free_idle_segments()
            finally:
                capture_lock.release()

    def _free_idle_segments(self) -> None:
        if self.unsettled:
            self._settle()
        with self._lock:
            self._restore()
            idle = [segment for segment in self._segments if segment.idle]
            self._segments = [segment for segment in self._segments if segment not in idle]
            self._size -= sum(segment.size for segment in idle)
        for segment in idle:
            # After a fault in a kernel every call fails, and the memory goes with the process.
            with contextlib.suppress(DriverError), self._gpu.current():
                self._gpu.cuda.call("cuMemFree_v2", segment.address)

    def _grow(self, by: int, size: int, limit: int) -> Lease | None:
        with self._lock:
            if self._size + by > limit:
                return None
            self._size += by
        try:
            segment = Segment(self._gpu, by)
        except DriverError:
            with self._lock:
                self._size -= by
            raise
        segment.cut(size)
        with self._lock:
            self._segments.append(segment)
        return Lease(self, segment, 0, size)

    def _restore(self) -> None:
        while self.returned:
            segment, start, end = self.returned.popleft()
            segment.restore(start, end)

    def _settle(self) -> None:
        """Wait for every stream of the GPU, after which the `unsettled` pieces are safe to reuse.

        While another thread captures a graph they stay as they are, and the pool grows instead.
        """
        if not capture_lock.acquire(blocking=False):
            return
        with self._lock:
            pieces = [self.unsettled.popleft() for _ in range(len(self.unsettled))]
        try:
            with self._gpu.current():
                self._gpu.cuda.call("cuCtxSynchronize")
        except DriverError:
            self.unsettled.extend(pieces)
        else:
            self.returned.extend(pieces)
        finally:
            capture_lock.release()


def _round_up(size: int, step: int) -> int:
    """Even an empty tensor needs an address."""
    return max(-(-size // step), 1) * step
