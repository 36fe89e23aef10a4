"""Padded batching's choice of requests: those close in length to the oldest."""

import itertools
import weakref
from collections.abc import Collection

from despina.plugins.gateway import Request
from despina.plugins.scheduling import BatchPolicy, BatchRule, Queue

# The share of a batch that may be padding. Past it, the padding costs a CPU more than batching saves.
DEFAULT_WASTE = 0.05

# How far ahead to look, which keeps the cost of a choice independent of the queue's length.
_BATCHES_AHEAD, _LEAST_AHEAD = 4, 128


class LengthGrouper(BatchPolicy):
    """The request at the front always goes. One that others have overtaken for `patience` is overtaken no more."""

    def __init__(self, queue: Queue, patience: int, waste: float = DEFAULT_WASTE) -> None:
        self._queue = queue
        self._patience = patience
        self._waste = waste
        self._passed_over: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()

    def select(self, candidates: Collection[Request], rule: BatchRule, now: int) -> list[Request]:
        max_rows = rule.max_rows
        window = list(itertools.islice(candidates, max(_BATCHES_AHEAD * max_rows, _LEAST_AHEAD)))
        if not window:
            return []
        first = window[0]
        others = window[1:]
        in_order = any(now - self._passed_over.get(request, now) >= self._patience for request in others)
        if not in_order:
            others.sort(key=lambda request: abs(request.length - first.length))
        chosen = {first}
        rows, longest, filled = first.rows, first.length, first.rows * first.length
        for request in others:
            more_rows, more_filled = rows + request.rows, filled + request.rows * request.length
            length = max(longest, request.length)
            fits = more_rows <= max_rows and more_filled >= (1 - self._waste) * more_rows * length
            if fits and request.key == first.key:
                chosen.add(request)
                rows, longest, filled = more_rows, length, more_filled
            elif in_order:
                break
        return [request for request in window if request in chosen]

    def batch_started(self, instance: int, batch: list[Request], now: int) -> None:
        """Note the requests that this batch overtakes."""
        leaving = set(batch)
        for request in itertools.takewhile(lambda request: request is not batch[-1], self._queue):
            if request not in leaving:
                self._passed_over.setdefault(request, now)
