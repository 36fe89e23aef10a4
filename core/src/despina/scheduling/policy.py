"""The dynamic batcher's extension point."""

from collections.abc import Collection

from despina.base.records import Request, Response
from despina.scheduling.decision import BatchRule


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
