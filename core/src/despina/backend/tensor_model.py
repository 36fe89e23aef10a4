"""Adapts a function on whole batches to `execute`."""

import abc
import functools
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend.batching import BatchLayout
from despina.backend.context import Context
from despina.backend.failures import BatchSplitter
from despina.backend.gpu_pipeline import GpuBatch, GpuPipeline
from despina.backend.model import Model
from despina.backend.rows import RowHints
from despina.base.errors import Error, InvalidArgument, as_error, error_for
from despina.base.records import Request, Response


class TensorModel(Model):
    """A model that maps tensors to tensors. Write `run`; batches are joined, checked and split around it."""

    runs_on_any_thread = False
    """Whether `run` only computes, and may be called on any thread. A quick model may then run on the event loop."""

    _joins_batches = True

    def __init__(self, context: Context, *, unenforced_shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """`unenforced_shapes` has the output shapes that the file declares but its runtime does not hold to."""
        super().__init__(context)
        self._layout = BatchLayout(context.config, unenforced_shapes)
        self._splitter = BatchSplitter(context, functools.partial(_explain, context))
        self.gpu_pipeline: GpuPipeline | None = None
        """Set it to have batches go through that, and not through `run`."""
        self._splitting = False
        self._run_started = self._run_ended = 0

    @abc.abstractmethod
    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        """Compute at least `outputs` for one batch. The results must not be buffers that a later call overwrites.

        Inputs may be read-only. Raise `InvalidArgument` where their values are at fault.
        """

    def row_hints(self) -> RowHints:
        """What the model file says about joining requests. Asked once, before `run` is probed with made-up rows."""
        return RowHints()

    def execute(self, requests: Sequence[Any]) -> list[Response]:
        try:
            if self.gpu_pipeline is None:
                inputs, wanted = self._layout.join(requests)
                self._run_started = time.monotonic_ns()
                try:
                    results = self.run(inputs, wanted)
                finally:
                    self._run_ended = time.monotonic_ns()
                responses = self._layout.split(requests, results, wanted)
            else:
                batch = self._upload(requests)
                self._run_started = self._run_ended = time.monotonic_ns()
                self.gpu_pipeline.launch(batch)
                responses = self._collect(requests, batch)
                self._run_ended = batch.computed_at
        except Exception as exception:
            if self._splitting:
                raise
            failure = exception
        else:
            self._splitter.failed_probes = 0
            return responses
        try:
            return self._recover(requests, failure)
        finally:
            del failure  # It refers to this frame.

    def _upload(self, requests: Sequence[Any]) -> GpuBatch:
        assert self.gpu_pipeline is not None
        parts, wanted = self._layout.group(requests)
        kept = wanted if any(request.keep_on_device for request in requests) else self._layout.states_on_device
        return self.gpu_pipeline.upload(parts, sum([request.rows for request in requests]), wanted, kept)

    def _preview(self, requests: Sequence[Any], batch: GpuBatch) -> dict[Request, Response]:
        """For a batch that has been launched: the unfinished outputs of the requests that ask for them."""
        assert self.gpu_pipeline is not None
        if not any(request.preview_key for request in requests):
            return {}
        results = self.gpu_pipeline.preview(batch)
        return {} if results is None else self._layout.preview(requests, results)

    def _collect(self, requests: Sequence[Any], batch: GpuBatch) -> list[Response]:
        assert self.gpu_pipeline is not None
        return self._layout.split(requests, self.gpu_pipeline.collect(batch), batch.outputs)

    def _recover(self, requests: Sequence[Any], failure: BaseException) -> list[Response]:
        """Answer the requests of a batch that has failed."""
        # Its frames hold the batch's tensors, and the lack of memory may be why it failed.
        traceback.clear_frames(failure.__traceback__)
        # Each part goes through `execute` again, since a subclass may prepare for `run` there.
        self._splitting = True
        try:
            return self._splitter.answer(requests, failure, self.execute)
        finally:
            self._splitting = False


def _explain(context: Context, exception: BaseException) -> Error:
    """Not a method, since a model that its own splitter referred to would keep its weights after an unload."""
    if not isinstance(exception, Error):
        context.logger.error("run failed", exc_info=exception)
    error = as_error(exception)
    verb = "refused its input" if isinstance(error, InvalidArgument) else "failed"
    return error_for(error.code, f"model '{context.name}' {verb}: {error.message}")
