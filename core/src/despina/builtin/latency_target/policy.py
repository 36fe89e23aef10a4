"""A latency target in place of a hand-picked delay: learns what a batch costs, and sizes, waits and sheds by it."""

from collections.abc import Mapping
from typing import Any

from despina.plugins.errors import Unavailable
from despina.plugins.gateway import Request
from despina.plugins.scheduling import BatchPolicy, BatchRule, DynamicBatcher

_MEMORY = 0.95  # The weight that the past keeps at each new observation.
_HEADROOM = (0.5, 0.8)  # The share of the target that plans may use. The rest is for the wire and for noise.


class CostModel:
    """A batch's time as `fixed + per_row * rows`, fitted by least squares in which older batches count less."""

    def __init__(self) -> None:
        self.fixed = self.per_row = 0.0
        self.most_rows = 0
        # Until sizes differ, assume that batching pays. The opposite belief would never be put to the test.
        self._fixed_share = 0.9
        self._weight = self._rows = self._time = self._rows_squared = self._time_squared = self._product = 0.0

    def __call__(self, rows: float) -> float:
        return self.fixed + self.per_row * rows

    def observe(self, rows: int, time: float) -> None:
        if self._weight > 3:
            time = min(time, 3 * self(rows))  # One stall says little about the next batch.
        self._weight = self._weight * _MEMORY + 1
        self._rows = self._rows * _MEMORY + rows
        self._time = self._time * _MEMORY + time
        self._rows_squared = self._rows_squared * _MEMORY + rows * rows
        self._time_squared = self._time_squared * _MEMORY + time * time
        self._product = self._product * _MEMORY + rows * time
        mean_rows, mean_time = self._rows / self._weight, self._time / self._weight
        variance = self._rows_squared / self._weight - mean_rows**2
        if variance > 0.04 * mean_rows**2:
            slope = (self._product / self._weight - mean_rows * mean_time) / variance
            noise = max(self._time_squared / self._weight - mean_time**2 - slope**2 * variance, 0.0)
            # Noisy times could make batching look useless by chance, so the slope is taken one standard error lower.
            slope -= (noise / variance / self._weight) ** 0.5
            fixed = min(max(mean_time - slope * mean_rows, 0.0), 0.98 * mean_time)
            self._fixed_share = fixed / (fixed + (mean_time - fixed) / mean_rows)
        # With one size seen, only the scale can be learnt.
        one_row = mean_time / (self._fixed_share + (1 - self._fixed_share) * mean_rows)
        self.fixed, self.per_row = self._fixed_share * one_row, (1 - self._fixed_share) * one_row
        self.most_rows = max(self.most_rows, rows)

    def doubt(self) -> None:
        """Assume that a little more of a batch's time is fixed, so that a larger batch is tried in the end."""
        self._fixed_share += 0.002 * (0.98 - self._fixed_share)


class LatencyTarget(BatchPolicy):
    """Times one batcher's batches and arrivals, and from those sets its rule and sheds what would come too late."""

    def __init__(self, batcher: DynamicBatcher, config: Mapping[str, Any], target: int, instances: int) -> None:
        """`target` is in nanoseconds, as all times here are."""
        self._batcher = batcher
        self._model = config["name"]
        self.target = target
        self._max_rows = max(1, config["max_batch_size"])
        self.instances = instances
        self._cost = CostModel()
        self._share = _HEADROOM[1]
        self._running: dict[int, tuple[int, int]] = {}
        """For each busy instance, when its batch began and how many rows it has."""
        self._last_arrival: int | None = None
        self._gap = float(target)
        """The moving average of the time between arrivals."""

    @property
    def _budget(self) -> float:
        return self._share * self.target

    @property
    def _largest(self) -> int:
        """A request may wait out one batch and then run in the next, so each gets half the budget."""
        cost = self._cost
        if not cost.per_row:
            return 1
        # If even the fixed part takes that long, smaller batches would only lose throughput.
        room = max(self._budget / 2 - cost.fixed, min(self._budget - cost.fixed, cost.fixed))
        return max(1, min(self._max_rows, 2 * cost.most_rows, int(room / cost.per_row)))

    def admit(self, request: Request, now: int) -> None:
        if not self._has_time_for(self._batcher.queue.rows(request), request.rows, now):
            raise self._too_busy()

    def adjust_rule(self, rule: BatchRule, now: int) -> BatchRule:
        queue = self._batcher.queue
        while queue.size > 1 and self._hopeless(first := next(iter(queue)), queue.rows(), now):
            self._batcher.drop(first, self._too_busy())
        return self._rule(next(iter(queue)), queue.rows())

    def expire(self, now: int) -> None:
        """Shed the requests that have waited out the whole target, as they may behind a stuck batch."""
        while (oldest := self._batcher.queue.oldest()) is not None and oldest.arrived + self.target <= now:
            self._batcher.drop(oldest, self._too_busy())

    def wake_at(self) -> int | None:
        oldest = self._batcher.queue.oldest()
        return None if oldest is None else oldest.arrived + self.target

    def instances_changed(self, change: int) -> None:
        self.instances += change

    def _too_busy(self) -> Unavailable:
        return Unavailable(
            f"model '{self._model}' is too busy to answer within its latency target of {self.target / 1e6:g} ms"
        )

    def _has_time_for(self, queued: int, rows: int, now: int) -> bool:
        """Whether a request of `rows` can be answered in time behind `queued` rows."""
        if self._last_arrival is not None:
            self._gap += (1 - _MEMORY) * (min(now - self._last_arrival, self.target) - self._gap)
        self._last_arrival = now
        wait = 0.0
        if len(self._running) >= max(self.instances, 1):
            wait = max(0.0, min(start + self._cost(size) for start, size in self._running.values()) - now)
        elif not queued:
            return True  # An idle instance always works, which also corrects an estimate that has grown too high.
        ahead, own = divmod(queued + rows - 1, self._largest)
        wait += ahead // max(self.instances, 1) * self._cost(self._largest)
        return wait + self._cost(own + 1) <= self._budget

    def _hopeless(self, request: Request, queued: int, now: int) -> bool:
        """Whether a waiting request would miss the target in the batch that starts now."""
        return now - request.arrived + self._cost(min(queued, self._largest)) > (self._budget + self.target) / 2

    def _rule(self, oldest: Request, queued: int) -> BatchRule:
        """Wait for another arrival only if that costs those who wait less than a batch of its own would cost it."""
        largest = self._largest
        delay = 0
        if self._last_arrival is not None and self._gap * (queued + 1) < self._cost.fixed:
            slack = (self._budget - self._cost(largest)) / 2
            delay = int(max(0.0, min(self._last_arrival + 2 * self._gap - oldest.arrived, slack)))
        return BatchRule(largest, (largest,), delay)

    def batch_started(self, instance: int, batch: list[Request], now: int) -> None:
        self._running[instance] = (now, sum(request.rows for request in batch))

    def batch_finished(self, instance: int, batch: list[Request], now: int) -> None:
        start, rows = self._running.pop(instance)
        self._cost.observe(rows, max(1, now - start))
        if self._largest == 1:
            self._cost.doubt()  # Lone rows teach nothing about batches, so a pair must get a try now and then.
        # Settles where about one request in two hundred comes close to the target.
        close = sum(now - request.arrived > 0.9 * self.target for request in batch) / len(batch)
        self._share = min(max(self._share + 0.1 * (0.005 - close), _HEADROOM[0]), _HEADROOM[1])
