"""Durations that are cheap to record: each is appended to an array, and numpy counts them by the hundred."""

import collections
import itertools
import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from time import monotonic_ns

import numpy as np

BACKLOG = 512
"""How many durations may wait in `Distribution.fresh`."""

# A summary covers the last minute, and forgets a fifth of it at a time.
_SLOT, _SLOTS = 12_000_000_000, 5


class Distribution:
    """Nanoseconds, as a histogram with the upper `bounds` and, if it is given a `window`, as recent quantiles."""

    __slots__ = ("_count", "_counts", "_total", "bounds", "fresh", "window")

    def __init__(self, bounds: Sequence[int] = ()) -> None:
        self.fresh = array("q")
        """Hot paths append here themselves, and call `fold` past `BACKLOG`."""
        self.window: Window | None = None
        self.bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._count = self._total = 0

    def add(self, duration: int, times: int = 1) -> None:
        self.fresh.extend((duration,) * times)
        if len(self.fresh) > BACKLOG:
            self.fold()

    def fold(self) -> None:
        if not self.fresh:
            return
        values = np.sort(self.fresh)
        del self.fresh[:]
        self._count += len(values)
        self._total += int(values.sum())
        below = [*values.searchsorted(self.bounds, side="right").tolist(), len(values)]
        self._counts = [old + new for old, new in zip(self._counts, below, strict=True)]
        if self.window is not None:
            self.window.add(values, monotonic_ns())

    @property
    def count(self) -> int:
        return self._count + len(self.fresh)

    @property
    def total(self) -> int:
        return self._total + sum(self.fresh)

    def cumulative(self) -> list[int]:
        """How many were at most each bound, and then how many there were."""
        self.fold()
        return self._counts

    def quantiles(self, wanted: Sequence[float]) -> dict[float, float]:
        assert self.window is not None
        self.fold()
        return dict(zip(wanted, self.window.quantiles(wanted, monotonic_ns()), strict=True))


class Window:
    """The last minute's durations in microseconds, rounded to three digits so that their number is bounded."""

    def __init__(self) -> None:
        self._slots: dict[int, collections.Counter[int]] = {}

    def add(self, nanoseconds: "np.typing.NDArray[np.int64]", now: int) -> None:
        values = nanoseconds // 1000
        step = 10 ** np.maximum(np.log10(np.maximum(values, 1)).astype(np.int64) - 2, 0)
        self._expire(now)
        slot = self._slots.setdefault(now // _SLOT, collections.Counter())
        slot.update(((values + step // 2) // step * step).tolist())

    def _expire(self, now: int) -> None:
        self._slots = {slot: counts for slot, counts in self._slots.items() if slot > now // _SLOT - _SLOTS}

    def quantiles(self, wanted: Sequence[float], now: int) -> list[float]:
        """NaN where nothing recent is known."""
        self._expire(now)
        merged: collections.Counter[int] = collections.Counter()
        for counts in self._slots.values():
            merged.update(counts)
        if not merged:
            return [math.nan] * len(wanted)
        values = sorted(merged)
        ranks = list(itertools.accumulate(merged[value] for value in values))
        return [values[bisect_left(ranks, quantile * ranks[-1])] for quantile in wanted]
