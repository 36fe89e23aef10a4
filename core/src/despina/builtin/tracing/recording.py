"""Follows a sampled request through a model, from admission to its final response."""

import itertools
from collections.abc import Callable, Mapping
from time import monotonic_ns
from typing import Any

import numpy as np

from despina.builtin.tracing.trace import Trace
from despina.plugins.engine import ModelVersion, Times
from despina.plugins.errors import Error
from despina.plugins.gateway import Request, Response
from despina.plugins.tasks import Timer
from despina.plugins.tensors import on_host

_RECEIVING = {"HTTP": "HTTP_RECV", "GRPC": "GRPC_WAITREAD"}
_COMPUTE = ("COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START", "COMPUTE_END")


class Recording:
    """Fills in one request's trace, and calls `done` exactly once, when nothing more will be added."""

    def __init__(self, trace: Trace, model: ModelVersion, request: Request, done: Callable[[], None]) -> None:
        self._trace = trace
        self._model = model
        self._request = request
        self._done = done
        self._callback = request.callback
        self._answered = False
        if step := _RECEIVING.get(trace.wire):
            trace.outer += [(f"{step}_START", request.received or request.arrived), (f"{step}_END", request.arrived)]
        trace.stamps.append(("REQUEST_START", request.arrived))

    def begin(self, enqueue: Callable[[Request], None]) -> None:
        request, model = self._request, self._model
        self._keep("TENSOR_QUEUE_INPUT", request.inputs)
        self._trace.stamps.append(("QUEUE_START", monotonic_ns()))
        request.callback = self._respond
        model.execution_listeners[request] = self._executed
        try:
            enqueue(request)
        except Error as error:
            self._trace.error = error.message
            self._trace.stamps.append(("REQUEST_END", monotonic_ns()))
            self._end()
            raise

    def _keep(self, activity: str, tensors: Mapping[str, Any]) -> None:
        if "TENSORS" in self._trace.levels:
            # A model may write into its inputs, and buffers are reused.
            self._trace.tensors += [(activity, name, np.array(on_host(tensor))) for name, tensor in tensors.items()]

    def _executed(self, started: int, times: Times, size: int) -> None:
        # An ensemble has no instance, and computes nothing itself.
        if self._request.instance is not None:
            self._trace.compute += zip(_COMPUTE, itertools.accumulate(times, initial=started), strict=True)
            self._trace.batch_size = size
        if self._answered:
            self._end()

    def _respond(self, response: Response) -> None:
        trace = self._trace
        self._keep("TENSOR_BACKEND_OUTPUT", response.outputs)
        if response.error is not None:
            trace.error = response.error.message
        now = monotonic_ns()
        if response.final:
            trace.stamps.append(("REQUEST_END", now))
        if not trace.wire:
            # The callback may end the parent, which must come last so that both go into one file.
            if response.final:
                self._end_when_timed()
            self._callback(response)
            return
        try:
            self._callback(response)
        finally:
            trace.outer += [("INFER_RESPONSE_COMPLETE", now), (f"{trace.wire}_SEND_START", now)]
            trace.outer.append((f"{trace.wire}_SEND_END", monotonic_ns()))
            if response.final:
                self._end_when_timed()

    def _end_when_timed(self) -> None:
        """A model that sends its own responses can end a request before the batch's times are known."""
        self._answered = True
        if self._model.is_executing(self._request):
            # The times will never be known if its worker dies, so look again.
            Timer(self._end_when_timed).start(1)
        else:
            self._end()

    def _end(self) -> None:
        if self._model.execution_listeners.pop(self._request, None) is not None:
            self._done()
