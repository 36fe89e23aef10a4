"""Hosts an instance in a thread of the server: no copies, and no protection from a crash."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from despina.backend.context import SharedObjects
from despina.backend.rows import RowFinding
from despina.base.cuda import device as gpus
from despina.base.errors import Error
from despina.base.gateway import Gateway, Reply, ThreadsafeGateway
from despina.base.records import Request, Response
from despina.hosting.host import Host, Listener
from despina.hosting.inline import InlinePolicy, QuickShapes, has_variable_shapes, takes_text
from despina.hosting.runner import Described, InstanceSpec, Runner, Started, Times, guarded

log = logging.getLogger("despina")

R = TypeVar("R")


class ThreadHost(Host):
    """Owns the instance's thread and its `Runner`. A model that proves quick runs on the event loop instead."""

    killable = False

    def __init__(
        self, name: str, listener: Listener, gateway: Gateway, shared: SharedObjects, inline_below_us: int = 0
    ) -> None:
        self._name = name
        self._inline_below = inline_below_us * 1000
        self._inline: InlinePolicy | None = None
        self._quick_shapes: QuickShapes | None = None
        self._on_gpu = False
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._gateway = ThreadsafeGateway(gateway)
        self._runner = Runner(self, self._gateway, shared)
        self._work: queue.SimpleQueue[list[Request] | Callable[[], None] | None] = queue.SimpleQueue()
        # A daemon, so that a model that never returns cannot keep the process from exiting.
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        done, post = self._listener.batch_done, self._loop.call_soon_threadsafe
        while (work := self._work.get()) is not None:
            if not isinstance(work, list):
                work()
                continue
            try:
                if self._on_gpu:
                    post(done, *self._run_on_gpu(work))
                elif self._inline is None:
                    post(done, *self._run_on_cpu(work))
                else:
                    post(done, *self._timed(work, self._inline))
            except RuntimeError:
                return  # The server stopped waiting for this batch, and has closed its loop.
            del work

    def _run_on_gpu(self, batch: list[Request]) -> tuple[Sequence[Response | None], Times]:
        responses, times = self._runner.run(batch)
        if any(each and each.error for each in responses):
            _look_for_fatal_error()
        return responses, times

    def _run_on_cpu(self, batch: list[Request]) -> tuple[Sequence[Response | None], Times]:
        """A model that is placed on the CPU may use a GPU all the same. If that fails, the whole batch does."""
        responses, times = self._runner.run(batch)
        if responses[0] is not None and responses[0].error is not None:
            _look_for_fatal_error()
        return responses, times

    def _timed(self, batch: list[Request], inline: InlinePolicy) -> tuple[Sequence[Response | None], Times]:
        """In its thread a batch also waits for the GIL, so there its CPU time counts."""
        started = time.thread_time_ns()
        responses, times = self._runner.run(batch)
        total = time.thread_time_ns() - started
        in_model = min(times[1], total)
        if (shapes := self._quick_shapes) is not None and not shapes.covers(batch):
            # A slow shape stays in the thread, and says nothing about the others. A failure may have ended early.
            if not inline.is_within_limit(in_model, total) or any(each and each.error for each in responses):
                return responses, times
            shapes.add(batch)
        inline.observe(in_model, total)
        return responses, times

    async def _call(self, function: Callable[..., R], *arguments: Any, own_thread: bool = False) -> R:
        """Call the backend after the batches that are queued or, on a thread of its own, at once."""
        reply: Reply[R] = Reply()

        def job() -> None:
            result, error = guarded(function, *arguments)
            # A probe of the rows reports a failure as its finding.
            if error is not None or (self._on_gpu and isinstance(result, RowFinding)):
                _look_for_fatal_error()
            self._gateway.post(reply.resolve, result, error)

        if own_thread:
            threading.Thread(target=job, daemon=True).start()
        else:
            self._work.put(job)
        return await reply

    async def describe(self, spec: InstanceSpec) -> Described:
        return await self._call(self._runner.describe, spec)

    async def start(self, spec: InstanceSpec) -> Started:
        started = await self._call(self._runner.start, spec)
        if self._inline_below and started.runs_on_any_thread and spec.kind == "CPU" and not takes_text(spec.config):
            self._inline = InlinePolicy(self._inline_below)
            self._quick_shapes = QuickShapes() if has_variable_shapes(spec.config) else None
        self._on_gpu = spec.kind != "CPU"
        return started._replace(has_readiness_check=started.has_readiness_check or spec.kind == "GPU")

    async def probe_rows(self) -> RowFinding | None:
        return await self._call(self._runner.probe_rows)

    def execute(self, batch: list[Request]) -> None:
        shapes = self._quick_shapes
        if self._inline is not None and self._inline.quick and (shapes is None or shapes.covers(batch)):
            responses, times = self._runner.run(batch)
            self._inline.observe(times[1], sum(times))
            self._listener.done_already(responses, times)
        else:
            self._work.put(batch)

    def cancel(self, request: Request) -> None:
        self._runner.confirm(request, 0)

    def confirm(self, request: Request, cost: int) -> None:
        self._runner.confirm(request, cost)

    async def ready(self) -> bool:
        return not (self._on_gpu and gpus.fault) and await self._call(self._runner.ready, own_thread=True)

    async def stop(self, timeout: float) -> None:
        try:
            await asyncio.wait_for(self._call(self._runner.close), timeout)
        except asyncio.TimeoutError:
            log.warning("instance '%s' is still busy, and a thread cannot be stopped; leaving it behind", self._name)
        except Error as error:
            log.error("instance '%s' failed to close: %s", self._name, error)
        finally:
            self._work.put(None)

    def respond(self, request: Request, response: Response) -> None:
        if response.error is not None:
            _look_for_fatal_error()
        self._gateway.post(self._listener.responded, request, response)

    def stage(self, responses: Sequence[Response | None]) -> None:
        """They stay in this process."""

    def reschedule(self, request: Request) -> None:
        self._gateway.post(self._listener.rescheduled, request)


def _look_for_fatal_error() -> None:
    """No worker can be replaced here, so from now on the server is not live, and no instance on a GPU is ready."""
    if not gpus.fault and (fault := gpus.fatal_error()):
        log.error(
            "CUDA is unusable in the server's process after a fatal error (%s). The liveness probe now fails, so that "
            "the server is restarted. With the hosting 'shared', only a worker would have been replaced",
            fault,
        )
