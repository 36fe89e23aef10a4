"""`InferenceRequest`: both what a model receives and what it sends to other models."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, overload

from despina.backend import Call, CudaTensor, Error, Request, Response
from despina_python.arguments import INT64, UINT32, UINT64, member, switch, whole
from despina_python.bls import ResponseIterator
from despina_python.dlpack import ForeignTensor
from despina_python.errors import TritonModelException, text
from despina_python.response import InferenceResponse, as_json, checked_parameters, from_server
from despina_python.scope import Scope, find_scope, need_scope
from despina_python.sender import InferenceResponseSender
from despina_python.tensor import Tensor, wrap

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2


class MemoryType(enum.IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


@dataclass(frozen=True)
class PreferredMemory:
    """Where a caller would like its results. `is_cpu` says where they are."""

    preferred_memory_type: MemoryType
    preferred_device_id: int = 0

    def __post_init__(self) -> None:
        member(self.preferred_memory_type, "preferred_memory_type", MemoryType)
        whole(self.preferred_device_id, "preferred_device_id", INT64)

    def _place(self, response: InferenceResponse) -> InferenceResponse:
        """What cannot be moved, such as text, or anything on a machine without that GPU, stays where it is."""
        if self.preferred_memory_type == MemoryType.TRITONSERVER_MEMORY_GPU:
            for tensor in response.output_tensors():
                if tensor.is_cpu() or tensor.__dlpack_device__()[1] != self.preferred_device_id:
                    with contextlib.suppress(Error):
                        tensor._data = ForeignTensor(CudaTensor.copy(tensor._data, self.preferred_device_id))
        return response


class _PlacedResponses(ResponseIterator):
    def __init__(self, call: Call, memory: PreferredMemory) -> None:
        super().__init__(call)
        self._memory = memory

    def __next__(self) -> InferenceResponse:
        return self._memory._place(super().__next__())


class InferenceTrace:
    """A request's place in a trace. Give it to `InferenceRequest` to put a call under that request."""

    def __init__(self, traceparent: str = "") -> None:
        self._traceparent = traceparent

    def get_context(self) -> str | None:
        """The request's OpenTelemetry context as JSON, or None if it is not traced."""
        return as_json({"traceparent": self._traceparent}) if self._traceparent else None


class InferenceRequest:
    """A request. Build one to call another model with `exec`; the timeout is in microseconds."""

    _sender: InferenceResponseSender | None = None
    _rescheduled = False
    _memory: PreferredMemory | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name")
        if isinstance(requested_output_names, (str, bytes)):
            raise TypeError("requested_output_names must be a list of names")
        if not isinstance(correlation_id, str):
            if correlation_id is not None and not hasattr(correlation_id, "__index__"):
                raise TritonModelException("Correlation ID must be integer or string")
            correlation_id = whole(correlation_id, "correlation_id", UINT64)
        if trace is not None and not isinstance(trace, InferenceTrace):
            raise TypeError(f"trace must be what a request's trace() returns, not {type(trace).__name__}")
        if preferred_memory is not None and not isinstance(preferred_memory, PreferredMemory):
            raise TypeError(f"preferred_memory must be a PreferredMemory, not {type(preferred_memory).__name__}")
        self._memory = preferred_memory
        self._trace = "" if trace is None else trace._traceparent
        self._id = text(request_id, "request_id")
        self._model = text(model_name, "model_name")
        self._inputs = list(inputs)
        self._outputs = tuple(dict.fromkeys(text(name, "an output's name") for name in requested_output_names))
        whose = f"for request with id '{self._id}' and model name '{self._model}'"
        if any(tensor is None for tensor in self._inputs):
            raise TritonModelException(f"Input tensor {whose} should not be empty.")
        if not all(isinstance(tensor, Tensor) for tensor in self._inputs):
            raise TypeError("inputs must hold Tensor objects")
        if "" in self._outputs:
            raise TritonModelException(f"Requested output name {whose} should not be empty.")
        self._correlation_id = correlation_id
        self._version = whole(model_version, "model_version", INT64)
        self._flags = whole(flags, "flags", UINT32)
        self._timeout = whole(timeout, "timeout", UINT64)
        self._parameters = {} if parameters is None else checked_parameters(parameters, nested=True)
        # Found now, since `exec` may be handed to a thread that has none of the model's code on its stack.
        self._scope = find_scope()

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = whole(flags, "flags", UINT32)

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        """The parameters, as JSON."""
        return as_json(self._parameters)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._trace)

    def is_cancelled(self) -> bool:
        return False

    def get_response_sender(self) -> InferenceResponseSender:
        raise TritonModelException("only a request that `execute` received has a response sender")

    def set_release_flags(self, flags: int) -> None:
        """With `TRITONSERVER_REQUEST_RELEASE_RESCHEDULE`, the request comes again after `execute` returns."""
        if flags not in (TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE):
            whole(flags, "flags", UINT32)
            raise TritonModelException(f"{flags!r} is not a release flag")
        self._rescheduled = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    def exec(self, decoupled: Literal[True]) -> ResponseIterator: ...
    @overload
    def exec(self, decoupled: bool) -> InferenceResponse | ResponseIterator: ...
    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Call the model. A failure comes back as a response that has an error."""
        if switch(decoupled, "decoupled"):
            call = self._submit(streaming=True, copy=True)
            return ResponseIterator(call) if self._memory is None else _PlacedResponses(call, self._memory)
        try:
            return self._result(self._submit(streaming=False, copy=False).result())
        except Error as error:
            return from_server(Response(error=error))

    @overload
    async def async_exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    async def async_exec(self, decoupled: Literal[True]) -> ResponseIterator: ...
    @overload
    async def async_exec(self, decoupled: bool) -> InferenceResponse | ResponseIterator: ...
    async def async_exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """The same as `exec`, without blocking the event loop. Cancelling the task cancels the call."""
        if switch(decoupled, "decoupled"):
            responses = self.exec(decoupled=True)
            # Iterating blocks the loop, so the wait for the first response, usually the longest, happens here.
            await responses._call.started()
            return responses
        try:
            return self._result(await self._submit(streaming=False, copy=True))
        except Error as error:
            return from_server(Response(error=error))

    def _result(self, response: Response) -> InferenceResponse:
        return from_server(response) if self._memory is None else self._memory._place(from_server(response))

    def _submit(self, *, streaming: bool, copy: bool) -> Call:
        scope = self._scope or need_scope("exec")
        if not scope.serving:
            raise TritonModelException("BLS is only supported during the 'execute' function.")
        inputs = {tensor._name: tensor._export(copy) for tensor in self._inputs}
        if len(inputs) < len(self._inputs):
            names = ", ".join(tensor._name for tensor in self._inputs)
            raise TritonModelException(f"the request for model '{self._model}' names an input twice: {names}")
        return scope.context.client.submit(
            self._model,
            inputs,
            outputs=self._outputs,
            version="" if self._version == -1 else self._version,
            id=self._id,
            parameters=self._parameters,
            timeout_us=self._timeout,
            sequence_id=self._correlation_id,
            sequence_start=bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            sequence_end=bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
            streaming=streaming,
            trace=self._trace,
            keep_on_device=not self._memory or self._memory.preferred_memory_type == MemoryType.TRITONSERVER_MEMORY_GPU,
        )


class _Lazy:
    """A field that is computed until it is set. `__getattr__` would slow down every other attribute."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, request: object, owner: type) -> Any:
        return self if request is None else self._compute(request)


_lazy: Any = _Lazy


class ReceivedRequest(InferenceRequest):
    """A request from the server. It sets the fields that every model reads, and the others when one is asked for."""

    _scope: Scope
    _id = _lazy(lambda it: it._request.id)
    _correlation_id = _lazy(lambda it: it._request.sequence_id)
    _flags = _lazy(lambda it: it._request.sequence_start + 2 * it._request.sequence_end)
    _timeout = _lazy(lambda it: it._request.timeout_us)
    _parameters = _lazy(lambda it: it._request.parameters)
    _trace = _lazy(lambda it: it._request.trace)
    _outputs = _lazy(lambda it: it._request.outputs)
    _model = _lazy(lambda it: it._scope.context.name)
    _version = _lazy(lambda it: it._scope.context.version)

    def __init__(self, request: Request, scope: Scope) -> None:
        self._request = request
        self._scope = scope
        self._inputs = inputs = []
        for name, data in request.inputs.items():
            inputs.append(wrap(name, data))

    def is_cancelled(self) -> bool:
        return self._request.cancelled

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            sender = InferenceResponseSender(self._request, self._scope)
            # `execute` and a thread of the model may both get here.
            if vars(self).setdefault("_sender", sender) is not sender:
                sender._release()
        assert self._sender is not None
        return self._sender
