"""What every suite shares: two cores, alternating rounds, and the statistics taken from them."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


class BenchmarkError(Exception):
    """A run cannot be made, or cannot be trusted."""


@dataclass(frozen=True)
class Options:
    rounds: int
    seconds: float
    rows: Sequence[str]
    folder: Path
    """Empty, and removed after the suite."""
    server_core: int
    baseline: bool = True
    control: bool = True
    """Without either, a row of `http` or `requests` keeps Despina under one load, which is what a profile needs."""

    @property
    def warm_up(self) -> float:
        return min(self.seconds, 0.3)


@contextlib.contextmanager
def pinned(*cores: int) -> Iterator[None]:
    """Run this thread on these cores. Threads and processes that it starts meanwhile stay there."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def alternate(contenders: Iterable[K], measure: Callable[[K], T], rounds: int) -> Mapping[K, Sequence[T]]:
    """Measure each contender once a round, reversing the order each time so that drift favours none."""
    results: dict[K, list[T]] = {contender: [] for contender in contenders}
    order = list(results)
    for _ in range(rounds):
        for contender in order:
            results[contender].append(measure(contender))
        order.reverse()
    return results


def ratios(ours: Iterable[float], theirs: Iterable[float]) -> list[float]:
    """A machine's speed drifts between rounds, so only figures of the same round are divided."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank, so it is always a value that was seen."""
    ordered = sorted(values)
    if not ordered:
        raise BenchmarkError("no request was answered")
    return ordered[max(math.ceil(len(ordered) * percent / 100), 1) - 1]


@dataclass(frozen=True)
class Load:
    """What one run of a load generator saw of the requests that were answered."""

    rate: float
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, rate: float, latencies_ms: Sequence[float]) -> "Load":
        return cls(rate, percentile(latencies_ms, 50), percentile(latencies_ms, 99))

    @classmethod
    def median(cls, loads: Sequence["Load"]) -> "Load":
        columns = zip(*((load.rate, load.p50_ms, load.p99_ms) for load in loads), strict=True)
        return cls(*(statistics.median(column) for column in columns))


def speedups(ours: Sequence[Load], theirs: Sequence[Load]) -> list[float]:
    return ratios((load.rate for load in ours), (load.rate for load in theirs))
