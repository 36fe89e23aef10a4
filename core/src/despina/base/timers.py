"""Timers finer than the event loop's, which rounds to a millisecond."""

import asyncio
import contextlib
import ctypes
import heapq
import itertools
import math
import os
import struct
import time
from collections.abc import Callable

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME
_SETTING = struct.Struct("4l")  # struct itimerspec: an interval, then the expiry.


class Clock:
    """Uses a timerfd on Linux, and the loop's own timers elsewhere. Times are `time.monotonic_ns()`."""

    def __init__(self, *, fine: bool = True) -> None:
        self._loop = asyncio.get_running_loop()
        self._heap: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._coarse: asyncio.TimerHandle | None = None
        self._descriptor = -1
        with contextlib.suppress(AttributeError, OSError):
            # PyDLL keeps the GIL: these calls never block, and getting it back can take milliseconds.
            self._libc = ctypes.PyDLL(None)
            if fine:
                self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            self._loop.add_reader(self._descriptor, self._fire)

    def call_at(self, when: int, callback: Callable[[], None]) -> None:
        """Never early. There is no cancelling: a callback checks whether it still has work."""
        entry = (when, next(self._order), callback)
        heapq.heappush(self._heap, entry)
        if self._heap[0] is entry:
            self._arm()

    def _arm(self) -> None:
        if self._descriptor >= 0:
            # Setting a timerfd also clears its expiry, so it never has to be read. Zero disarms it.
            expiry = divmod(min(max(self._heap[0][0], 1), 2**62), 1_000_000_000) if self._heap else (0, 0)
            self._libc.timerfd_settime(self._descriptor, _ABSOLUTE, _SETTING.pack(0, 0, *expiry), None)
            return
        if self._coarse is not None:
            self._coarse.cancel()
        if self._heap:
            milliseconds = math.ceil((self._heap[0][0] - time.monotonic_ns()) / 1e6)
            self._coarse = self._loop.call_later(min(milliseconds / 1000, 3600), self._fire)

    def _fire(self) -> None:
        now = time.monotonic_ns()
        try:
            while self._heap and self._heap[0][0] <= now:
                heapq.heappop(self._heap)[2]()
        finally:
            self._arm()

    def close(self) -> None:
        self._heap.clear()
        self._arm()
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1
