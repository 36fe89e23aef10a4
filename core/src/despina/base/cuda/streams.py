"""Streams, events and buffers: what it takes to queue copies without waiting for them.

Every method here expects its GPU to be `current()`.
"""

import collections
import contextlib
import ctypes
import threading
import time
from typing import Any

import numpy as np

from despina.base.cuda.libcuda import (
    EVENT_BLOCKING_SYNC,
    EVENT_DISABLE_TIMING,
    STREAM_NON_BLOCKING,
    DriverError,
    capture_lock,
    driver,
)
from despina.base.datatypes import Array

spare_streams: dict[tuple[int, bool], list[int]] = collections.defaultdict(list)
"""Closed streams, by context and urgency. They are reused, since PyTorch keeps a workspace for each it sees."""


class Event:
    """A point in a stream's work, for which the host or another stream can wait."""

    def __init__(self, *, spin: bool = False) -> None:
        """With `spin`, a thread that waits for it keeps its core busy, and so wakes sooner."""
        self._cuda = driver()
        self.handle = int(self._cuda.get("cuEventCreate", EVENT_DISABLE_TIMING | (0 if spin else EVENT_BLOCKING_SYNC)))

    def wait(self) -> None:
        self._cuda.call("cuEventSynchronize", self.handle)

    def close(self) -> None:
        with contextlib.suppress(DriverError):
            self._cuda.call("cuEventDestroy_v2", self.handle)


class Stream:
    """A queue of work on a GPU, which does not wait for the default stream."""

    def __init__(self, *, urgent: bool = False, spin: bool = False) -> None:
        self._cuda = driver()
        self._spares = spare_streams[self._cuda.get("cuCtxGetCurrent"), urgent]
        self._event = Event(spin=spin)
        try:
            self.handle = self._spares.pop()
        except IndexError:
            least, greatest = ctypes.c_int(), ctypes.c_int()
            self._cuda.call("cuCtxGetStreamPriorityRange", ctypes.byref(least), ctypes.byref(greatest))
            priority = greatest.value if urgent else least.value
            self.handle = int(self._cuda.get("cuStreamCreateWithPriority", STREAM_NON_BLOCKING, priority))

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy. Either address may be in host memory or on any GPU."""
        if size:
            self._cuda.call("cuMemcpyAsync", target, source, size, self.handle)

    def zero(self, target: int, size: int) -> None:
        """Queue the clearing of device memory."""
        self._cuda.call("cuMemsetD8Async", target, 0, size, self.handle)

    def record(self, event: Event) -> None:
        """Make the event stand for all that has been queued so far."""
        self._cuda.call("cuEventRecord", event.handle, self.handle)

    def follow(self, event: Event) -> None:
        """What is queued from now on starts after the event. The host does not wait."""
        self._cuda.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def wait(self) -> None:
        """Wait on the host for all that has been queued. Only one thread at a time may."""
        self.record(self._event)
        self._event.wait()

    def drain(self) -> None:
        """`wait` for any thread that is cleaning up, and has an error to report already."""
        with contextlib.suppress(DriverError):
            self._cuda.call("cuStreamSynchronize", self.handle)

    def close(self) -> None:
        self.drain()
        self._event.close()
        self._spares.append(self.handle)


class Unfinished:
    """The owner of tensors that a stream may still be writing. A reader first calls `order` or `wait`."""

    def __init__(self, event: Event, memory: object) -> None:
        """It borrows `event` until `finish`, and keeps `memory` for good."""
        self._event: Event | None = event
        self._memory = memory
        self._lock = threading.Lock()
        self.finished_at = 0

    def order(self, stream: Stream) -> None:
        """What is queued on the stream from now on starts after the writing. The host does not wait."""
        with self._lock:
            if self._event is not None:
                stream.follow(self._event)

    def wait(self) -> None:
        with self._lock:
            if self._event is not None:
                self._event.wait()

    def finish(self) -> None:
        """The writer has seen the event pass, and may now record it again or destroy it."""
        with self._lock:
            self._event, self.finished_at = None, time.monotonic_ns()


def _size_class(size: int) -> int:
    """The size to allocate: at most a quarter more, so that nearby sizes reuse one block."""
    step = max(256, 1 << max(size.bit_length() - 3, 0))
    return max(-(-size // step), 1) * step


class DeviceBuffer:
    """Memory that grows on demand and is then kept. It must be idle when it grows, and loses its content."""

    def __init__(self) -> None:
        self.address = 0
        self.capacity = 0

    def reserve(self, size: int) -> int:
        """Make room, and return the address. Even an empty tensor needs one."""
        if size > self.capacity or not self.address:
            self.close()
            capacity = _size_class(size)
            self.address = self._allocate(capacity)
            self.capacity = capacity
        return self.address

    def close(self) -> None:
        if self.address:
            # After a fault in a kernel every call fails, and the memory goes with the process.
            with capture_lock, contextlib.suppress(DriverError):
                self._free(self.address)
            self.address = self.capacity = 0

    def _allocate(self, size: int) -> int:
        return int(driver().get("cuMemAlloc_v2", size))

    def _free(self, address: int) -> None:
        driver().call("cuMemFree_v2", address)


class PinnedBuffer(DeviceBuffer):
    """Page-locked host memory, which the GPU copies to and from while the host goes on."""

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> Array:
        """A view, which must not be used once the buffer has grown or closed."""
        return np.ndarray(shape, dtype, self._memory, offset)

    def _allocate(self, size: int) -> int:
        address = int(driver().get("cuMemHostAlloc", size, 0))
        self._memory = memoryview((ctypes.c_ubyte * size).from_address(address))
        return address

    def _free(self, address: int) -> None:
        driver().call("cuMemFreeHost", address)


class PageableBuffer(PinnedBuffer):
    """Ordinary host memory, for a config that turns pinned memory off. The driver then stages each copy itself."""

    def _allocate(self, size: int) -> int:
        array = np.empty(size, np.uint8)
        self._memory = array.data
        return int(array.ctypes.data)

    def _free(self, address: int) -> None:
        del self._memory
