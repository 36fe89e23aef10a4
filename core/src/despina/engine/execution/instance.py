"""One instance as the engine sees it: the requests that it holds, its deadline, and its restarts."""

import asyncio
import collections
import logging
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING, Any

from despina.base.errors import Cancelled, Error, as_error
from despina.base.records import Request, Response
from despina.hosting.host import Host
from despina.hosting.runner import WINDOW, InstanceSpec, Times, cost

if TYPE_CHECKING:
    from despina.engine.execution.backend_model import BackendModel
    from despina.engine.execution.inner_calls import InnerCalls

log = logging.getLogger("despina")

# All in seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_COOL_DOWN = 60.0  # Between attempts, once a crash loop has been declared.
_STABLE = 30.0  # A worker that lived this long was not in a crash loop.
_PROBE_TIMEOUT = 5.0

# After a batch that took fewer nanoseconds than this, up to so many requests are sent ahead.
_QUICK, _AHEAD = 1_000_000, 64


class Instance:
    """Its host's `Listener`. `model`, `spec` and the policies are set once the config is complete."""

    model: "BackendModel"
    spec: InstanceSpec
    calls: "InnerCalls"
    host: Host
    index = 0
    deadline = 0.0
    max_restarts = 0
    warm_up: Callable[[], list[tuple[str, list[Request]]]]

    def __init__(self, name: str, model_name: str, make_host: Callable[["Instance"], Host]) -> None:
        self.name = name
        self.model_name = model_name
        self._make_host = make_host
        self._loop = asyncio.get_running_loop()
        self.batch: list[Request] = []
        self.ahead: collections.deque[Request] = collections.deque()
        """Requests that wait in the worker, to run one by one after `batch`."""
        self.open: set[Request] = set()
        """Requests that have outlived their batch."""
        self.working = self.given_up = self.probes = self._quick = self._early = False
        self.trouble = self._death = ""
        self._started = self._counted_from = self._failures = 0
        self._up_since = 0.0
        self._trial: asyncio.Future[Error | None] | None = None
        self._watching = False
        self._restart: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[str] | None = None

    def launch(self) -> None:
        self.host = self._make_host(self)
        self._death = ""

    async def start(self) -> dict[str, Any]:
        """Build the model in the host and warm it up. Returns its metadata."""
        started = await self.host.start(self.spec)
        self.probes = started["probes"]
        self.model.takes_device_tensors |= started["device_tensors"]
        for name, batch in await asyncio.to_thread(self.warm_up):
            self._check_alive()
            self._trial = self._loop.create_future()
            try:
                self.batch = batch
                self.open = set(batch)
                self.host.execute(batch)
                if (error := await self._trial) is not None:
                    raise Error(f"warm-up sample '{name}' failed: {error.message}", error.code)
            finally:
                self._trial, self.batch, self.open = None, [], set()
        self._check_alive()
        self.working, self.given_up, self.trouble, self._up_since = True, False, "", monotonic()
        self.model.instance_up(self)
        return dict(started["metadata"])

    def _check_alive(self) -> None:
        """A worker can die between two steps of its start, when nothing is waiting for it."""
        if self._death:
            raise Error(self._death)

    def execute(self, batch: list[Request], now: int) -> None:
        self.batch = batch
        self._started = self._counted_from = now
        for request in batch:
            request.instance = self
        if self.deadline and not self._watching:
            self._watching = True
            self._loop.call_later(self.deadline, self._check_deadline)
        try:
            self.host.execute(batch)
        except Exception as error:
            # Such as a device tensor that could not be copied out for a worker.
            log.exception("a batch could not be passed to instance '%s'", self.name)
            self._loop.call_soon(self.batch_done, [Response(error=as_error(error)) for _ in batch], (0, 0, 0))

    def send_ahead(self) -> None:
        """Hand over the queue early, which spares a quick model a round trip for each request.

        Only for the sole instance of a model that runs its requests one by one, in the order of their arrival.
        """
        if self._quick and self.batch and not self.ahead and self.host.queues:
            try:
                self.host.execute_ahead(self._next_batches())
            except Exception as error:
                log.exception("a request could not be passed to instance '%s'", self.name)
                self.model.fail(self.ahead.pop(), as_error(error))

    def _next_batches(self) -> Iterator[list[Request]]:
        take = self.model.scheduler.take
        while len(self.ahead) < _AHEAD and (batch := take(self.index, self._started)):
            batch[0].instance = self
            self.ahead.append(batch[0])
            yield batch

    def _requeue(self) -> None:
        """The worker died before it began these, so they go back to the head of the queue."""
        scheduler, now = self.model.scheduler, monotonic_ns()
        waiting = [request for request in self.ahead if request.owner is not None]
        self.ahead.clear()
        while batch := scheduler.take(self.index, now):
            waiting += batch
        for request in waiting:
            request.instance, request.ticket = None, 0
            scheduler.add(request, now)

    def _check_deadline(self) -> None:
        """One timer follows from batch to batch, rather than one for each."""
        self._watching = bool(self.batch)
        if not self.batch:
            return
        if any(request.paused for request in self.batch):
            self._counted_from = monotonic_ns()  # Waiting for a slow reader is not the model's fault.
        left = self.deadline - (monotonic_ns() - self._counted_from) / 1e9
        if left > 0:
            self._loop.call_later(max(left, 0.001), self._check_deadline)
        else:
            self._watching = False
            self.host.kill(f"passed its execution deadline of {self.deadline * 1000:g} ms and was killed")

    def done_already(self, responses: Sequence[Response | None], times: Times) -> None:
        self.model.after_dispatch(self.batch_done, responses, times)

    def batch_done(self, responses: Sequence[Response | None], times: Times) -> None:
        batch, self.batch = self.batch, []
        if self._trial is not None:
            for request, response in zip(batch, responses, strict=True):
                self._warmed(request, response)
        elif batch:
            self._failures = 0
            if None in responses:
                pairs = zip(batch, responses, strict=True)
                self.open.update(request for request, response in pairs if response is None and request.owner)
            if self.open:
                self.open.difference_update(request for request, sent in zip(batch, responses, strict=True) if sent)
            started, busy = self._started, times[0] + times[1] + times[2]
            self._quick = busy < _QUICK
            if self._early or self.ahead:
                started = self._move_up(batch[0], busy)
            self.model.batch_done(self, batch, responses, started, times)

    def _move_up(self, finished: Request, busy: int) -> int:
        """Make the next request that was sent ahead the running one. Returns when the finished one began."""
        now = monotonic_ns()
        # It may have begun before the server heard that its turn had come.
        started = max(min(self._started, now - busy), finished.arrived)
        self._early = bool(self.ahead)
        if self._early:
            self.batch = [self.ahead.popleft()]
            self._started = self._counted_from = now
        return started

    def responded(self, request: Request, response: Response) -> None:
        if self._trial is not None:
            self._warmed(request, response)
            return
        if response.final:
            self.open.discard(request)
        else:
            request.owed += cost(response)
        self.model.responded(request, response)
        if request.owed >= WINDOW // 2 and not request.paused:
            self._confirm(request)

    def _warmed(self, request: Request, response: Response | None) -> None:
        assert self._trial is not None
        if response is not None and response.final:
            self.open.discard(request)
        elif response is not None:
            self.host.confirm(request, cost(response))
        error = None if response is None else response.error
        if not self._trial.done() and (error is not None or not (self.open or self.batch)):
            self._trial.set_result(error)

    def rescheduled(self, request: Request) -> None:
        if self._trial is not None:
            self._warmed(request, Response())
        else:
            self.model.rescheduled(request)

    def resume(self, request: Request) -> None:
        if request in self.batch:
            self._counted_from = monotonic_ns()
        self._confirm(request)

    def _confirm(self, request: Request) -> None:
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

    async def probe(self) -> str:
        """What the model's own readiness check has to complain of. One that hangs is not started again."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_ready())
        done, _ = await asyncio.wait([self._probe], timeout=_PROBE_TIMEOUT)
        late = f"instance '{self.name}' did not answer its readiness check in {_PROBE_TIMEOUT:g} s"
        return done.pop().result() if done else late

    async def _ask_ready(self) -> str:
        try:
            return "" if await self.host.ready() else f"instance '{self.name}' reports that it is not ready"
        except Error as error:
            return f"the readiness check of instance '{self.name}' failed: {error.message}"

    def crossed(self, route: str) -> None:
        if hasattr(self, "model"):
            self.model.statistics.crossings[route] += 1

    def died(self, reason: str) -> None:
        self._death = reason
        if self._trial is not None and not self._trial.done():
            self._trial.set_result(Error(reason))
        if not self.working:
            return  # Whoever is starting it hears of this.
        log.error("model '%s': %s; restarting it", self.model.name, reason)
        if monotonic() - self._up_since > _STABLE:
            self._failures = 0
        if self.ahead:
            self._requeue()
        self._fail_held(Error(f"model '{self.model.name}' failed: {reason}"))
        self._count_failure(reason)
        self._restart = self._loop.create_task(self._recover())

    def _fail_held(self, error: Error) -> None:
        self.working = False
        batch, self.batch = self.batch, []
        held, self.open = self.open.union(batch, self.ahead), set()
        self.ahead.clear()
        self._early = False
        if batch:
            self.model.scheduler.released(self.index, batch, monotonic_ns())
        if held:
            self.model.instance_down(self, error)
        for request in held:
            self.model.responded(request, Response(error=error))
        self.calls.reset()

    def _count_failure(self, reason: str) -> None:
        self._failures += 1
        self.given_up = self._failures > self.max_restarts
        self.trouble = (
            f"crash loop, {self._failures} failures in a row: {reason}" if self.given_up else f"restarting: {reason}"
        )
        if self.given_up:
            log.error("model '%s': %s. The next attempt is in %g s", self.model.name, self.trouble, _COOL_DOWN)
        self.model.instance_down(self, Error(reason))

    async def _recover(self) -> None:
        while True:
            await asyncio.sleep(
                _COOL_DOWN if self.given_up else min(_FIRST_PAUSE * 2 ** min(self._failures - 1, 16), _LONGEST_PAUSE)
            )
            self.model.statistics.restarts += 1
            try:
                self.launch()
                await self.start()
            except (Error, OSError) as error:
                log.error("model '%s': instance '%s' failed to restart: %s", self.model.name, self.name, error)
                await self.host.stop(_PROBE_TIMEOUT)
                self.calls.reset()
                self._count_failure(str(error))
            else:
                log.info("model '%s': instance '%s' is back", self.model.name, self.name)
                return

    async def stop(self, error: Error, timeout: float) -> None:
        """Fail the requests that it still holds with `error`, and close it."""
        if self._restart is not None and not self._restart.done():
            self._restart.cancel()
            timeout = 0
        if self.working:
            for request in self.open.union(self.batch, self.ahead):
                if request.owner is not None:
                    request.cancelled = True
                    self.host.cancel(request)
            self._fail_held(error)
        await self.host.stop(timeout)
        self.calls.reset()
