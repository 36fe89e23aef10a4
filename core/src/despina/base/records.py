"""The request and response records, which travel unchanged from a frontend to a backend and back."""

import contextvars
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from despina.base.errors import Error, as_error

Parameters = Mapping[str, Any]
NO_PARAMETERS: Parameters = MappingProxyType({})


class Response:
    """One answer to a request. `outputs` maps names to numpy arrays, and `response[name]` is short for that."""

    __slots__ = ("error", "final", "id", "model", "outputs", "parameters", "version")

    def __init__(
        self,
        outputs: dict[str, Any] | None = None,
        parameters: Parameters = NO_PARAMETERS,
        final: bool = True,
        error: Error | None = None,
    ) -> None:
        self.outputs: dict[str, Any] = {} if outputs is None else outputs
        self.parameters = parameters
        self.final = final
        self.error = error
        self.model = self.version = self.id = ""

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    @property
    def empty(self) -> bool:
        """Whether this is only the flag that ends a stream."""
        return self.final and not self.outputs and not self.parameters and self.error is None

    def __repr__(self) -> str:
        content = f"error={self.error!r}" if self.error else f"outputs={self.outputs!r}"
        return f"Response(model={self.model!r}, version={self.version!r}, {content})"


Callback = Callable[[Response], None]

Submit = Callable[["Request", Callback], None]

DECOUPLED = Response(final=False)
"""Not an answer: it tells a caller that asked, with `announce`, that its request went to a decoupled model."""

DESCRIPTION = "despina_description"
"""A parameter of the refusal of a request with an outdated `signature`: the description of the version it reached."""

TIMING = "despina_timing"
"""A parameter with a request's nanoseconds in the queue and in its batch, and the rows of that batch.

A response from the cache has none, nor has one that a model sent before its batch ended.
"""


class Owner(Protocol):
    """Whatever holds a request inside the engine. Called on the engine's loop."""

    def cancel(self, request: "Request") -> None: ...

    def resume(self, request: "Request") -> None: ...


class Outlet(Protocol):
    """Where a backend's answers go. Called on any thread of the process that runs the model."""

    def send(self, request: "Request", response: Response) -> None: ...

    def reschedule(self, request: "Request") -> None: ...


class _TraceOnDemand:
    """A request's `trace` until that is set. Few requests are asked for it, and over gRPC it is slow to decode."""

    def __get__(self, request: "Request", owner: object = None) -> str:
        if request is None or request.read_header is None:
            return ""
        request.trace = trace = request.read_header(b"traceparent").decode("latin-1")
        return trace


class Request:
    """An inference request. Backends see it through `despina.backend.Request`.

    Rare fields default at class level, so that a plain request pays only for what it sets. Those that every request
    uses have no default there, since Python reads a field that has one several times more slowly.
    """

    # Set by the caller.
    parameters: Parameters = NO_PARAMETERS
    timeout_us = 0
    sequence_start = False
    sequence_end = False
    streaming = False  # The caller takes any number of responses.
    inner = False  # Made by an ensemble or a model, so it is accepted while the server drains.
    keep_on_device = False  # The caller takes outputs in GPU memory as they are.
    trace: Any = _TraceOnDemand()  # The W3C `traceparent` that this request's spans and inner calls go under.
    paused = False  # The caller cannot take more responses for now.
    parents: Sequence["Request"] = ()  # For a call by a model, the batch that the calling thread was executing.
    signature = ""  # That of the `ModelDescription` which the inputs were made for. No other version will run them.
    timed = False  # With a `signature`, asks for the parameter TIMING in the final response.

    # Set by the engine.
    callback: Callback
    length = 0  # Its size along the axis that varies, if its scheduler groups requests by that.
    cancelled = False
    call_failed = False  # A call that a model made for it has failed, at any depth. So its answer may be a fallback.
    repeated = False  # It has been queued again once, because its worker died while it held two batches.
    ticket = 0  # The number by which the engine and a worker process refer to it.
    preview_key = 0  # If set, its worker announces its outputs while the GPU computes them. See `ipc/previews.py`.
    on_preview: Callable[[Any], None]  # Gets that announcement.
    owed = 0  # Flow control: the size of the responses that were delivered, and not yet confirmed to the model.

    # Set where the model runs.
    outlet: Outlet
    answered = False
    unconfirmed = 0  # Flow control: the size of the responses that were sent, and not yet confirmed.
    watcher: Callable[[], None] | None = None  # Called when it is cancelled, or when it may send more.

    def __init__(self, model: str, version: str, inputs: dict[str, Any]) -> None:
        self.model = model
        self.version = version
        self.inputs = inputs

        # Set by the caller.
        self.id = ""
        self.outputs: tuple[str, ...] = ()
        self.priority = 0
        self.sequence_id: int | str = 0
        self.announce = False  # The caller wants `DECOUPLED` first, if the model is decoupled.
        self.top_classes: Mapping[str, int] = NO_PARAMETERS  # Outputs to return as their best k classes.
        self.shared_memory: Any = None  # A `protocol.plan.Placement`, if some tensors live in the client's regions.
        self.wire = ""  # "HTTP" or "GRPC", if a frontend received it.
        self.read_header: Callable[[bytes], bytes] | None = None  # Finds the `trace`, if that has not been set.
        self.received = 0  # When the frontend began to receive it.

        # Set by the engine.
        self.owner: Owner | None = None  # None before admission and after the final response.
        self.rows = 1
        # Requests with equal keys can share a batch. It is a tuple with an item for each input of the config, in order.
        self.key: Hashable = None
        self.arrived = 0
        self.failed = False
        self.instance: Any = None  # Where it was dispatched.

    def send(self, outputs: Mapping[str, Any], parameters: Parameters | None = None, *, final: bool = False) -> None:
        self.outlet.send(self, Response(dict(outputs), parameters or NO_PARAMETERS, final))

    def finish(self) -> None:
        self.outlet.send(self, Response())

    def fail(self, error: BaseException, *, final: bool = True) -> None:
        self.outlet.send(self, Response(final=final, error=as_error(error)))

    def reschedule(self) -> None:
        self.outlet.reschedule(self)


current_batch: contextvars.ContextVar[Sequence[Request]] = contextvars.ContextVar("batch", default=())
"""The requests that the model on this thread is executing."""


def tagged(request: Request, text: str) -> str:
    """An error's text with Triton's prefix, which clients match."""
    return f"[request id: {request.id[:200] or '<id_unknown>'}] {text}"
