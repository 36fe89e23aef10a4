"""The default scheduler, which runs requests one by one, and the dynamic batcher."""

from collections.abc import Iterable, Mapping
from typing import Any

from despina.base.errors import Cancelled, Error, Unavailable
from despina.base.records import Request, Response
from despina.scheduling.deadlines import sooner
from despina.scheduling.decision import Rule, decide
from despina.scheduling.latency import LatencyTarget
from despina.scheduling.lengths import LengthGrouper
from despina.scheduling.padding import Padding
from despina.scheduling.queue import Line, PriorityQueue
from despina.scheduling.scheduler import Scheduler


class Fifo(Scheduler):
    first_in_first_out = True

    def __init__(self) -> None:
        super().__init__()
        self._line = Line()

    def __len__(self) -> int:
        return len(self._line)

    def waiting(self) -> Iterable[Request]:
        return self._line

    def add(self, request: Request, now: int) -> None:
        self._line[request] = None

    def take(self, instance: int, now: int) -> list[Request]:
        return [self._line.popitem(last=False)[0]] if self._line else []

    def cancel(self, request: Request) -> None:
        if request in self._line:
            del self._line[request]
            self.dropped.append((request, Cancelled("the request was cancelled")))

    def drop_all(self, error: Error) -> None:
        self.dropped += [(request, error) for request in self._line]
        self._line.clear()


class DynamicBatcher(Scheduler):
    joins_what_waits = True

    def __init__(
        self, config: Mapping[str, Any], *, grouper: LengthGrouper | None = None, target: LatencyTarget | None = None
    ) -> None:
        super().__init__()
        batching = config["dynamic_batching"]
        max_rows = max(1, config["max_batch_size"])
        self._model = config["name"]
        self._rule = Rule(
            max_rows,
            frozenset(batching.get("preferred_batch_size") or [max_rows]),
            batching.get("max_queue_delay_microseconds", 0) * 1000,
        )
        self._queue = PriorityQueue(self._model, batching)
        self._grouper = grouper
        if grouper is not None and batching.get("preserve_ordering"):
            grouper.patience = 0
        self._padding = Padding.from_config(config)
        self._target = target
        self._timed = target is not None or self._queue.has_timeouts
        self._due: int | None = None
        self.follows = target is not None or self._padding is not None

    def __len__(self) -> int:
        return self._queue.size

    def waiting(self) -> Iterable[Request]:
        return self._queue

    def add(self, request: Request, now: int) -> None:
        if self._target is not None and not self._target.admits(self._queue.rows(request), request.rows, now):
            raise self._shed()
        self._queue.add(request)

    def take(self, instance: int, now: int) -> list[Request]:
        queue, rule = self._queue, self._rule
        if self._target is not None and queue.size:
            while queue.size > 1 and self._target.hopeless(oldest := next(iter(queue)), queue.rows(), now):
                self._drop(oldest, self._shed())
            rule = self._target.rule(next(iter(queue)), queue.rows())
        if self._grouper is None:
            batch, reason, self._due = decide(queue, now, rule)
        else:
            group = self._grouper.choose(queue, rule.max_rows, now)
            batch, reason, self._due = decide(group, now, rule, more=len(group) < queue.size)
        if batch:
            if self._grouper is not None:
                self._grouper.sent(batch, queue, now)
            queue.remove_all(batch)
            if self._padding is not None:
                self._padding.pad(batch)
            self.cuts[reason] += 1
            if self._target is not None:
                self._target.started(instance, batch, now)
        return batch

    def released(self, instance: int, batch: list[Request], now: int) -> None:
        if self._target is not None:
            self._target.finished(instance, batch, now)

    def responded(self, request: Request, response: Response, now: int) -> None:
        if self._padding is not None:
            self._padding.trim(request, response)

    def add_instance(self, instance: int, now: int) -> None:
        if self._target is not None:
            self._target.instances += 1

    def retire_instance(self, instance: int) -> None:
        if self._target is not None:
            self._target.instances -= 1

    def expire(self, now: int) -> None:
        # If an instance is free, `take` follows and sets it again.
        self._due = None
        if not self._timed:
            return
        for request in self._queue.expire(now):
            waited = (now - request.arrived) // 1000
            error = Unavailable(f"Request timeout expired after {waited} microseconds in the queue of '{self._model}'")
            self.dropped.append((request, error))
        while (deadline := self._too_late()) is not None and deadline[0] <= now:
            self._drop(deadline[1], self._shed())

    def stop_delaying(self) -> None:
        self._rule = self._rule._replace(delay=0)

    def wake_at(self) -> int | None:
        if not self._timed:
            return self._due
        when = sooner(self._due, self._queue.next_deadline())
        return when if (deadline := self._too_late()) is None else sooner(when, deadline[0])

    def _too_late(self) -> tuple[int, Request] | None:
        """When the oldest request will have waited out the whole latency target, as it may behind a stuck batch."""
        if self._target is None or (oldest := self._queue.oldest()) is None:
            return None
        return oldest.arrived + self._target.target, oldest

    def cancel(self, request: Request) -> None:
        self._drop(request, Cancelled("the request was cancelled"))

    def drop_all(self, error: Error) -> None:
        for request in list(self._queue):
            self._drop(request, error)

    def _drop(self, request: Request, error: Error) -> None:
        if self._queue.remove(request):
            self.dropped.append((request, error))

    def _shed(self) -> Unavailable:
        assert self._target is not None
        return Unavailable(
            f"model '{self._model}' is too busy to answer within its latency target of {self._target.target / 1e6:g} ms"
        )
