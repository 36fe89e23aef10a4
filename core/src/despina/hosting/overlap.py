"""Inside a worker: runs a `GpuPipeline`'s three stages on three threads, so that one batch's copies overlap another's
kernels. That holds even for a runtime whose launch returns only when the GPU has finished.

The thread that reads the socket uploads. The launching thread is the one on which the model is built and closed,
since runtimes keep settings and CUDA graphs for each thread. The collecting thread reports batches in their order.

The launching thread also announces the outputs that later steps may queue their own work behind: see `ipc/previews.py`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from despina.backend import TensorModel
from despina.backend.gpu_pipeline import GpuBatch
from despina.base.errors import Cancelled, Unavailable
from despina.base.records import Request, Response, current_batch
from despina.hosting.runner import Runner, Times
from despina.ipc import previews

Report = Callable[[list[Request], Sequence[Response | None], Times], None]
Announce = Callable[[dict[Request, Response]], None]


class Overlap:
    """Owns one instance's launching and collecting threads. The server limits how many batches it is given."""

    def __init__(
        self, runner: Runner, announce: Announce, report: Report, on_fault: Callable[[Future[None]], None]
    ) -> None:
        """`on_fault` gets the outcome of each `report`, which has no caller to raise to."""
        self._runner = runner
        self._announce = announce
        self._report = report
        self._on_fault = on_fault
        self._launching = ThreadPoolExecutor(1, "launch")
        self._collecting = ThreadPoolExecutor(1, "collect")
        self._last_computed = 0

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function on the launching thread, once every batch has been reported."""
        self._collecting.submit(lambda: None).result()
        return self._launching.submit(function, *arguments).result()

    def execute(self, model: TensorModel, requests: list[Request]) -> None:
        """Upload a batch, and leave the rest to the other threads."""
        started = time.monotonic_ns()
        runnable = [request for request in requests if not request.cancelled and previews.claim(request.inputs)]
        if not runnable:
            self.refuse(requests, list(map(_not_run, requests)))
            return
        launched: Future[tuple[GpuBatch, int]]
        try:
            batch = model._upload(runnable)
        except Exception as error:
            launched = Future()
            launched.set_exception(error)
        else:
            launched = self._launching.submit(self._launch, model, runnable, batch)
        uploading = time.monotonic_ns() - started
        collected = self._collecting.submit(self._collect, model, requests, runnable, launched, uploading)
        collected.add_done_callback(self._on_fault)

    def refuse(self, requests: list[Request], responses: Sequence[Response]) -> None:
        """Report a batch that will not run, in its turn."""
        self._collecting.submit(self._report, requests, responses, (0, 0, 0)).add_done_callback(self._on_fault)

    def close(self) -> None:
        self._launching.shutdown(wait=False)
        self._collecting.shutdown(wait=False)

    def _launch(self, model: TensorModel, requests: list[Request], batch: GpuBatch) -> tuple[GpuBatch, int]:
        """Returns the batch, and when its launch began."""
        assert model.gpu_pipeline is not None
        started = time.monotonic_ns()
        with _logging_for(requests):
            model.gpu_pipeline.launch(batch)
        if unfinished := model._preview(requests, batch):
            self._runner.reshape(list(unfinished.values()))
            self._announce(unfinished)
        return batch, started

    def _collect(
        self,
        model: TensorModel,
        requests: list[Request],
        runnable: list[Request],
        launched: Future[tuple[GpuBatch, int]],
        uploading: int,
    ) -> None:
        started, inputs_at = time.monotonic_ns(), 0
        try:
            batch, started = launched.result()
            responses = model._collect(runnable, batch)
        except BaseException as failure:
            responses = self._launching.submit(_recover, self._runner, runnable, failure).result()
            computed = time.monotonic_ns()
        else:
            model._splitter.failed_probes = 0
            computed, inputs_at = batch.computed_at, batch.inputs_at
        del launched  # Its exception would refer to this frame, and so keep the requests' tensors alive.
        self._runner.reshape(responses)
        if len(runnable) < len(requests):
            answers = dict(zip(runnable, responses, strict=True))
            responses = [answers.get(request) or _not_run(request) for request in requests]
        # Its kernels could not start before those of the last batch, and of the steps that feed it, had ended.
        free = max(started, self._last_computed)
        began = max(free, inputs_at)
        self._last_computed = computed
        self._report(requests, responses, (uploading + began - free, computed - began, time.monotonic_ns() - computed))


@contextlib.contextmanager
def _logging_for(requests: list[Request]) -> Iterator[None]:
    token = current_batch.set(requests)
    try:
        yield
    finally:
        current_batch.reset(token)


def _not_run(request: Request) -> Response:
    return Response(error=Cancelled("the request was cancelled") if request.cancelled else Unavailable(previews.LOST))


def _recover(runner: Runner, requests: list[Request], failure: BaseException) -> list[Response]:
    with _logging_for(requests):
        return runner.recover(requests, failure)
