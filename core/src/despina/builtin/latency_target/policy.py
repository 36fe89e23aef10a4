"""A latency target in place of a hand-picked batch size, delay and timeout.

Each request may spend some time on waiting and on the other rows of its batch: its *patience*. The older it is, the
smaller the batch that it can still afford. Cutting every batch to what the oldest can afford would be a trap, since
small batches serve fewer rows a second, and so the queue would only grow older. Instead, when an instance is free, the
policy finds the largest batch whose members would all be in time, and sheds the requests that are too old for a batch
nearly as efficient. This is the "early drop" of the Nexus serving system.

No estimate can keep an instance from working: however slow the model seems, a new request has some patience.
"""

from collections.abc import Mapping
from typing import Any

from despina.builtin.latency_target.cost import CostModel
from despina.plugins.errors import Unavailable
from despina.plugins.gateway import Request
from despina.plugins.scheduling import BatchPolicy, BatchRule, DynamicBatcher

_EFFICIENCY = 0.98  # To save older requests, a batch may shrink until it serves this share of the rows a second.
_LEAST_SHARE, _MOST_SHARE = 0.4, 0.75  # The bounds of `_share`.
_CLOSE = 0.9  # An answer past this share of the target counts as late. The rest is for sockets and the network.
_LATE = 0.005  # The share of late answers to aim for: half of what a 99th percentile allows.
_GAIN = 0.1  # How far `_share` falls when the whole of a large batch is late.
_LONG_QUEUE = 4  # A queue is long if a request has the patience to wait for more full batches than this.
_GROWTH = 4  # A batch has at most this many times the rows of any before it.


class LatencyTarget(BatchPolicy):
    """Times one batcher's batches and arrivals, and from those sets its rule and sheds what would come too late."""

    def __init__(self, batcher: DynamicBatcher, config: Mapping[str, Any], target: int, instances: int) -> None:
        """`target` is in nanoseconds, as all times here are."""
        self._batcher = batcher
        self._queue = batcher.queue
        self._model = config["name"]
        self.target = target
        self._max_rows = max(1, config["max_batch_size"])
        self._has_priorities = config["dynamic_batching"].get("priority_levels", 0) > 1
        self.instances = instances
        self._cost = CostModel(guess=max(target, 1) / 3)
        self._largest = min(self._max_rows, _GROWTH)
        """The most rows to try in a batch."""
        self._share = _MOST_SHARE
        """How much of a request's spare time plans may use. The rest is for batches that take longer than expected."""
        self._started: dict[int, int] = {}
        """For each busy instance, when its batch began."""
        self._finished: list[tuple[int, list[Request]]] = []
        """The batches whose answers are being sent, each with the time at which it began."""
        self._last_arrival = 0
        self._gap = float(target)
        """The moving average of the time between arrivals."""

    def _patience(self, rows: int) -> float:
        """How much longer than a run of its own a request of `rows` may take."""
        alone = self._cost(rows)
        # However close to the target a lone run comes, the model needs batches to keep up.
        return min(self._share * max(self.target - alone, alone), self.target)

    def _affordable(self, request: Request, now: int) -> int:
        """The rows of the largest batch that could start now and answer it in time. Below its own, there is none."""
        spare = request.arrived + self._patience(request.rows) - now
        return min(request.rows + int(spare // self._cost.per_row), max(self._largest, request.rows))

    # Arriving and waiting.

    def admit(self, request: Request, now: int) -> None:
        """Refuse at once what would time out in a long queue. In a short one, the newest are the best to keep."""
        self._gap += 0.05 * (min(now - self._last_arrival, self.target) - self._gap)
        self._last_arrival = now
        batch_time, patience = self._cost(self._max_rows), self._patience(self._max_rows)
        if self._cost.most_rows and _LONG_QUEUE * batch_time < patience:
            batches_ahead = self._queue.rows(request) / self._max_rows / max(self.instances, 1)
            if (batches_ahead + 1) * batch_time > patience:
                raise self._too_busy()

    def expire(self, now: int) -> None:
        # A dispatch follows a batch's answers, so a batch that is timed up to here includes their encoding.
        while self._finished:
            self._learn(*self._finished.pop(), now)
        while (oldest := self._queue.oldest()) is not None and now - oldest.arrived >= self._patience(oldest.rows):
            self._batcher.drop(oldest, self._too_busy())

    def wake_at(self) -> int | None:
        """For requests behind a stuck batch. The dispatches that follow arrivals and batches shed the others."""
        oldest = self._queue.oldest()
        return None if oldest is None else oldest.arrived + self.target

    def _too_busy(self) -> Unavailable:
        message = f"model '{self._model}' is too busy to answer within its latency target of {self.target / 1e6:g} ms"
        if (alone := self._cost(1)) > self.target / 2:
            message += f"; even a batch of one row takes about {alone / 1e6:.1f} ms, so the target may be too low"
        return Unavailable(message)

    # Forming a batch.

    def adjust_rule(self, rule: BatchRule, now: int) -> BatchRule:
        oldest, queued = self._queue.oldest(), self._queue.rows()
        assert oldest is not None
        size = self._affordable(oldest, now)
        if size < min(queued, self._max_rows):
            self._cost.doubt()  # The estimate holds this batch back, and only a larger one could show it to be wrong.
        if size >= min(queued, self._largest):
            return BatchRule(size, (size,), self._delay(oldest, queued))
        size = self._shed_for_a_batch(now)
        return BatchRule(size, (size,), 0)

    def _delay(self, oldest: Request, queued: int) -> int:
        """Wait for another arrival only if that costs those who wait less than a batch of its own would cost it."""
        if self._gap * (queued + 1) >= self._cost.fixed:
            return 0
        longest = (self._patience(oldest.rows) - self._cost.per_row * self._largest) / 2
        return int(max(0.0, min(self._last_arrival + 2 * self._gap - oldest.arrived, longest)))

    def _shed_for_a_batch(self, now: int) -> int:
        """Shed the requests that are too old for an efficient batch, and return the size that the others can afford."""
        front = self._front(now)
        needed = self._cost.smallest_batch(_EFFICIENCY, _largest_in_time(front))
        size, rows = self._largest, 0
        for request, affordable in front:
            if rows and rows + request.rows > size:
                break
            # A request makes way only for those of its own priority or a higher one, which `Queue.rows` counts.
            if affordable >= max(rows + request.rows, min(needed, size, self._queue.rows(request))):
                size, rows = min(size, affordable), rows + request.rows
            elif self._queue.size > 1:
                self._batcher.drop(request, self._too_busy())
        return size

    def _front(self, now: int) -> list[tuple[Request, int]]:
        """The queue with what each request can afford, as far as it takes to fill the largest batch."""
        front, rows = [], 0
        for request in self._queue:
            affordable = self._affordable(request, now)
            front.append((request, affordable))
            if affordable >= self._largest:
                rows += request.rows
                if rows >= self._largest:
                    break
        return front

    # Learning from batches.

    def batch_started(self, instance: int, batch: list[Request], now: int) -> None:
        self._started[instance] = now

    def batch_finished(self, instance: int, batch: list[Request], now: int) -> None:
        self._finished.append((self._started.pop(instance), batch))

    def _learn(self, started: int, batch: list[Request], now: int) -> None:
        rows = sum(request.rows for request in batch)
        self._cost.observe(max(1, rows), max(1, now - started))
        self._largest = min(self._max_rows, _GROWTH * self._cost.most_rows)
        if self._has_priorities:
            # An urgent request that arrives just as a batch starts must be able to wait it out.
            self._largest = min(self._largest, 1 + int(self._patience(1) / 2 / self._cost.per_row))
        late = sum(request.rows for request in batch if now - request.arrived > _CLOSE * self.target)
        step = _GAIN * (_LATE * rows - late) / self._cost.most_rows
        self._share = min(max(self._share + step, _LEAST_SHARE), _MOST_SHARE)

    def instances_changed(self, change: int) -> None:
        self.instances += change


def _largest_in_time(front: list[tuple[Request, int]]) -> int:
    """The rows of the largest batch that all its members can afford."""
    rows = 0
    for request, affordable in sorted(front, key=lambda each: each[1], reverse=True):
        if rows + request.rows > affordable:
            break
        rows += request.rows
    return max(rows, 1)
