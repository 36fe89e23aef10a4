"""The default scheduler, which runs requests one by one, and the dynamic batcher with its policies."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from despina.base.errors import Cancelled, Error, Unavailable
from despina.base.records import Request, Response
from despina.scheduling.deadlines import sooner
from despina.scheduling.decision import BatchRule, cut_batch
from despina.scheduling.queue import Line, Queue
from despina.scheduling.scheduler import Scheduler


class BatchPolicy:
    """Adjusts what a `DynamicBatcher` does, while the batcher keeps its priorities, limits and timeouts.

    A plugin passes one to `DynamicBatcher.add_policy` in `despina_scheduler`. The batcher calls each of its policies
    in turn, from its own method of the same purpose. Every method is optional.
    """

    def admit(self, request: Request, now: int) -> None:
        """A request is about to be queued. Raise an `Error` to refuse it, or change its `key`."""

    def adjust_rule(self, rule: BatchRule, now: int) -> BatchRule:
        """The sizes and the delay for the next batch. The queue is not empty, and must not be left empty."""
        return rule

    def select(self, candidates: Collection[Request], rule: BatchRule, now: int) -> Collection[Request]:
        """The waiting requests, in queue order, from whose front the batch is cut. Every rule is final by now."""
        return candidates

    def batch_started(self, instance: int, batch: list[Request], now: int) -> None:
        """A batch has been chosen, and is about to leave the queue. Its inputs may still be replaced."""

    def responded(self, request: Request, response: Response) -> None:
        """The model has given a response, which may still be changed here before the caller gets it."""

    def batch_finished(self, instance: int, batch: list[Request], now: int) -> None:
        """The instance has returned from this batch, or has died in it."""

    def instances_changed(self, change: int) -> None:
        """A reload has added an instance (1) or retired one (-1)."""

    def expire(self, now: int) -> None:
        """Act on the policy's own timeouts, with `DynamicBatcher.drop`."""

    def wake_at(self) -> int | None:
        """When `expire` must next be called."""
        return None


class Fifo(Scheduler):
    """The scheduler of a config that names none: each batch is the oldest request."""

    first_in_first_out = True

    def __init__(self) -> None:
        super().__init__()
        self._line = Line()

    def __len__(self) -> int:
        return len(self._line)

    def waiting(self) -> Iterable[Request]:
        return self._line

    def append(self, request: Request, now: int) -> None:
        self._line[request] = None

    def next_batch(self, instance: int, now: int) -> list[Request]:
        return [self._line.popitem(last=False)[0]] if self._line else []

    def cancel(self, request: Request) -> None:
        if request in self._line:
            del self._line[request]
            self.dropped.append((request, Cancelled("the request was cancelled")))

    def drop_all(self, error: Error) -> None:
        self.dropped += [(request, error) for request in self._line]
        self._line.clear()


class DynamicBatcher(Scheduler):
    """The scheduler of `dynamic_batching`: it owns a `Queue`, and cuts batches from its front by a `BatchRule`."""

    joins_what_waits = True
    expects_equal_shapes = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self._model = config["name"]
        self._rule = BatchRule.from_config(config["dynamic_batching"], config["max_batch_size"])
        self.queue = Queue(self._model, config["dynamic_batching"])
        """For policies to read."""
        self._policies: list[BatchPolicy] = []
        self._timed = self.queue.has_timeouts
        self._due: int | None = None
        """When the queue delay of the batch that is forming runs out."""

    def add_policy(self, policy: BatchPolicy) -> None:
        """Call it before the first request, in `despina_scheduler`."""
        self._policies.append(policy)
        self.observes_results = self._timed = True

    def drop(self, request: Request, error: Error) -> None:
        """Fail a request if it still waits."""
        if self.queue.remove(request):
            self.dropped.append((request, error))

    def __len__(self) -> int:
        return self.queue.size

    def waiting(self) -> Iterable[Request]:
        return self.queue

    def append(self, request: Request, now: int) -> None:
        for policy in self._policies:
            policy.admit(request, now)
        self.queue.append(request)

    def next_batch(self, instance: int, now: int) -> list[Request]:
        queue, rule = self.queue, self._rule
        if self._policies and queue.size:
            for policy in self._policies:
                rule = policy.adjust_rule(rule, now)
            candidates: Collection[Request] = queue
            for policy in self._policies:
                candidates = policy.select(candidates, rule, now)
            batch, reason, self._due = cut_batch(candidates, now, rule, more=len(candidates) < queue.size)
        else:
            batch, reason, self._due = cut_batch(queue, now, rule)
        if batch:
            for policy in self._policies:
                policy.batch_started(instance, batch, now)
            queue.remove_all(batch)
            self.cuts[reason] += 1
        return batch

    def responded(self, request: Request, response: Response, now: int) -> None:
        for policy in self._policies:
            policy.responded(request, response)

    def batch_finished(self, instance: int, batch: list[Request], now: int) -> None:
        for policy in self._policies:
            policy.batch_finished(instance, batch, now)

    def add_instance(self, instance: int, now: int) -> None:
        for policy in self._policies:
            policy.instances_changed(1)

    def retire_instance(self, instance: int) -> None:
        for policy in self._policies:
            policy.instances_changed(-1)

    def expire(self, now: int) -> None:
        # If an instance is free, `next_batch` follows and sets it again.
        self._due = None
        if not self._timed:
            return
        for request in self.queue.expire(now):
            waited = (now - request.arrived) // 1000
            error = Unavailable(f"Request timeout expired after {waited} microseconds in the queue of '{self._model}'")
            self.dropped.append((request, error))
        for policy in self._policies:
            policy.expire(now)

    def stop_delaying(self) -> None:
        self._rule = self._rule._replace(delay=0)

    def wake_at(self) -> int | None:
        if not self._timed:
            return self._due
        when = sooner(self._due, self.queue.next_deadline())
        for policy in self._policies:
            when = sooner(when, policy.wake_at())
        return when

    def cancel(self, request: Request) -> None:
        self.drop(request, Cancelled("the request was cancelled"))

    def drop_all(self, error: Error) -> None:
        for request in list(self.queue):
            self.drop(request, error)
