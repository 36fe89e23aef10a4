"""Decides which rows run together, from all the requests that wait. It has no threads and does no I/O.

Requests take turns by the tokens that they have been served, so a long one cannot hold up a short one, nor the
reverse. The request whose turn it is gives its longest row. Rows of about that length, from any request, join it.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, eq=False)
class Item:
    """One row of a batch. A request's row makes several if it is read in windows, or once for each label."""

    length: int
    """In tokens. An image or a recording counts as 1."""
    data: Any
    row: int = 0
    """The row of the request that it came from."""
    kind: Hashable = None
    """Only items of one kind share a batch."""
    result: Any = None

    # Set by the queue.
    job: "Job" = field(init=False, repr=False)
    order: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class BatchLimits:
    tokens: int
    """The most in a batch, with padding. A longer item runs alone."""
    padding: int
    """The most tokens of padding that taking one more item may add."""


@dataclass(slots=True, eq=False)
class Job:
    """A request's place in the queue."""

    owner: Any
    waiting: dict[Item, None]
    """Shortest first."""
    turn: float


def _order(item: Item) -> tuple[int, int]:
    return item.order


class LengthQueue:
    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}
        """Those that have waiting items, oldest first."""
        self.tokens = 0
        """The length of all waiting items."""
        self._by_length: dict[Hashable, list[Item]] = {}
        self._serials = itertools.count()
        self._clock = 0.0
        """The tokens that a request would have been served, had it always been waiting and had its equal share."""

    def append(self, owner: Any, items: Iterable[Item]) -> Job:
        job = Job(owner, {}, self._clock)
        for item in sorted(items, key=lambda item: item.length):
            item.job, item.order = job, (item.length, next(self._serials))
            self._add(item)
        return job

    def put_back(self, item: Item) -> None:
        """For an item that has run only in part. Its request goes behind those that have waited meanwhile."""
        item.job.turn = max(item.job.turn, self._clock)
        self._add(item)

    def _add(self, item: Item) -> None:
        item.job.waiting[item] = self.jobs[item.job] = None
        bisect.insort(self._by_length.setdefault(item.kind, []), item, key=_order)
        self.tokens += item.length

    def next_batch(self, limits: BatchLimits) -> list[Item]:
        """The queue must not be empty."""
        first = next(reversed(min(self.jobs, key=lambda job: job.turn).waiting))
        line = self._by_length[first.kind]
        start = bisect.bisect_left(line, first.order, key=_order)
        end = start + 1
        while True:
            count, width = end - start, line[end - 1].length
            # The padding that the next shorter item would add, and the next longer one.
            shorter = longer = limits.padding + 1
            if start > 0 and (count + 1) * width <= limits.tokens:
                shorter = width - line[start - 1].length
            if end < len(line) and (count + 1) * line[end].length <= limits.tokens:
                longer = count * (line[end].length - width)
            if min(shorter, longer) > limits.padding:
                break
            start, end = (start - 1, end) if shorter <= longer else (start, end + 1)
        batch = line[start:end]
        self._clock += sum(item.length for item in batch) / len(self.jobs)
        for item in batch:
            item.job.turn += item.length
            self._remove(item)
        return batch

    def drop(self, job: Job) -> None:
        for item in list(job.waiting):
            self._remove(item)

    def _remove(self, item: Item) -> None:
        line = self._by_length[item.kind]
        del line[bisect.bisect_left(line, item.order, key=_order)]
        if not line:
            del self._by_length[item.kind]
        del item.job.waiting[item]
        if not item.job.waiting:
            del self.jobs[item.job]
        self.tokens -= item.length
