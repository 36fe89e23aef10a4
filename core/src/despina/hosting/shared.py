"""Hosts an instance as a thread of a worker that it shares, and takes it to a new one when another ends that."""

import asyncio
import collections
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import TypeVar

from despina.backend.rows import RowFinding
from despina.base.errors import Error, as_error
from despina.base.gateway import Gateway
from despina.base.records import Request, Response
from despina.base.timers import Timer
from despina.hosting.child import SharedConnection
from despina.hosting.host import Host, Listener
from despina.hosting.pool import SharedWorker, Tenant
from despina.hosting.process import ProcessHost
from despina.hosting.runner import Described, InstanceSpec, Started, Times
from despina.ipc.channel import DeviceExporter

log = logging.getLogger("despina")

R = TypeVar("R")

_GRACE = 30.0  # Seconds that an instance gets to close, at least, before a worker that others need is killed for it.


class SharedHost(Host):
    """Owns the batches of one instance until they are done, and a `ProcessHost` in its worker's current process.

    It is that host's listener. When the process dies, its `SharedWorker` decides whether the instance's own listener
    hears of it. If not, the model is started again in the next process, and its batches are sent again.
    """

    queues = shares_worker = True
    _spec: InstanceSpec

    def __init__(
        self,
        name: str,
        listener: Listener,
        gateway: Gateway,
        tenant: Tenant,
        make_exporter: Callable[[], DeviceExporter | None],
    ) -> None:
        self._name = name
        self._listener = listener
        self._gateway = gateway
        self._make_exporter = make_exporter
        self._pool = tenant.pool
        self._worker: SharedWorker | None = None
        self._inner: ProcessHost | None = None
        self._started: Started | None = None
        self._calls = 0
        """How many of `describe`, `start` and `probe_rows` the process is working on."""
        self._sent: collections.deque[list[Request]] = collections.deque()
        self._held: collections.deque[list[Request]] = collections.deque()
        """Batches that wait for a new process, or for their turn in it."""
        self._open_for_batches = False
        self._resuming: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._death = ""
        self._given_at = self._sent_late_at = 0.0
        self._postponed_kill: tuple[str, float] | None = None
        """Its reason, and the seconds for which the batch may run first."""
        self._kill_timer = Timer(self._kill_when_due)
        self.tenant = tenant
        self.lost = ""
        """How its process ended, until the worker has judged that."""
        self.was_busy = self.was_killer = False
        """Whether it was at work then, and whether it had asked for that end."""
        self.abandoned = False
        """Whether it was stopped, and has not closed in the time that it was given."""

    @property
    def attached(self) -> bool:
        return self._inner is not None

    # Loading.

    async def describe(self, spec: InstanceSpec) -> Described:
        self._spec = spec
        return await self._load(lambda inner: inner.describe(spec))

    async def start(self, spec: InstanceSpec) -> Started:
        self._spec = spec
        self._started = await self._load(lambda inner: inner.start(spec))
        assert self._worker is not None
        self._worker.takes_others &= self._started.repeatable
        self._open_for_batches = self.attached and not self._worker.suspects
        return self._started

    async def probe_rows(self) -> RowFinding | None:
        return await self._load(ProcessHost.probe_rows)

    async def _load(self, step: Callable[[ProcessHost], Awaitable[R]]) -> R:
        try:
            return await self._in_worker(step)
        finally:
            if self._worker is not None:
                self._worker.acquit(self)

    async def _in_worker(self, work: Callable[[ProcessHost], Awaitable[R]]) -> R:
        """Do some work when the worker allows it, and again if another instance ends the process meanwhile."""
        while True:
            await self._pool.changes.wait_until(lambda: bool(self._death) or self._find_worker().may_work(self))
            if self._death:
                raise Error(self._death)
            inner = self._inner
            self._calls += 1
            try:
                if inner is None:
                    inner = self._attach()
                    if self._started is not None:
                        await inner.start(self._spec)
                return await work(inner)
            except Error:
                if inner is self._inner:
                    raise
            finally:
                self._calls -= 1

    def _find_worker(self) -> SharedWorker:
        if self._worker is None or not (self.attached or self.lost):
            worker = self.tenant.worker_for(self._spec.device if self._spec.kind == "GPU" else None)
            if worker is not self._worker:
                self._leave()
                self._worker = worker
                worker.members.add(self)
        return self._worker

    def _attach(self) -> ProcessHost:
        connect = functools.partial(SharedConnection, self._find_worker().child(), self._name, self.tenant.number)
        self._inner = inner = ProcessHost(self._name, self, self._gateway, connect, self._make_exporter())
        self.pid = inner.pid
        return inner

    def _leave(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.leave(self)

    # Batches.

    def execute(self, batch: list[Request]) -> None:
        self._given_at = monotonic()
        if self._worker is not None and not self.tenant.loading:
            self._worker.last_used = self._given_at
        if self._open_for_batches and self._inner is not None:
            self._inner.execute(batch)
            self._sent.append(batch)
        else:
            self._held.append(batch)
            self._resume()

    def execute_ahead(self, batches: Iterable[list[Request]]) -> None:
        if self._open_for_batches and self._inner is not None:
            try:
                self._inner.execute_ahead(self._noting(batches))
            except Exception:
                self._sent.pop()  # The one that could not be packed.
                raise

    def _noting(self, batches: Iterable[list[Request]]) -> Iterator[list[Request]]:
        for batch in batches:
            self._sent.append(batch)
            yield batch

    def batch_done(self, responses: Sequence[Response | None], times: Times) -> None:
        self._sent.popleft()
        if self._sent_late_at:
            self._forget_delay()
        self._listener.batch_done(responses, times)

    def _forget_delay(self) -> None:
        self._sent_late_at, self._postponed_kill = 0.0, None
        self._kill_timer.cancel()
        if self._worker is not None and not self._open_for_batches:
            self._worker.acquit(self)
            self._resume()

    def done_already(self, responses: Sequence[Response | None], times: Times) -> None:
        raise NotImplementedError("only a thread runs on the loop")

    def responded(self, request: Request, response: Response) -> None:
        self._listener.responded(request, response)

    def rescheduled(self, request: Request) -> None:
        self._listener.rescheduled(request)

    def cancel(self, request: Request) -> None:
        if self._inner is not None and request.ticket:
            self._inner.cancel(request)

    def confirm(self, request: Request, cost: int) -> None:
        if self._inner is not None:
            self._inner.confirm(request, cost)

    async def ready(self) -> bool:
        """An instance that is on its way to a new process is ready, since it will answer what it is sent."""
        if (inner := self._inner) is not None and self._open_for_batches:
            try:
                return await inner.ready()
            except Error:
                if inner is self._inner:
                    raise
        return not self._death

    # When the process dies.

    def kill(self, reason: str) -> None:
        """Only this instance's batch fails. If that had to wait for a new process, it first gets that time back."""
        if self._sent_late_at or (self._held and not self._sent):
            self._postponed_kill = self._postponed_kill or (reason, monotonic() - self._given_at)
            self._kill_when_due()
        elif self._inner is not None:
            self.was_killer = True
            self._inner.kill(reason)

    def _kill_when_due(self) -> None:
        if self._postponed_kill is None or not self._sent_late_at or self._inner is None:
            return
        reason, allowed = self._postponed_kill
        if (left := self._sent_late_at + allowed - monotonic()) > 0:
            self._kill_timer.start(left)
        else:
            self.was_killer = True
            self._inner.kill(reason)

    def died(self, reason: str) -> None:
        self.lost, self.was_busy = reason, bool(self._sent or self._calls)
        self._inner, self._open_for_batches, self._sent_late_at = None, False, 0.0
        self._held.extendleft(reversed(self._sent))
        self._sent.clear()
        for batch in self._held:
            for request in batch:
                request.ticket = 0
        assert self._worker is not None
        self._worker.review()

    def recover(self, reason: str, *, fail: bool) -> None:
        """The worker has judged the death of its process. `fail` is whether this instance is to hear of it."""
        if fail or (self._started is not None and not self._started.repeatable):
            self._die(reason)
        elif self._started is not None:
            log.info("instance '%s' shared a worker that has ended, and moves to a new one", self._name)
            self._resume()

    def _die(self, reason: str) -> None:
        if not self._death:
            self._close(reason, _GRACE)
            self._listener.died(reason)

    def _resume(self) -> None:
        if not self._death and (self._resuming is None or self._resuming.done()):
            self._resuming = self._pool.tasks.spawn(self._start_again())

    async def _start_again(self) -> None:
        try:
            while not await self._in_worker(self._send_held):
                pass
        except Exception as error:
            self._die(f"instance '{self._name}' could not move to a new worker: {as_error(error).message}")

    async def _send_held(self, inner: ProcessHost) -> bool:
        """A suspect sends only the batch that it was running. Returns false if it has to wait for its turn."""
        worker = self._find_worker()
        if not self._held:
            worker.acquit(self)
        if inner is not self._inner or not worker.may_work(self):
            return False
        self._open_for_batches = not worker.suspects
        while self._held and (self._open_for_batches or not self._sent):
            self._sent_late_at = monotonic()
            self._send_late(inner, self._held[0])
            self._sent.append(self._held.popleft())
        self._kill_when_due()
        return True

    def _send_late(self, inner: ProcessHost, batch: list[Request]) -> None:
        """A request that has failed meanwhile only keeps its place, since its caller may have freed its inputs.

        The worker skips a cancelled request that is sent ahead by itself, or that is in a batch for a GPU.
        """
        overlaps = self._started is not None and self._started.overlaps
        skippable = batch if overlaps or len(batch) == 1 else []
        ended = [request for request in skippable if request.failed and request.owner is None]
        for request in ended:
            request.inputs, request.cancelled = {}, True
        if ended and not overlaps:
            inner.execute_ahead([batch])
        else:
            inner.execute(batch)

    # Stopping.

    async def stop(self, timeout: float) -> None:
        """If it does not close in time, it is left to do so for as long as others need the worker."""
        closing = self._close(f"instance '{self._name}' was stopped", max(timeout, _GRACE))
        try:
            await asyncio.wait([closing], timeout=timeout)
        finally:
            self.abandoned = not closing.done()
            killed = self.abandoned and self._worker is not None and self._worker.review()
        if killed:
            if timeout:
                log.warning("instance '%s' did not close in time; killing its worker", self._name)
            await asyncio.wait([closing])

    def _close(self, reason: str, timeout: float) -> asyncio.Task[None]:
        if self._closing is None:
            self._death, self._open_for_batches = reason, False
            self._held.clear()
            self._kill_timer.cancel()
            self._pool.changes.notify()
            self._closing = self._pool.tasks.spawn(self._close_and_leave(timeout))
        return self._closing

    async def _close_and_leave(self, timeout: float) -> None:
        if self._inner is not None:
            await self._inner.stop(timeout)
        worker, self._worker = self._worker, None
        ending = None if worker is None else worker.leave(self)
        self._inner = None
        if ending is not None:
            await ending.ended.wait()
