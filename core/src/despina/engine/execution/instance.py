"""One instance of a model as the engine sees it: the requests that it holds, its deadline, and its restarts."""

import asyncio
import collections
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any, Protocol

from despina.base.errors import Cancelled, Error, as_error
from despina.base.records import Request, Response
from despina.base.timers import Clock, Timer
from despina.engine.execution.hangs import HangDetector, HangWatch, History
from despina.engine.execution.inner_calls import InnerCalls
from despina.engine.execution.readiness import ReadinessCheck
from despina.engine.execution.requeueing import requeue_overlapped, requeue_unstarted
from despina.engine.execution.warmup_run import WarmUpBatches, WarmUpRun
from despina.engine.statistics.counters import Statistics
from despina.hosting.host import Host
from despina.hosting.runner import WINDOW, InstanceSpec, Times, cost
from despina.ipc.supervisor import CRASH_LOOP_PAUSE, Supervisor
from despina.scheduling.scheduler import Scheduler

log = logging.getLogger("despina")

_STOP_TIMEOUT = 5.0  # Seconds for a worker that failed to restart to close.
_STUCK_STOP_TIMEOUT = 0.1  # Seconds for a stuck thread, which cannot be expected to close.

# After a batch that took fewer nanoseconds than this, up to so many requests are sent ahead.
_QUICK, _AHEAD = 1_000_000, 64


class InstanceOwner(Protocol):
    """What an instance tells and asks its model. `BackendModel` describes each method."""

    scheduler: Scheduler
    takes_device_tensors: bool

    def batch_done(
        self, instance: Any, batch: list[Request], responses: Sequence[Response | None], started: int, times: Times
    ) -> None: ...

    def responded(self, request: Request, response: Response) -> None: ...

    def rescheduled(self, request: Request) -> None: ...

    def fail(self, request: Request, error: Error) -> None: ...

    def after_dispatch(self, function: Callable[..., None], *arguments: Any) -> None: ...

    def take_turn(self, instance: Any) -> bool: ...

    def instance_up(self, instance: Any) -> None: ...

    def instance_down(self, instance: Any, error: Error) -> None: ...

    def instance_stuck(self) -> None: ...


@dataclass(frozen=True)
class InstanceSetup:
    """What all the instances of one version are made with."""

    model_name: str
    statistics: Statistics
    clock: Clock
    make_host: Callable[["Instance"], Host]
    make_calls: Callable[["Instance"], InnerCalls]
    max_restarts: int
    deadline: float
    """Seconds after which a batch's worker is killed, or 0."""
    hangs: HangDetector
    history: History = field(default_factory=History)


class Instance:
    """Owns a host, and the requests that the host is working on.

    Its `BackendModel` gives it batches, and the host reports to it as its `Listener`. The host exists from the start,
    since the backend completes the config there. `assign` then gives the instance its model.
    """

    model: InstanceOwner
    spec: InstanceSpec
    _warm_up_batches: WarmUpBatches

    def __init__(self, name: str, setup: InstanceSetup) -> None:
        self.name = name
        self.model_name = setup.model_name
        self.index = 0
        """The number by which the scheduler knows it."""
        self.batch: list[Request] = []
        self.ahead: collections.deque[Request] = collections.deque()
        """Requests that wait in the worker, to run one by one after `batch`. If it `overlaps`, they are one batch."""
        self.overlaps = False
        """Whether its worker uploads the next batch to a GPU while one runs."""
        self.open: set[Request] = set()
        """Requests that have outlived their batch."""
        self.working = False
        """Whether it has started and warmed up, and has not died or been stopped since."""
        self.trouble = ""
        """While it is being restarted, why."""
        self.set_aside = False
        """Whether it takes no work because its thread is stuck in a batch that nobody waits for."""
        self.has_readiness_check = False
        self.readiness = ReadinessCheck(name)
        self.watch = HangWatch(self, setup.hangs, setup.history, setup.statistics)
        self._history = setup.history
        self._made_at = setup.clock.now()
        self._setup = setup
        self.deadline = setup.deadline
        self._deadline_timer = Timer(self._check_deadline, setup.clock)
        self._supervisor = Supervisor(self._restart, self._failed, max_restarts=setup.max_restarts, clock=setup.clock)
        self.batch_started = self._deadline_from = 0
        self._last_was_quick = self._batch_was_sent_ahead = False
        self._warming_up: WarmUpRun | None = None
        self._death = ""
        self._killed = False
        self.calls = setup.make_calls(self)
        self.host = setup.make_host(self)

    def assign(self, model: InstanceOwner, spec: InstanceSpec, warm_up_batches: WarmUpBatches) -> None:
        self.model, self.spec, self._warm_up_batches = model, spec, warm_up_batches

    @property
    def gpu(self) -> int | None:
        return self.spec.device if self.spec.kind == "GPU" else None

    @property
    def group(self) -> Mapping[str, Any]:
        return self.spec.group

    @property
    def in_crash_loop(self) -> bool:
        return self._supervisor.in_crash_loop

    @property
    def out_of_service(self) -> bool:
        """Whether it cannot be expected back soon, so that no request should wait for it."""
        return self.set_aside or self.in_crash_loop

    def take_turn(self) -> bool:
        return self.model.take_turn(self)

    # Starting.

    async def start(self) -> dict[str, Any]:
        """Build the model in the host and warm it up. Returns its metadata."""
        started = await self.host.start(self.spec)
        self.has_readiness_check, self.overlaps = started.has_readiness_check, started.overlaps
        self.model.takes_device_tensors |= started.takes_device_tensors
        for name, batch in await asyncio.to_thread(self._warm_up_batches):
            self._check_alive()
            await self._warm_up(name, batch)
        self._check_alive()
        self.working, self.trouble = True, ""
        self._history.start = self._history.start or monotonic_ns() - self._made_at
        self._supervisor.started()
        self.model.instance_up(self)
        return dict(started.metadata)

    def _check_alive(self) -> None:
        """A worker can die between two steps of its start, when nothing is waiting for it."""
        if self._death:
            raise Error(self._death)

    async def _warm_up(self, name: str, batch: list[Request]) -> None:
        self._warming_up = WarmUpRun(self.host, name, batch)
        try:
            self.batch, self.open = batch, set(batch)
            await self._warming_up.run()
        finally:
            self._warming_up, self.batch, self.open = None, [], set()

    # Running batches.

    def execute(self, batch: list[Request], now: int) -> None:
        self.batch = batch
        self.batch_started = self._deadline_from = now
        for request in batch:
            request.instance = self
        if self.deadline and self._deadline_timer.when is None:
            self._deadline_timer.start(self.deadline)
        if not self.watch.running:
            self.watch.start(now)
        try:
            self.host.execute(batch)
        except Exception as error:
            # Such as a device tensor that could not be copied out for a worker.
            log.exception("a batch could not be passed to instance '%s'", self.name)
            failure = self._not_passed()
            failures = [Response(error=as_error(error) if len(batch) == 1 else failure) for _ in batch]
            asyncio.get_running_loop().call_soon(self.batch_done, failures, (0, 0, 0))

    def send_ahead(self) -> None:
        """Hand over the queue early, which spares a quick model a round trip for each request.

        Only for the sole instance of a model that runs its requests one by one, in the order of their arrival.
        """
        if self._last_was_quick and self.batch and not self.ahead and self.host.queues and not self.overlaps:
            try:
                self.host.execute_ahead(self._next_batches())
            except Exception as error:
                log.exception("a request could not be passed to instance '%s'", self.name)
                self.model.fail(self.ahead.pop(), as_error(error))

    @property
    def takes_next_batch(self) -> bool:
        """Whether `execute_next` may be called. A batch that may have crashed a worker runs with none behind it."""
        return (
            self.overlaps
            and self.working
            and bool(self.batch)
            and not self.ahead
            and not any(request.repeated for request in self.batch)
        )

    def execute_next(self, batch: list[Request]) -> None:
        """Send the batch that is to follow the running one."""
        try:
            self.host.execute(batch)
        except Exception:
            log.exception("a batch could not be passed to instance '%s'", self.name)
            for request in batch:
                self.model.fail(request, self._not_passed())
            return
        for request in batch:
            request.instance = self
        self.ahead.extend(batch)

    def _not_passed(self) -> Error:
        return Error(f"a batch could not be passed to instance '{self.name}'; the server's log has the details")

    def _next_batches(self) -> Iterator[list[Request]]:
        next_batch = self.model.scheduler.next_batch
        while len(self.ahead) < _AHEAD and (batch := next_batch(self.index, self.batch_started)):
            batch[0].instance = self
            self.ahead.append(batch[0])
            yield batch

    def _check_deadline(self) -> None:
        """One timer follows from batch to batch, rather than one for each."""
        if not self.batch:
            return
        if any(request.paused for request in self.batch):
            self._deadline_from = monotonic_ns()  # Waiting for a slow reader is not the model's fault.
        left = self.deadline - (monotonic_ns() - self._deadline_from) / 1e9
        if left > 0:
            self._deadline_timer.start(max(left, 0.001))
        else:
            self._killed = True
            self.host.kill(f"passed its execution deadline of {self.deadline * 1000:g} ms and was killed")

    def done_already(self, responses: Sequence[Response | None], times: Times) -> None:
        self.model.after_dispatch(self.batch_done, responses, times)

    def batch_done(self, responses: Sequence[Response | None], times: Times) -> None:
        batch, self.batch = self.batch, []
        if self._warming_up is not None:
            self._warming_up.batch_done(responses)
        elif batch:
            self._supervisor.failures = 0
            if None in responses:
                pairs = zip(batch, responses, strict=True)
                self.open.update(request for request, response in pairs if response is None and request.owner)
            else:
                self.watch.progressed = True
            if self.open:
                self.open.difference_update(request for request, sent in zip(batch, responses, strict=True) if sent)
            started, busy = self.batch_started, times[0] + times[1] + times[2]
            self._last_was_quick = busy < _QUICK
            if busy > self._history.batch:
                self.watch.remember_batch(responses, busy)
            if self._batch_was_sent_ahead or self.ahead:
                started = self._advance_ahead(
                    max(request.arrived for request in batch) if self.overlaps else batch[0].arrived, busy
                )
            self.model.batch_done(self, batch, responses, started, times)
        elif self.set_aside:
            self._return_to_service()

    def _advance_ahead(self, last_arrival: int, busy: int) -> int:
        """Make the next request that was sent ahead the running one. Returns when the finished one began."""
        now = monotonic_ns()
        # It may have begun before the server heard that its turn had come.
        started = max(min(self.batch_started, now - busy), last_arrival)
        self._batch_was_sent_ahead = bool(self.ahead)
        if self.ahead:
            self.batch = [self.ahead.popleft()]
            while self.overlaps and self.ahead:
                self.batch.append(self.ahead.popleft())
            self.batch_started = self._deadline_from = now
        return started

    def responded(self, request: Request, response: Response) -> None:
        if self._warming_up is not None:
            self._warming_up.responded(request, response)
            return
        if response.final or not request.cancelled:
            self.watch.progressed = True
        if response.final:
            self.open.discard(request)
            took = monotonic_ns() - request.arrived
            if took > self._history.open_request:
                self.watch.remember_request(request, response, took)
        else:
            request.owed += cost(response)
        self.model.responded(request, response)
        if request.owed >= WINDOW // 2 and not request.paused:
            self._confirm_delivery(request)

    def rescheduled(self, request: Request) -> None:
        if self._warming_up is not None:
            self._warming_up.responded(request, Response())
        else:
            self.watch.progressed |= not request.cancelled
            self.model.rescheduled(request)

    def resume(self, request: Request) -> None:
        if request in self.batch:
            self._deadline_from = monotonic_ns()
        self._confirm_delivery(request)

    def _confirm_delivery(self, request: Request) -> None:
        """Tell a streaming model that its responses have reached the caller, so that it may send more."""
        owed, request.owed = request.owed, 0
        if owed and self.working:
            self.host.confirm(request, owed)

    def cancel(self, request: Request) -> None:
        if self.working:
            self.host.cancel(request)
        self.calls.parent_cancelled(request)
        if request in self.ahead:
            self.model.fail(request, Cancelled("the request was cancelled"))

    def forget(self, request: Request) -> None:
        """A rescheduled request has ended in the queue."""
        self.open.discard(request)
        request.cancelled = True
        self.cancel(request)

    def crossed(self, route: str) -> None:
        self._setup.statistics.crossings[route] += 1

    # Hangs. Its `HangWatch` calls these.

    @property
    def awaits_other_models(self) -> bool:
        return bool(self.calls.open or self.calls.awaiting_loads)

    def end_hang(self, reason: str) -> bool:
        """Nobody waits for what it is stuck in. Returns whether that has taken it out of service."""
        # With no batch running it may well be healthy, and other clients' sequences would end with its worker.
        if self.host.killable and (self.batch or not self.model.scheduler.open_sequences):
            self._history.kills += 1
            self.watch.stop()
            self._killed = True
            self.host.kill(f"{reason}, and was killed")
            return True
        if self.batch:
            self.set_aside, self.trouble = True, self.watch.stuck
            self._fail_held(Error(f"instance '{self.name}' {reason}"))
        return self.set_aside

    def _return_to_service(self) -> None:
        log.info("model '%s': instance '%s' has finished its batch after all", self.model_name, self.name)
        self.set_aside, self.working, self.trouble = False, True, ""
        self._history.kills += 1
        self.watch.clear()
        self.model.instance_up(self)

    def still_stuck(self) -> None:
        self.model.instance_stuck()

    def give_up(self, request: Request) -> None:
        """End a cancelled request in place of the model."""
        self.model.responded(request, Response(error=Cancelled("the request was cancelled")))
        self.forget(request)

    def refuse_ahead(self, error: Error) -> None:
        for request in list(self.ahead):
            if request.owner is not None:
                self.model.fail(request, error)
                self.host.cancel(request)

    # Dying, restarting and stopping.

    def died(self, reason: str) -> None:
        self._death = reason
        if self._warming_up is not None:
            self._warming_up.end(Error(reason))
        if not self.working:
            return  # `start` raises for it.
        log.error("model '%s': %s; restarting it", self.model_name, reason)
        error = Error(f"model '{self.model_name}' failed: {reason}")
        if self.ahead:
            self._requeue_ahead(error)
        self._killed = False
        self._fail_held(error)
        self.calls.reset()
        self.watch.clear()
        self._supervisor.died(reason)

    def _requeue_ahead(self, error: Error) -> None:
        requests, scheduler = list(self.ahead), self.model.scheduler
        self.ahead.clear()
        if not self.overlaps:
            requeue_unstarted(requests, scheduler, self.index)
        elif self._killed:
            # A hang is the fault of the batch that was running.
            requeue_overlapped(requests, scheduler, self.model.fail, error, suspected=False)
        else:
            # Either of the worker's two batches may have crashed it.
            running, self.batch = self.batch, []
            requeue_overlapped(running + requests, scheduler, self.model.fail, error, suspected=True)

    def _fail_held(self, error: Error) -> None:
        self.working = False
        self._deadline_timer.cancel()
        self.watch.stop()
        batch, self.batch = self.batch, []
        held, self.open = self.open.union(batch, self.ahead), set()
        self.ahead.clear()
        self._batch_was_sent_ahead = False
        if batch:
            self.model.scheduler.batch_finished(self.index, batch, monotonic_ns())
        if held:
            self.model.instance_down(self, error)
        for request in held:
            self.model.responded(request, Response(error=error))

    def _failed(self, reason: str) -> None:
        if self.in_crash_loop:
            self.trouble = f"crash loop, {self._supervisor.failures} failures in a row: {reason}"
            log.error("model '%s': %s. The next attempt is in %g s", self.model_name, self.trouble, CRASH_LOOP_PAUSE)
        else:
            self.trouble = f"restarting: {reason}"
        self.model.instance_down(self, Error(reason))

    async def _restart(self) -> None:
        self._setup.statistics.restarts += 1
        limit = self.watch.start_limit()

        def kill() -> None:
            self._history.kills += 1
            self.host.kill(f"had not loaded and warmed up after {limit:.0f} s, and was killed")

        timer = Timer(kill, self._setup.clock)
        if limit:
            timer.start(limit)
        try:
            self.host = self._setup.make_host(self)
            self._death = ""
            await self.start()
        except (Error, OSError) as error:
            log.error("model '%s': instance '%s' failed to restart: %s", self.model_name, self.name, error)
            await self.host.stop(_STOP_TIMEOUT)
            self.calls.reset()
            raise
        finally:
            timer.cancel()
        log.info("model '%s': instance '%s' is back", self.model_name, self.name)

    async def stop(self, error: Error, timeout: float) -> None:
        """Fail the requests that it still holds with `error`, and close it."""
        if self._supervisor.stop():
            timeout = 0
        elif self.set_aside:
            self.set_aside, timeout = False, min(timeout, _STUCK_STOP_TIMEOUT)
        if self.working:
            for request in self.open.union(self.batch, self.ahead):
                if request.owner is not None:
                    request.cancelled = True
                    self.host.cancel(request)
            self._fail_held(error)
            self.calls.cancel_all()
        await self.host.stop(timeout)
        self.calls.reset()
