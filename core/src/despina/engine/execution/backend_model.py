"""A model with instances of its own: hands its scheduler's batches to whichever is free."""

import asyncio
import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from time import monotonic_ns
from typing import Any

from despina.backend.context import SharedObjects
from despina.backend.cores import usable_cores
from despina.base.errors import Code, Error, Unavailable
from despina.base.memory import release
from despina.base.records import Request, Response
from despina.base.timers import Clock
from despina.builtin.private_copies.drift import Drift
from despina.builtin.rate_limiter.plugin import InstanceRateLimiter
from despina.engine.execution.instance import Instance
from despina.engine.execution.model_version import READY, Blueprint, ModelVersion
from despina.hosting.runner import Times
from despina.scheduling.dynamic import DynamicBatcher, Fifo
from despina.scheduling.ordering import Ordering
from despina.scheduling.scheduler import Scheduler
from despina.scheduling.sequence import SequenceBatcher

log = logging.getLogger("despina")

_Deferred = tuple[Callable[..., None], tuple[Any, ...]]

_WORTH_FILLING = 200_000  # Nanoseconds of a batch, from which a fuller one is worth more turns of the loop.
_CLOSE_TIMEOUT = 30.0  # Seconds for a removed instance's own clean-up.


class BackendModel(ModelVersion):
    def __init__(
        self, blueprint: Blueprint, scheduler: Scheduler, clock: Clock, turns: InstanceRateLimiter | None, shared: SharedObjects
    ) -> None:
        super().__init__(blueprint)
        self.scheduler = scheduler
        scheduler.cuts = self.statistics.cuts
        self.instances: list[Instance] = []
        """Those that take requests. The scheduler knows each by its `index`, which is never used again."""
        self.passive: list[Instance] = []
        self.turns = turns
        self._in_order = isinstance(scheduler, Fifo) and turns is None
        self._shares_core = isinstance(scheduler, DynamicBatcher) and _has_one_core()
        self._reads_first = False
        """Whether the next batch waits for the loop to read its sockets. See `_dispatch_when_quiet`."""
        self._shared = shared
        self._sequences = scheduler if isinstance(scheduler, SequenceBatcher) else None
        batching = self.config.get("dynamic_batching") or self.config.get("sequence_batching", {}).get("oldest", {})
        self.ordering = Ordering() if batching.get("preserve_ordering") else None
        self._clock = clock
        self._call_soon = asyncio.get_running_loop().call_soon
        self._idle: list[Instance] = []
        self._leaving: dict[Instance, asyncio.Task[None]] = {}
        self._next_index = 0
        self._planned = False
        self._afterwards: list[_Deferred] | None = None
        self._alarm: int | None = None
        self._outage = ""
        self.drift = Drift(self.source, blueprint.version)
        self._hinted = "dynamic_batching" not in self.config or "despina.pad" in self.config["parameters"]

    def start(self, request: Request) -> None:
        if self._outage:
            raise Unavailable(f"model '{self.name}' is unavailable: {self._outage}")
        sent = False
        try:
            self.scheduler.add(request, request.arrived)
            if self._in_order and self._idle and self._idle[-1].host.queues:
                sent = self.feed(self._idle[-1], monotonic_ns())
        finally:
            # Waiting for the end of this loop turn lets every request that arrived with this one join it.
            if not self._planned and not sent:
                self._planned = True
                self._call_soon(self._dispatch_when_quiet if self._reads_first else self._dispatch_arrivals)

    def _dispatch_when_quiet(self, waited_before: int = 0) -> None:
        """Dispatch once a turn of the loop has brought no more requests, or `max_batch_size` of them wait.

        On one core, reading a request takes the same time from the model whether or not a batch is running. If the
        reading comes first, that request joins the batch.
        """
        waiting = len(self.scheduler)
        if self._idle and waited_before < waiting < self.config["max_batch_size"]:
            self._call_soon(self._dispatch_when_quiet, waiting)
        else:
            self._dispatch_arrivals()

    def _dispatch_arrivals(self) -> None:
        afterwards: list[_Deferred] = []
        self._afterwards = afterwards
        try:
            self.dispatch()
        finally:
            self._afterwards = None
        for function, arguments in afterwards:
            function(*arguments)

    def after_dispatch(self, function: Callable[..., None], *arguments: Any) -> None:
        """In this turn of the loop if that is safe. Each further turn would split the clients into smaller batches."""
        if self._afterwards is None:
            self._call_soon(function, *arguments)
        else:
            self._afterwards.append((function, arguments))

    def dispatch(self) -> None:
        """Bring the scheduler up to date, and give work to every free instance that it has some for."""
        self._planned = False
        scheduler = self.scheduler
        now = monotonic_ns()
        scheduler.expire(now)
        if self._idle and len(scheduler):
            if self.turns is not None:
                self.turns.offer(self._idle)
            else:
                # The instance that worked last goes first: its memory is still in the cache.
                for instance in self._idle[::-1]:
                    self.feed(instance, now)
        if self._in_order and len(self.instances) == 1 and len(scheduler):
            self.instances[0].send_ahead()
        self.settle()

    def feed(self, instance: Instance, now: int) -> bool:
        """Give a free instance its next batch, if there is one."""
        if self._leaving and instance in self._leaving and not self.scheduler.needs(instance.index):
            return False
        batch = self.scheduler.take(instance.index, now)
        if not batch:
            return False
        self._idle.remove(instance)
        if self.ordering is not None:
            for request in batch:
                if request.owner is not None:
                    self.ordering.enter(request)
        instance.execute(batch, now)
        if not self._hinted and "shape" in self.scheduler.cuts:
            self._hint()
        return True

    def settle(self) -> None:
        """Answer what the scheduler has dropped, and set its alarm."""
        scheduler = self.scheduler
        while scheduler.dropped:
            dropped, scheduler.dropped = scheduler.dropped, []
            for request, error in dropped:
                self.fail(request, error, "REJECTED" if error.code is Code.UNAVAILABLE else "OTHER")
                if request.instance is not None:
                    request.instance.forget(request)
        when = scheduler.wake_at()
        if when is not None and (self._alarm is None or when < self._alarm):
            self._alarm = when
            self._clock.call_at(when, functools.partial(self._ring, when))

    def _ring(self, when: int) -> None:
        if when == self._alarm:
            self._alarm = None
            self.dispatch()

    def _hint(self) -> None:
        self._hinted = True
        log.warning(
            "model '%s': requests could not share a batch because their inputs differ in shape or in number. Pad them "
            "in the client, set the parameter 'despina.pad', or set allow_ragged_batch if the model takes ragged input",
            self.name,
        )

    def batch_done(
        self, instance: Instance, batch: list[Request], responses: Sequence[Response | None], started: int, times: Times
    ) -> None:
        now = monotonic_ns()
        self.executed(batch, responses, started, times)
        scheduler = self.scheduler
        if scheduler.follows:
            for request, response in zip(batch, responses, strict=True):
                if response is not None:
                    scheduler.responded(request, response, now)
            scheduler.released(instance.index, batch, now)
        respond = self.respond
        for index, response in enumerate(responses):
            if response is not None:
                respond(batch[index], response, now)
        if instance.ahead:
            return
        if instance.working and not instance.batch:
            self._idle.append(instance)
        if self.turns is not None:
            self.turns.give_back(instance, ask_again=instance.working and len(scheduler) > 0)
        if self._shares_core:
            self._reads_first = times[1] > _WORTH_FILLING and instance.spec.kind == "CPU"
        if self._planned or not (scheduler.follows or len(scheduler)):
            return
        if self._reads_first and len(scheduler):
            self._planned = True
            self._call_soon(self._dispatch_when_quiet)
        else:
            self.dispatch()

    def responded(self, request: Request, response: Response) -> None:
        """A response that was sent on its own."""
        now = monotonic_ns()
        self.scheduler.responded(request, response, now)
        self.respond(request, response, now)
        if self._sequences is not None:
            self.dispatch()

    def rescheduled(self, request: Request) -> None:
        if self._sequences is not None:
            self._sequences.reschedule(request, monotonic_ns())
            self.dispatch()

    def cancel(self, request: Request) -> None:
        self.scheduler.cancel(request)
        if request.instance is not None:
            request.instance.cancel(request)
        self.dispatch()

    def resume(self, request: Request) -> None:
        if request.instance is not None:
            request.instance.resume(request)

    def enrol(self, instance: Instance) -> None:
        instance.index, self._next_index = self._next_index, self._next_index + (not _passive(instance))
        (self.passive if _passive(instance) else self.instances).append(instance)

    def staying(self) -> list[Instance]:
        return [instance for instance in (*self.instances, *self.passive) if instance not in self._leaving]

    def add_instance(self, instance: Instance) -> None:
        """It has been started already."""
        self.enrol(instance)
        if not _passive(instance):
            self.scheduler.add_instance(instance.index, monotonic_ns())
            if instance.working:
                self.instance_up(instance)
            else:
                self.instance_down(instance, Error(instance.trouble))

    def remove_instance(self, instance: Instance) -> None:
        """It first finishes its batch, its streams and its sequences."""
        if not _passive(instance):
            self.scheduler.retire_instance(instance.index)
        self._leaving[instance] = asyncio.create_task(self._see_off(instance))

    async def _see_off(self, instance: Instance) -> None:
        while instance.batch or instance.open or (instance in self.instances and self.scheduler.needs(instance.index)):
            await asyncio.sleep(0.01)
        for group in (self.instances, self.passive, self._idle):
            if instance in group:
                group.remove(instance)
        if self.turns is not None:
            self.turns.leave([instance])
        try:
            await instance.stop(Unavailable(f"instance '{instance.name}' was removed"), _CLOSE_TIMEOUT)
        finally:
            del self._leaving[instance]

    def instance_up(self, instance: Instance) -> None:
        self.drift.started(instance.name)
        if instance in self.instances:
            self._outage = ""
            self._idle.append(instance)
            if self._sequences is not None:
                self._sequences.instance_up(instance.index, monotonic_ns())
            self.dispatch()

    def instance_down(self, instance: Instance, error: Error) -> None:
        if instance in self._idle:
            self._idle.remove(instance)
        if instance in self.instances:
            if self.turns is not None:
                self.turns.give_back(instance, ask_again=False)
            if self._sequences is not None:
                self._sequences.instance_down(instance.index, error)
        if self.instances and all(each.given_up for each in self.instances):
            self._outage = instance.trouble
            self.scheduler.drop_all(Unavailable(f"model '{self.name}' is unavailable: {self._outage}"))
        self.dispatch()

    async def health(self) -> tuple[str, str]:
        if self._outage:
            return "UNAVAILABLE", self._outage
        troubles = [instance.trouble for instance in self.instances if not instance.working]
        if len(troubles) == len(self.instances) > 0:
            return "LOADING", troubles[0]
        probes = [instance.probe() for instance in self.instances if instance.working and instance.probes]
        for complaint in await asyncio.gather(*probes) if probes else ():
            if complaint:
                return "UNAVAILABLE", complaint
        reason = troubles[0] if troubles else self.drift.reason
        return ("READY", reason) if reason else READY

    @property
    def probed(self) -> bool:
        """Whether `health` has to ask the model."""
        return any(instance.probes for instance in self.instances)

    @property
    def broken(self) -> bool:
        return any(instance.given_up for instance in self.instances)

    @property
    def pending(self) -> int:
        return len(self.scheduler) + sum(
            each.owner is not None for instance in self.instances for each in instance.ahead
        )

    @property
    def open_sequences(self) -> int:
        return 0 if self._sequences is None else self._sequences.open_sequences

    def requests(self) -> Iterable[Request]:
        yield from self.scheduler.waiting()
        for instance in self.instances:
            yield from (*instance.batch, *instance.ahead, *instance.open)

    def holds_sequence(self, sequence_id: int | str) -> bool:
        return self._sequences is not None and self._sequences.holds(sequence_id)

    def hurry(self) -> None:
        self.scheduler.hurry()
        self.dispatch()

    async def close(self, timeout: float) -> None:
        self._outage = "it has been unloaded"
        self.drift.stop()
        self._idle.clear()
        error = Unavailable(f"model '{self.name}' was closed before it could answer")
        self.scheduler.drop_all(error)
        self.settle()
        instances = self.instances + self.passive
        for instance, task in list(self._leaving.items()):
            if instance in instances:
                task.cancel()
        if self.turns is not None:
            self.turns.leave(self.instances)
        await asyncio.gather(*(instance.stop(error, timeout) for instance in instances))
        await asyncio.gather(*self._leaving.values(), return_exceptions=True)
        self.instances, self.passive = [], []
        # Freeing weights can take long.
        await asyncio.to_thread(release, self._shared.clear)


@functools.cache
def _has_one_core() -> bool:
    return usable_cores() == 1


def _passive(instance: Instance) -> bool:
    return bool(instance.spec.group["passive"])
