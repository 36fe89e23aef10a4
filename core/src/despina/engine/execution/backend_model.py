"""A version that a backend runs: it hands its scheduler's batches to whichever of its instances is free."""

import asyncio
import contextlib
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
from despina.base.timers import Clock, Timer
from despina.base.turns import defer, turn_is_spent
from despina.engine.execution.instance import Instance
from despina.engine.execution.instance_set import InstanceSet
from despina.engine.execution.limiter import InstanceLimiter
from despina.engine.execution.model_version import Health, ModelVersion, Readiness, VersionDescription
from despina.engine.execution.scheduler_faults import SchedulerFaults
from despina.hosting.runner import Times
from despina.scheduling.ordering import Ordering
from despina.scheduling.scheduler import Scheduler

log = logging.getLogger("despina")

_Deferred = tuple[Callable[..., None], tuple[Any, ...]]

_WORTH_FILLING = 200_000  # Nanoseconds of a batch, from which a fuller one is worth more turns of the loop.
_ANSWERED_AT_ONCE = 64


class BackendModel(ModelVersion):
    """Owns a scheduler and an `InstanceSet`, and joins the two.

    Requests go into the scheduler as they come. At the end of that turn of the loop, and whenever an instance
    finishes or the scheduler's timer fires, `dispatch` gives a batch to each free instance. Instances report back
    through `batch_done`, `responded`, `instance_up` and `instance_down`.
    """

    def __init__(
        self,
        description: VersionDescription,
        scheduler: Scheduler,
        clock: Clock,
        limiter: InstanceLimiter | None,
        shared: SharedObjects,
    ) -> None:
        super().__init__(description)
        self.scheduler = scheduler
        scheduler.cuts = self.statistics.cuts
        self.limiter = limiter
        self.instance_set = members = InstanceSet(scheduler, limiter, self.activity)
        self.instances, self._idle, self._leaving = members.active, members.idle, members.leaving
        self._shared = shared
        batching = self.config.get("dynamic_batching") or self.config.get("sequence_batching", {}).get("oldest", {})
        self._ordering = Ordering() if batching.get("preserve_ordering") else None
        self._runs_in_arrival_order = scheduler.first_in_first_out and limiter is None
        self._is_eager = self.config.get("optimization", {}).get("eager_batching", False)
        # These would lose their say over what runs next, or count on one batch at a time.
        self._may_overlap = (
            (scheduler.first_in_first_out or scheduler.joins_what_waits)
            and not scheduler.observes_results
            and limiter is None
            and (self._is_eager or batching.get("priority_levels", 0) < 2)
        )
        self._overlaps = False
        """Whether a busy instance may be sent its next batch."""
        self._has_shape_tensors = any(entry.get("is_shape_tensor") for entry in self.config["input"])
        self._shares_core = scheduler.joins_what_waits and _has_one_core()
        self._reads_first = False
        """Whether the next batch waits for the loop to read its sockets. See `_dispatch_when_quiet`."""
        self._call_soon = asyncio.get_running_loop().call_soon
        self._dispatch_is_due = False
        self._answering_dropped = False
        """Whether `_answer_dropped` is running or deferred. An answer can cancel another request, and so dispatch."""
        self._after_dispatch: list[_Deferred] | None = None
        self._timer = Timer(self.dispatch, clock)
        self._outage = ""
        """Why it takes no requests, if it does not."""
        self._may_warn_of_shapes = scheduler.expects_equal_shapes
        self._draining = False
        self._faults = SchedulerFaults(scheduler, self.name)

    # From a request to a batch.

    def enqueue(self, request: Request) -> None:
        if self._outage:
            raise Unavailable(f"model '{self.name}' is unavailable: {self._outage}")
        sent = False
        try:
            self.scheduler.append(request, request.arrived)
            if self._runs_in_arrival_order and self._idle and self._idle[-1].host.queues:
                try:  # noqa: SIM105 - `suppress` would cost each request three calls
                    sent = self._run_next_batch(self._idle[-1], monotonic_ns())
                except Exception:
                    pass  # The request is queued, so it cannot be refused. The dispatch below meets the fault.
        finally:
            # Waiting for the end of this loop turn lets every request that arrived with this one join it.
            if not self._dispatch_is_due and not sent:
                self._dispatch_is_due = True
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
        deferred: list[_Deferred] = []
        self._after_dispatch = deferred
        try:
            self.dispatch()
        finally:
            self._after_dispatch = None
        for function, arguments in deferred:
            function(*arguments)

    def after_dispatch(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function once the running dispatch is over, for an instance that ran its batch on the loop.

        That is in this turn of the loop if it is safe. Each further turn would split the clients into smaller batches.
        """
        if self._after_dispatch is None:
            self._call_soon(function, *arguments)
        else:
            self._after_dispatch.append((function, arguments))

    def dispatch(self) -> None:
        """Bring the scheduler up to date, and give work to every free instance that it has some for."""
        self._dispatch_is_due = False
        scheduler = self.scheduler
        now = monotonic_ns()
        try:
            scheduler.expire(now)
            if self._idle and len(scheduler):
                if self.limiter is not None:
                    self.limiter.request_turns(self._idle)
                else:
                    # The instance that worked last goes first: its memory is still in the cache.
                    for instance in self._idle[::-1]:
                        self._run_next_batch(instance, now)
            if self._runs_in_arrival_order and len(self.instances) == 1 and len(scheduler):
                self.instances[0].send_ahead()
            if self._overlaps and not self._idle:
                self._send_next_batches(now)
            self._follow_scheduler()
        except Exception as exception:
            self._fail_waiting(exception)

    def _send_next_batches(self, now: int) -> None:
        """Let busy GPU instances upload their next batches. Without `eager_batching`, only ones that cannot grow."""
        for instance in self.instances:
            if not len(self.scheduler) or not instance.takes_next_batch or instance in self._leaving:
                continue
            if not (self._is_eager or self.scheduler.first_in_first_out or self._full_batch_waits()):
                return
            if batch := self.scheduler.next_batch(instance.index, now):
                for request in batch:
                    self.keep_in_order(request)
                instance.execute_next(batch)

    def _full_batch_waits(self) -> bool:
        room = self.config["max_batch_size"]
        if len(self.scheduler) >= room:
            return True
        return bool(sum(request.rows for request in self.scheduler.waiting()) >= room)

    def take_turn(self, instance: Instance) -> bool:
        """The limiter lets this free instance take a batch. Returns whether there was one."""
        now = monotonic_ns()
        started = False
        try:
            self.scheduler.expire(now)
            started = self._run_next_batch(instance, now)
            self._follow_scheduler()
        except Exception as exception:
            self._fail_waiting(exception)
        return started

    def _fail_waiting(self, exception: Exception) -> None:
        self._faults.drop_waiting(exception)
        # It answers the dropped requests before it asks the scheduler anything.
        with contextlib.suppress(Exception):
            self._follow_scheduler()

    def _run_next_batch(self, instance: Instance, now: int) -> bool:
        if self._leaving and instance in self._leaving and not self.scheduler.needs_instance(instance.index):
            return False
        batch = self.scheduler.next_batch(instance.index, now)
        if not batch:
            return False
        self._idle.remove(instance)
        if self._ordering is not None:
            for request in batch:
                if request.owner is not None:
                    self._ordering.enter(request)
        instance.execute(batch, now)
        if self._may_warn_of_shapes and "shape" in self.scheduler.cuts:
            self._warn_of_shapes()
        return True

    def _follow_scheduler(self) -> None:
        """Answer the requests that the scheduler has dropped, and set the timer for when it must next be asked."""
        scheduler = self.scheduler
        if scheduler.dropped and not self._answering_dropped:
            self._answer_dropped()
        when = scheduler.wake_at()
        # A timer that is set for an earlier time stays: one needless dispatch is cheaper than a system call a batch.
        if when is not None and (self._timer.when is None or when < self._timer.when):
            self._timer.start_at(when)
        if self.activity.waiters:
            self.activity.notify()

    def _answer_dropped(self, *, at_once: bool = False) -> None:
        """An outage can drop thousands. What this turn of the loop has no time for is answered in later ones."""
        scheduler, deferred = self.scheduler, False
        self._answering_dropped = True
        try:
            while scheduler.dropped and not deferred:
                dropped = scheduler.dropped[:_ANSWERED_AT_ONCE]
                del scheduler.dropped[:_ANSWERED_AT_ONCE]
                for request, error in dropped:
                    self.fail(request, error, "REJECTED" if error.code is Code.UNAVAILABLE else "OTHER")
                    if request.instance is not None:
                        request.instance.forget(request)
                if scheduler.dropped and not at_once and turn_is_spent():
                    defer(self._answer_dropped)
                    deferred = True
        finally:
            self._answering_dropped = deferred

    def _warn_of_shapes(self) -> None:
        self._may_warn_of_shapes = False
        log.warning(
            "model '%s': requests could not share a batch because their inputs differ in shape or in number. Pad them "
            "in the client, set the parameter 'despina.pad', or set allow_ragged_batch if the model takes ragged input",
            self.name,
        )

    # From an instance to the callers.

    def batch_done(
        self, instance: Instance, batch: list[Request], responses: Sequence[Response | None], started: int, times: Times
    ) -> None:
        """An instance has returned from a batch. A response is None if that request is answered separately."""
        now = monotonic_ns()
        self.count_execution(batch, responses, started, times)
        scheduler = self.scheduler
        if scheduler.observes_results:
            try:
                for request, response in zip(batch, responses, strict=True):
                    if response is not None:
                        scheduler.responded(request, response, now)
                scheduler.batch_finished(instance.index, batch, now)
            except Exception as exception:
                # It may have been about to change the responses, so they cannot go out as they are.
                error = self._faults.report(exception)
                responses = [response and Response(error=error) for response in responses]
        respond = self.respond
        for index, response in enumerate(responses):
            if response is not None:
                respond(batch[index], response, now)
        if self.activity.waiters:
            self.activity.notify()
        if instance.ahead:
            return
        if instance.working and not instance.batch:
            self._idle.append(instance)
        if self.limiter is not None:
            self.limiter.end_turn(instance, wants_another=instance.working and len(scheduler) > 0)
        if self._shares_core:
            self._reads_first = times[1] > _WORTH_FILLING and instance.spec.kind == "CPU"
        if self._dispatch_is_due or not (scheduler.observes_results or len(scheduler)):
            return
        if self._reads_first and len(scheduler):
            self._dispatch_is_due = True
            self._call_soon(self._dispatch_when_quiet)
        else:
            self.dispatch()

    def responded(self, request: Request, response: Response) -> None:
        """A response that was sent on its own, not with its batch."""
        now = monotonic_ns()
        try:
            self.scheduler.responded(request, response, now)
        except Exception as exception:
            response = Response(final=response.final, error=self._faults.report(exception))
        self.respond(request, response, now)
        if self.scheduler.observes_results:
            self.dispatch()
        elif self.activity.waiters:
            self.activity.notify()

    def rescheduled(self, request: Request) -> None:
        """The model wants the request again, as the next step of an iterative sequence."""
        self.scheduler.reschedule(request, monotonic_ns())
        self.dispatch()

    def cancel(self, request: Request) -> None:
        self.scheduler.cancel(request)
        if request.instance is not None:
            request.instance.cancel(request)
        self.dispatch()

    def resume(self, request: Request) -> None:
        if request.instance is not None:
            request.instance.resume(request)

    def keep_in_order(self, request: Request) -> None:
        if self._ordering is not None:
            self._ordering.enter(request)

    # Instances come and go.

    def add_instance(self, instance: Instance) -> None:
        """For one that has started already, and that the scheduler was not made for."""
        self.instance_set.add(instance)
        if instance.group["passive"]:
            return
        with self._faults.survive("add_instance"):
            self.scheduler.add_instance(instance.index, monotonic_ns())
        with self._faults.survive("a dispatch"):
            if instance.working:
                self.instance_up(instance)
            else:
                self.instance_down(instance, Error(instance.trouble))

    def remove_instance(self, instance: Instance) -> None:
        """It first finishes its batch, its streams and its sequences."""
        if not instance.group["passive"]:
            with self._faults.survive("retire_instance"):
                self.scheduler.retire_instance(instance.index)
        self.instance_set.remove(instance)

    def instance_up(self, instance: Instance) -> None:
        """An instance has started or restarted, and is warm."""
        for listener in self.instance_listeners:
            listener(instance.name)
        self._overlaps |= instance.overlaps and self._may_overlap
        if self._is_eager and self.takes_device_tensors and not self._overlaps and instance.index == 0:
            message = "model '%s': 'eager_batching' has no effect with its hosting, its scheduler or the rate limiter"
            log.warning(message, self.name)
        if instance in self.instances:
            self._outage = ""
            self._idle.append(instance)
            self.scheduler.instance_up(instance.index, monotonic_ns())
            self.dispatch()

    def instance_down(self, instance: Instance, error: Error) -> None:
        """An instance has died, has failed to restart, has been set aside, or is being stopped with requests open."""
        if instance in self._idle:
            self._idle.remove(instance)
        if instance in self.instances:
            if self.limiter is not None:
                self.limiter.end_turn(instance, wants_another=False)
            self.scheduler.instance_down(instance.index, error)
        if self.instances and all(each.out_of_service for each in self.instances):
            self._outage = instance.trouble
            self.scheduler.drop_all(Unavailable(f"model '{self.name}' is unavailable: {self._outage}"))
        self.dispatch()

    def instance_stuck(self) -> None:
        """An instance is stuck in a batch that a client waits for.

        In a version that has been replaced, the requests behind that batch would wait while a new version is free.
        """
        if self._draining and all(each.watch.stuck or each.out_of_service for each in self.instances):
            error = Unavailable(f"model '{self.name}' is stuck, and is being unloaded or replaced; try again")
            for instance in self.instances:
                instance.refuse_ahead(error)
            with self._faults.survive("drop_all"):
                self.scheduler.drop_all(error)
            self.dispatch()

    # Its state.

    async def health(self) -> Health:
        if self._outage:
            return Health(Readiness.UNAVAILABLE, self._outage)
        return await self.instance_set.health(self.notice)

    @property
    def health_is_slow(self) -> bool:
        return any(instance.has_readiness_check for instance in self.instances)

    @property
    def broken(self) -> bool:
        return any(instance.in_crash_loop or instance.watch.stuck for instance in self.instances)

    @property
    def stuck_instances(self) -> int:
        return sum(bool(instance.watch.stuck) for instance in self.instances)

    @property
    def pending(self) -> int:
        sent_ahead = [request for instance in self.instances for request in instance.ahead if request.owner is not None]
        return len(self.scheduler) + len(sent_ahead)

    @property
    def open_sequences(self) -> int:
        return self.scheduler.open_sequences

    def holds_sequence(self, sequence_id: int | str) -> bool:
        return self.scheduler.holds_sequence(sequence_id)

    def is_executing(self, request: Request) -> bool:
        return request.instance is not None and request in request.instance.batch

    def worker_pids(self, *, shared: bool = False) -> list[int]:
        hosts = [each.host for each in self.instance_set.staying()]
        return list({host.pid: None for host in hosts if host.pid is not None and host.shares_worker == shared})

    def pipeline_worker(self) -> int | None:
        """The one worker in which all its instances pipeline their batches, if it may give and take previews there."""
        if not (self._overlaps and self.takes_device_tensors):
            return None
        # An interceptor may read the tensors, as the check of a shape tensor does. A deadline would count the wait.
        if self.entry_point != self.enqueue or self._has_shape_tensors:
            return None
        workers = {None if instance.deadline else instance.host.pid for instance in self.instances}
        return workers.pop() if len(workers) == 1 else None

    def requests(self) -> Iterable[Request]:
        yield from self.scheduler.waiting()
        for instance in self.instances:
            yield from (*instance.batch, *instance.ahead, *instance.open)

    def stop_delaying(self) -> None:
        self._draining = True
        with self._faults.survive("stop_delaying"):
            self.scheduler.stop_delaying()
        with self._faults.survive("a dispatch"):
            self.dispatch()

    async def close(self, timeout: float) -> None:
        self._outage = "it has been unloaded"
        self._idle.clear()
        error = Unavailable(f"model '{self.name}' was closed before it could answer")
        with self._faults.survive("drop_all"):
            self.scheduler.drop_all(error)
        self._answer_dropped(at_once=True)
        await self.instance_set.close(error, timeout)
        self._timer.cancel()
        # Freeing weights can take long.
        await asyncio.to_thread(release, self._shared.clear)


@functools.cache
def _has_one_core() -> bool:
    return usable_cores() == 1
