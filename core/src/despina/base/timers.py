"""Timers on the event loop. A time is in nanoseconds, as `time.monotonic_ns()` gives it."""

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
from typing import Any, Protocol

SECOND = 1_000_000_000

_TFD_TIMER_ABSTIME = 1
_ITIMERSPEC = struct.Struct("4l")  # An interval and an expiry, each in seconds and nanoseconds.
_LONGEST_LOOP_TIMER = 3600  # Seconds. `Timer` sets a longer one again.


class Handle(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """Tells the time, and wakes the running loop to the nearest millisecond. Tests replace it."""

    def now(self) -> int:
        return time.monotonic_ns()

    def call_at(self, when: int, callback: Callable[[], None]) -> Handle:
        """The callback may come early. Use a `Timer`, which never does."""
        milliseconds = max(math.ceil((when - self.now()) / 1e6), 0)
        return asyncio.get_running_loop().call_later(min(milliseconds / 1000, _LONGEST_LOOP_TIMER), callback)

    async def sleep(self, seconds: float) -> None:
        woken = asyncio.Event()
        timer = Timer(woken.set, self)
        timer.start(seconds)
        try:
            await woken.wait()
        finally:
            timer.cancel()

    def close(self) -> None:
        """Release what the clock holds. Timers that are still running may never fire."""


LOOP_CLOCK = Clock()


class Timer:
    """Calls back once, on the loop, and never early. Starting it again replaces the earlier time."""

    __slots__ = ("_callback", "_clock", "_handle", "when")

    def __init__(self, callback: Callable[[], object], clock: Clock = LOOP_CLOCK) -> None:
        self._callback = callback
        self._clock = clock
        self._handle: Handle | None = None
        self.when: int | None = None
        """When it will fire, or None if it is not running."""

    def start(self, seconds: float) -> None:
        self.start_at(self._clock.now() + int(seconds * SECOND))

    def start_at(self, when: int) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self.when = when
        self._handle = self._clock.call_at(when, self._fire)

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle = self.when = None

    def _fire(self) -> None:
        self._handle = None
        if self.when is not None and self._clock.now() < self.when:
            self.start_at(self.when)
        else:
            self.when = None
            self._callback()


class _Alarm:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class FineClock(Clock):
    """A clock for batching delays, which are often under a millisecond. It uses a timerfd where there is one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._alarms: list[tuple[int, int, _Alarm]] = []
        """A heap. A cancelled alarm stays in it until its time comes or the heap is compacted."""
        self._compact_at = 64
        self._order = itertools.count()
        self._descriptor = -1
        with contextlib.suppress(AttributeError, OSError):
            # PyDLL keeps the GIL: these calls never block, and getting it back can take milliseconds.
            self._libc: Any = ctypes.PyDLL(None)
            self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            self._loop.add_reader(self._descriptor, self._fire)

    def call_at(self, when: int, callback: Callable[[], None]) -> Handle:
        if self._descriptor < 0:
            return super().call_at(when, callback)
        if len(self._alarms) >= self._compact_at:
            self._alarms = sorted(entry for entry in self._alarms if entry[2].callback is not None)
            self._compact_at = max(2 * len(self._alarms), 64)
        alarm = _Alarm(callback)
        heapq.heappush(self._alarms, (when, next(self._order), alarm))
        if self._alarms[0][2] is alarm:
            self._arm()
        return alarm

    def _arm(self) -> None:
        # Setting a timerfd also clears its expiry, so it never has to be read. Zero disarms it.
        expiry = divmod(min(max(self._alarms[0][0], 1), 2**62), SECOND) if self._alarms else (0, 0)
        self._libc.timerfd_settime(self._descriptor, _TFD_TIMER_ABSTIME, _ITIMERSPEC.pack(0, 0, *expiry), None)

    def _fire(self) -> None:
        now = time.monotonic_ns()
        try:
            while self._alarms and self._alarms[0][0] <= now:
                if (callback := heapq.heappop(self._alarms)[2].callback) is not None:
                    callback()
        finally:
            self._arm()

    def close(self) -> None:
        self._alarms.clear()
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1
