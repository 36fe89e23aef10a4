"""Runs long decoding and encoding off the event loop, so that large jobs never queue small ones behind them.

Jobs wait in one of four lanes by their size, and each lane has threads of its own. Within a lane the jobs' owners,
usually models, take turns, so that one with a long line keeps no other waiting for more than a job.

A job's size is often unknown until it runs, as with a compressed body. So code calls `reserve` before it builds
anything large. That charges the job's request, and it restarts the job in a later lane if it has outgrown its own. A
job that reserves must therefore have no effect but its result.

A thread shares the GIL with the loop, so a job must work in pieces: no one call into C may take long.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from despina.base.errors import Cancelled

T = TypeVar("T")

Charge = Callable[[int], None]
"""Counts more bytes for a request, or raises. It is called on the loop."""

# The largest job of each lane in bytes, and its threads. They are few, since each delays the loop's turn at the GIL.
_LANES = ((64 << 10, 2), (4 << 20, 2), (32 << 20, 1), (math.inf, 1))
_CHARGED_AT_ONCE = 1 << 20  # A job asks the loop only when it has this much more, and when it ends.


class _Lane:
    def __init__(self, largest: float, threads: int) -> None:
        self.largest = largest
        self.threads = ThreadPoolExecutor(threads, "codec")
        self._lock = threading.Lock()
        self._lines: dict[Hashable, collections.deque[Callable[[], None]]] = {}
        """Each owner's jobs. The first owner is next."""

    def add(self, owner: Hashable, run: Callable[[], None]) -> None:
        with self._lock:
            self._lines.setdefault(owner, collections.deque()).append(run)
        self.threads.submit(self._run_next)

    def _run_next(self) -> None:
        with self._lock:
            line = self._lines.pop(owner := next(iter(self._lines)))
            run = line.popleft()
            if line:
                self._lines[owner] = line
        run()


_lanes: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, list[_Lane]]" = weakref.WeakKeyDictionary()


class _Current(threading.local):
    job: "_Job | None" = None


_current = _Current()


class _Outgrown(BaseException):
    """Unwinds a job that is too large for its lane. No `except Exception` may stop it."""


class _Job:
    def __init__(
        self,
        size: int,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        charge: Charge | None,
        owner: Hashable,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        if self._loop not in _lanes:
            _lanes[self._loop] = [_Lane(*lane) for lane in _LANES]
        self._lanes = _lanes[self._loop]
        self._owner = owner
        self.future: asyncio.Future[Any] = self._loop.create_future()
        self._function, self._arguments, self._charge = function, arguments, charge
        self._size = size
        self._grown = self._reserved = self._charged = 0
        self._queue(size)

    def _queue(self, size: int) -> None:
        lane = next(lane for lane in self._lanes if size <= lane.largest)
        self._largest = lane.largest
        lane.add(self._owner, self._run)

    def _run(self) -> None:
        result = error = None
        self._grown = self._reserved = 0
        _current.job = self
        try:
            self._check_wanted()
            result = self._function(*self._arguments)
        except _Outgrown:
            self._queue(self._size + self._grown)
            return
        except Exception as fault:
            error = fault
        finally:
            _current.job = None
        self._arguments = ()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._finish, result, error)
        del error  # Its traceback refers to this frame, and a cycle would keep all that the job has built.

    def _check_wanted(self) -> None:
        if self.future.cancelled() or _lanes.get(self._loop) is not self._lanes or self._loop.is_closed():
            raise Cancelled("the request was cancelled")

    def _finish(self, result: Any, error: Exception | None) -> None:
        error = error or self._settle()
        future = self.future
        del self.future  # The same: an error's traceback refers to the job.
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    def _settle(self) -> Exception | None:
        """On the loop, charge what has been reserved since the last time. Returns the refusal, if any."""
        if self._charge is not None and self._reserved > self._charged and not self.future.cancelled():
            try:
                self._charge(self._reserved - self._charged)
            except Exception as refusal:
                return refusal.with_traceback(None)
            self._charged = self._reserved
        return None

    def grow(self, size: int) -> None:
        self._check_wanted()
        self._grown += size
        if self._size + self._grown > self._largest:
            raise _Outgrown

    def reserve(self, size: int) -> None:
        self.grow(size)
        self._reserved += size
        if self._charge is None or self._reserved - self._charged < _CHARGED_AT_ONCE:
            return
        answer: concurrent.futures.Future[None] = concurrent.futures.Future()

        def ask() -> None:
            if (refusal := self._settle()) is None:
                answer.set_result(None)
            else:
                answer.set_exception(refusal)

        self._loop.call_soon_threadsafe(ask)
        while not concurrent.futures.wait([answer], 1).done:
            self._check_wanted()  # A loop that has stopped will never answer.
        try:
            answer.result()
        finally:
            answer = concurrent.futures.Future()  # It holds the refusal, whose traceback holds this frame.


def offload(
    size: int, function: Callable[..., T], *arguments: Any, charge: Charge | None = None, owner: Hashable = None
) -> asyncio.Future[T]:
    """Call a function in a thread. `size` is roughly the bytes that it reads, and `charge` gets what it reserves.

    The jobs of one `owner`, such as a model's name, take turns with those of others.
    """
    return _Job(size, function, arguments, charge, owner).future


def reserve(size: int) -> None:
    """Call it before building this many bytes. It raises if there is no room. Outside a job it does nothing."""
    if (job := _current.job) is not None:
        job.reserve(size)


def expect_work(size: int) -> None:
    """Like `reserve`, for bytes that a job goes through and does not keep. They decide its lane, and cost nothing."""
    if (job := _current.job) is not None:
        job.grow(size)


def stop_offloading() -> None:
    """End the running loop's threads. Their jobs fail as cancelled."""
    for lane in _lanes.pop(asyncio.get_running_loop(), ()):
        lane.threads.shutdown(wait=False)


class InOrder:
    """Calls functions on the loop in the order in which they were added, though some must wait for a job."""

    __slots__ = ("waiting",)

    def __init__(self) -> None:
        self.waiting: collections.deque[tuple[asyncio.Future[Any] | None, Callable[[], None]]] = collections.deque()
        """While it is empty, a caller need not go through `add`."""

    def add(self, then: Callable[[], None], after: asyncio.Future[Any] | None = None) -> None:
        if after is None and not self.waiting:
            then()
            return
        self.waiting.append((after, then))
        if after is not None:
            after.add_done_callback(self._advance)

    def _advance(self, _: object) -> None:
        while self.waiting and ((after := self.waiting[0][0]) is None or after.done()):
            try:
                # It stays in line meanwhile, so that what it adds goes to the end.
                self.waiting[0][1]()
            except Exception as error:
                asyncio.get_running_loop().call_exception_handler({"message": "a callback failed", "exception": error})
            self.waiting.popleft()
