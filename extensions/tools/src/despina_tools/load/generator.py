"""Decides when requests start, and keeps the time that each took."""

import array
import asyncio
import collections
import dataclasses
import functools
import itertools
import random
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from despina.plugins.errors import Unavailable
from despina.plugins.tasks import FineClock
from despina_tools.client.wire import sequence_step
from despina_tools.load.link import Lane, LoadLink

MAX_IN_FLIGHT = 4096
_now = time.monotonic_ns
_samples = functools.partial(array.array, "q")


@dataclass(frozen=True)
class Level:
    """A closed loop of `concurrency` clients, or else an open one of `rate` requests a second."""

    concurrency: int = 0
    rate: float = 0
    poisson: bool = False


@dataclass(frozen=True)
class Script:
    """The queries of one sequence, by index. They repeat if it is longer than they are."""

    queries: Sequence[int]
    length: int


@dataclass
class Window:
    """What ended in a span of time. Times are nanoseconds."""

    duration: int = 0
    cpu: int = 0
    latencies: "array.array[int]" = field(default_factory=_samples)
    firsts: "array.array[int]" = field(default_factory=_samples)
    gaps: "array.array[int]" = field(default_factory=_samples)
    delays: "array.array[int]" = field(default_factory=_samples)
    """How long after its scheduled time each request was sent."""
    sequences: int = 0
    errors: collections.Counter[str] = field(default_factory=collections.Counter)

    def __add__(self, other: "Window") -> "Window":
        return Window(*(getattr(self, each.name) + getattr(other, each.name) for each in dataclasses.fields(self)))

    @property
    def throughput(self) -> float:
        return len(self.latencies) * 1e9 / self.duration


class Generator:
    """One level of load. It runs from `start` until `stop`, or until `count` requests have ended."""

    def __init__(self, link: LoadLink, level: Level, scripts: Sequence[Script] = (), text_ids: bool = False) -> None:
        link.listener = self
        self.window = Window()
        self.in_flight = 0
        self.throttled = False
        """Whether the schedule ever had to wait for `MAX_IN_FLIGHT`."""
        self._link = link
        self._level = level
        self._scripts = scripts
        self._order = itertools.cycle(range(len(scripts or link.queries)))
        # They fit an INT32 control input, and are unlikely to be another client's.
        numbers = itertools.count(1 + secrets.randbelow(2**30))
        self._ids: Iterator[int | str] = map(str, numbers) if text_ids else numbers
        self._idle: collections.deque[Lane] = collections.deque()
        self._random = random.Random(0)
        self._left: float = 0
        self._due: float = 0
        self._parked = False
        self._clock: FineClock | None = None
        self._quiet = asyncio.Event()
        self._began = self._cpu = self._heard = 0

    def start(self, count: int | None = None) -> None:
        self._left = float("inf") if count is None else count
        self._quiet.clear()
        self.cut()
        self._heard = _now()
        if self._level.concurrency:
            for _ in range(int(min(self._level.concurrency, self._left))):
                self._send(self._idle.popleft() if self._idle else Lane(), _now())
        else:
            self._clock = self._clock or FineClock()
            self._due = _now()
            self._tick()

    def cut(self) -> Window:
        """End the window and begin another."""
        window, self.window = self.window, Window()
        now, cpu = _now(), time.thread_time_ns()
        window.duration, window.cpu = max(now - self._began, 1), cpu - self._cpu
        self._began, self._cpu = now, cpu
        return window

    async def wait(self, seconds: float) -> bool:
        """Whether all requests ended within that time."""
        try:
            await asyncio.wait_for(self._quiet.wait(), seconds)
        except TimeoutError:
            endpoint = self._link.endpoint
            if self.in_flight and _now() - self._heard > endpoint.timeout * 1e9:
                raise Unavailable(
                    f"{endpoint} has answered none of {self.in_flight} requests for {endpoint.timeout:g} s"
                ) from None
        return self._quiet.is_set()

    async def stop(self) -> None:
        """Wait for the requests in flight, and end the open sequences, so that the server is left idle."""
        self._left = 0
        self._quiet.clear()
        while True:
            # Sequences that wait for a slot need those that hold one to end.
            for lane in [lane for lane in self._idle if lane.remaining]:
                self._idle.remove(lane)
                lane.remaining = 1
                self._send(lane, _now())
            if not self.in_flight:
                return
            if await self.wait(0.02):
                self._quiet.clear()

    def close(self) -> None:
        self._left = 0
        if self._clock is not None:
            self._clock.close()

    def _tick(self) -> None:
        now, level = _now(), self._level
        # In bursts, so that replies are read even when the schedule cannot be kept.
        for _ in range(256):
            if self._due > now or self._left <= 0:
                break
            if self.in_flight >= MAX_IN_FLIGHT:
                self.throttled = self._parked = True
                return
            self.window.delays.append(now - int(self._due))
            self._send(self._idle.popleft() if self._idle else Lane(), int(self._due))
            self._due += 1e9 * (self._random.expovariate(level.rate) if level.poisson else 1 / level.rate)
        if self._left > 0 and self._clock is not None:
            self._clock.call_at(max(int(self._due), now + 1), self._tick)

    def _send(self, lane: Lane, start: int) -> None:
        if not self.in_flight:
            self._heard = _now()
        self._left -= 1
        self.in_flight += 1
        lane.start, lane.last = start, 0
        if not self._scripts:
            self._link.send(lane, next(self._order))
            return
        if not lane.remaining:
            lane.script, lane.position, lane.sequence = next(self._order), 0, next(self._ids)
            lane.remaining = self._scripts[lane.script].length
        queries = self._scripts[lane.script].queries
        step = sequence_step(lane.sequence, lane.position == 0, lane.remaining == 1)
        self._link.send(lane, queries[lane.position % len(queries)], step)
        lane.position += 1
        lane.remaining -= 1

    def responded(self, lane: Lane) -> None:
        self._heard = now = _now()
        if lane.last:
            self.window.gaps.append(now - lane.last)
        else:
            self.window.firsts.append(now - lane.start)
        lane.last = now

    def finished(self, lane: Lane, error: str) -> None:
        self._heard = now = _now()
        self.in_flight -= 1
        window = self.window
        if error:
            window.errors[error if len(window.errors) < 20 or error in window.errors else "other errors"] += 1
        else:
            window.latencies.append(now - lane.start)
            if self._scripts and not lane.remaining:
                window.sequences += 1
        if self._left <= 0:
            if lane.remaining and self.in_flight:
                # Others may be waiting for its slot.
                lane.remaining = 1
                self._send(lane, now)
                return
            self._idle.append(lane)
            if not self.in_flight:
                self._quiet.set()
        elif self._level.concurrency:
            self._send(lane, now)
        else:
            self._idle.append(lane)
            if self._parked:
                self._parked = False
                self._tick()
