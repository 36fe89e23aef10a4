"""Spreads long runs of small jobs over several turns of the event loop, so that other connections are served between.

One read can bring thousands of requests, and one hang-up can cancel as many. Code that may have such a run asks
`turn_is_spent` now and then, and passes what is left to `defer`. All runs share one allowance of time a turn. A
request that arrives by itself never asks, and so pays nothing.
"""

import asyncio
import collections
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

# Seconds. The second is short because it recurs in every turn, and another client's request takes up to three turns.
_ALLOWANCE = 0.002
_ALLOWANCE_WHILE_DEFERRING = 0.0005


class _Turns:
    """The allowance and the deferred jobs of one loop."""

    def __init__(self) -> None:
        self.deferred: collections.deque[Callable[[], None]] = collections.deque()
        self.calls: collections.deque[Callable[[], None]] = collections.deque()
        """Those of `call_or_defer`. They may be thousands, so together they have one place among the deferred jobs."""
        self._ends: float | None = None
        """When this turn's allowance ends. None until somebody has asked."""

    def is_spent(self) -> bool:
        if self._ends is None:
            self._begin(_ALLOWANCE)
            return False
        return time.monotonic() > self._ends

    def make_next_call(self) -> None:
        call = self.calls.popleft()
        if self.calls:
            self.deferred.append(self.make_next_call)
        call()

    def _begin(self, allowance: float) -> None:
        self._ends = time.monotonic() + allowance
        asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._ends = None
        if self.deferred:
            self._begin(_ALLOWANCE_WHILE_DEFERRING)
        while self.deferred:
            try:
                self.deferred.popleft()()
            except Exception as error:
                asyncio.get_running_loop().call_exception_handler({"message": "a callback failed", "exception": error})
            if self.is_spent():
                return


_of_loop: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Turns]" = weakref.WeakKeyDictionary()


def _turns() -> _Turns:
    loop = asyncio.get_running_loop()
    return _of_loop.get(loop) or _of_loop.setdefault(loop, _Turns())


def turn_is_spent() -> bool:
    """Whether the loop has worked for the whole allowance since the first such question of this turn."""
    return _turns().is_spent()


def defer(job: Callable[[], None]) -> None:
    """Call `job` in a later turn that has time for it, after those that were deferred earlier."""
    turns = _turns()
    turns.deferred.append(job)
    turns.is_spent()  # The first question of a turn schedules the next.


def call_or_defer(function: Callable[..., None], *arguments: Any) -> None:
    """Call a quick function now or, if this turn is spent, in a later one."""
    turns = _turns()
    if not turns.is_spent():
        function(*arguments)
        return
    if not turns.calls:
        turns.deferred.append(turns.make_next_call)
    turns.calls.append(functools.partial(function, *arguments))


class ReadPacer:
    """Tells a connection that reads a large message when to let the others go first, and for how long.

    The loop would read a busy socket up to 32 times in a row. And one read can take many milliseconds, if it is the
    first to touch its memory.
    """

    def __init__(self) -> None:
        self._spent = 0.0

    def rest_after(self, seconds: float) -> float:
        """Given the time that a read took, the seconds for which to read no more. Mostly 0."""
        self._spent += seconds
        if self._spent <= _ALLOWANCE:
            return 0.0
        spent, self._spent = self._spent, 0.0
        return (spent - _ALLOWANCE) / 2
