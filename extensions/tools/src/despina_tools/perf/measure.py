"""Holds one level of load until its figures settle."""

import asyncio
import contextlib
import functools
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from despina.plugins.errors import Error
from despina_tools.client.remote import Remote
from despina_tools.load.generator import Generator, Level, Window
from despina_tools.load.workload import Workload
from despina_tools.perf.server_side import Counters, read_counters

SETTLED = 3
"""How many windows in a row must agree. The result is theirs together."""
_FEWEST = 5  # A window lasts until it holds this many requests.


@dataclass(frozen=True)
class Method:
    """How a level of load is measured: in windows until they agree, or by a number of requests."""

    interval: float = 1.0
    tolerance: float = 0.1
    max_windows: int = 10
    percentile: float | None = None
    """The latency that must settle. None is the mean."""
    request_count: int = 0
    """If set, exactly that many requests are sent, and there are no windows."""
    warm_up_count: int = 0


@dataclass(frozen=True)
class Measurement:
    level: Level
    window: Window
    stable: bool | None
    throttled: bool
    before: Counters
    after: Counters
    failures: dict[str, int]
    """Those of every window, including the ones that were discarded."""


def latency_of(window: Window, percentile: float | None) -> float:
    """In milliseconds. A percentile is by nearest rank, so it is a time that was seen."""
    return summary(window.latencies, percentile)


def summary(samples: Sequence[int], percentile: float | None) -> float:
    values = np.asarray(samples)
    if not values.size:
        return float("nan")
    return (
        float(values.mean() if percentile is None else np.percentile(values, percentile, method="inverted_cdf")) / 1e6
    )


def is_stable(windows: Sequence[Window], method: Method) -> bool:
    last = windows[-SETTLED:]
    figures = ([each.throughput for each in last], [latency_of(each, method.percentile) for each in last])
    return len(last) == SETTLED and all(max(values) <= min(values) * (1 + method.tolerance) for values in figures)


async def measure(
    workload: Workload, level: Level, method: Method, remote: Remote, on_window: Callable[[Window], object]
) -> Measurement:
    """`remote` reads the server's statistics, from another thread, while the load goes on."""

    async def counters() -> Counters:
        with contextlib.suppress(Error):
            return await asyncio.to_thread(read_counters, remote, "" if workload.model.steps else workload.model.name)
        return {}

    async with workload.generator(level) as generator:
        if method.warm_up_count:
            await _send_exactly(generator, method.warm_up_count)
        marks, windows = [await counters()], list[Window]()
        if method.request_count:
            window = await _send_exactly(generator, method.request_count)
            return Measurement(level, window, None, generator.throttled, marks[0], await counters(), window.errors)
        generator.start()
        while len(windows) < method.max_windows and not is_stable(windows, method):
            windows.append(await next_window(generator, method.interval))
            marks.append(await counters())
            on_window(windows[-1])
            if not windows[-1].latencies:
                break
    kept = windows[-SETTLED:]
    failures = functools.reduce(operator.add, (each.errors for each in windows))
    total, stable = functools.reduce(operator.add, kept), is_stable(windows, method)
    return Measurement(level, total, stable, generator.throttled, marks[-1 - len(kept)], marks[-1], failures)


async def next_window(generator: Generator, seconds: float, fewest: int = _FEWEST) -> Window:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        await generator.wait(min(left, 1))
    while len(generator.window.latencies) + generator.window.errors.total() < fewest:
        await generator.wait(0.002)
    return generator.cut()


async def _send_exactly(generator: Generator, count: int) -> Window:
    generator.start(count)
    while not await generator.wait(1):
        pass
    window = generator.cut()
    await generator.stop()
    return window
