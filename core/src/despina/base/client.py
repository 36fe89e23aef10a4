"""`Client`: the one way to ask the engine for something, from any thread of any process."""

import asyncio
import collections
import concurrent.futures
import contextlib
import json
import threading
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from typing import Any

from despina.base import control
from despina.base.errors import InvalidArgument
from despina.base.gateway import Gateway, ask
from despina.base.parameters import check_options
from despina.base.records import Parameters, Request, Response, current_batch
from despina.base.tensors import as_tensor

# With this many responses unread, a call asks its model to wait.
_BACKLOG = 16


class Call:
    """A request in flight. Iterate over it, with `for` or `async for`, or wait for its only response.

    A failure is raised as `despina.Error`. Leaving a loop early, or cancelling the task that waits, cancels the call.
    """

    def __init__(self, gateway: Gateway, request: Request) -> None:
        self._gateway = gateway
        self._request = request
        self._lock = threading.Lock()
        self._responses: collections.deque[Response] = collections.deque()
        self._waiter: concurrent.futures.Future[None] | None = None
        self._paused = self._ended = False
        try:
            check_options(request)
        except InvalidArgument as error:
            self._receive(Response(error=error))
        else:
            gateway.submit(request, self._receive)

    def cancel(self) -> None:
        """Drop the request if it is queued, or tell its model to stop."""
        if not self._ended:
            self._gateway.cancel(self._request)

    def result(self) -> Response:
        """Wait for the end of the call and return its first response."""
        return self._first(list(self))

    def __await__(self) -> Generator[Any, None, Response]:
        async def collect() -> Response:
            return self._first([response async for response in self])

        return collect().__await__()

    def __iter__(self) -> Iterator[Response]:
        with contextlib.closing(self.responses()) as responses:
            for response in responses:
                if self._has_content(response):
                    yield response

    async def __aiter__(self) -> AsyncIterator[Response]:
        try:
            while (step := self._next()) is not None:
                if not isinstance(step, Response):
                    await asyncio.wrap_future(step)
                elif self._has_content(step):
                    yield step
        finally:
            self.cancel()

    async def started(self) -> None:
        """Wait until a response has arrived, and leave it to be read."""
        with self._lock:
            if self._responses or self._ended:
                return
            waiter = self._waiter = concurrent.futures.Future()
        try:
            await asyncio.wrap_future(waiter)
        except asyncio.CancelledError:
            self.cancel()
            raise

    def responses(self) -> Generator[Response, None, None]:
        """Every response as it was sent: errors are not raised, and the flag that ends a stream is included."""
        try:
            while (step := self._next()) is not None:
                if isinstance(step, Response):
                    yield step
                else:
                    self._gateway.check_may_block()
                    step.result()
        finally:
            self.cancel()

    def _has_content(self, response: Response) -> bool:
        if response.error is not None:
            raise response.error
        return not (response.empty and self._request.streaming)

    def _first(self, responses: list[Response]) -> Response:
        return responses[0] if responses else Response()

    def _next(self) -> "Response | concurrent.futures.Future[None] | None":
        """The next response, or a future to wait on for it, or None after the last."""
        with self._lock:
            if self._responses:
                return self._responses.popleft()
            if self._ended:
                return None
            if self._paused:
                self._paused = False
                self._gateway.pause(self._request, False)
            self._waiter = concurrent.futures.Future()
            return self._waiter

    def _receive(self, response: Response) -> None:
        with self._lock:
            self._responses.append(response)
            self._ended = response.final
            waiter, self._waiter = self._waiter, None
            if len(self._responses) >= _BACKLOG and not self._paused:
                self._paused = True
                self._gateway.pause(self._request, True)
        if waiter is not None and waiter.set_running_or_notify_cancel():
            waiter.set_result(None)


class Client:
    """Inference and model control, in plain data and numpy arrays.

    `submit`, `stream` and `infer_async` suit async code. The other methods block, so call them there through
    `asyncio.to_thread`.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def submit(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] = (),
        version: int | str = "",
        id: str = "",
        parameters: Parameters | None = None,
        priority: int = 0,
        timeout_us: int = 0,
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
        streaming: bool = False,
        trace: str = "",
        keep_on_device: bool = False,
    ) -> Call:
        """Start a request and return at once. Leave the arrays unchanged until it ends.

        `trace` is a W3C `traceparent`. A model's call has that of the request that it is executing, if there is one.
        With `keep_on_device`, an output that was made on a GPU may arrive as a `DeviceTensor`.
        """
        request = Request(model, str(version), {name: _input(name, value) for name, value in inputs.items()})
        request.outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        request.id = id
        request.parameters = dict(parameters or {})
        request.priority = priority
        request.timeout_us = timeout_us
        request.sequence_id = sequence_id
        request.sequence_start = sequence_start
        request.sequence_end = sequence_end
        request.streaming = streaming
        request.trace = trace
        request.keep_on_device = keep_on_device
        if parents := current_batch.get():
            request.parents = parents
        return Call(self._gateway, request)

    def infer(self, model: str, inputs: Mapping[str, Any], **options: Any) -> Response:
        """Run a request and return its response. The options are those of `submit`."""
        return self.submit(model, inputs, **options).result()

    async def infer_async(self, model: str, inputs: Mapping[str, Any], **options: Any) -> Response:
        return await self.submit(model, inputs, **options)

    def stream(self, model: str, inputs: Mapping[str, Any], **options: Any) -> Call:
        """Start a request that may have any number of responses, as a decoupled model's does."""
        return self.submit(model, inputs, streaming=True, **options)

    def live(self) -> bool:
        """False once only a new process can help the server, as after a fatal CUDA error in its own."""
        return ask(self._gateway, control.ServerLive())

    def ready(self, model: str = "", version: int | str = "") -> bool:
        """Whether a model can serve now or, with no name, the whole server."""
        return ask(self._gateway, control.ModelReady(model, str(version)) if model else control.ServerReady())

    def metadata(self, model: str, version: int | str = "") -> dict[str, Any]:
        return ask(self._gateway, control.ModelMetadata(model, str(version)))

    def config(self, model: str, version: int | str = "") -> dict[str, Any]:
        return ask(self._gateway, control.ModelConfig(model, str(version)))

    def describe(self, model: str, version: int | str = "") -> dict[str, Any]:
        """The `metadata` with every label, and the parts of the `config` that a caller needs, as of one moment."""
        return ask(self._gateway, control.ModelDescription(model, str(version)))

    def index(self, *, ready: bool = False) -> list[dict[str, str]]:
        return ask(self._gateway, control.RepositoryIndex(ready))

    def statistics(self, model: str = "", version: int | str = "") -> list[dict[str, Any]]:
        return ask(self._gateway, control.ModelStatistics(model, str(version)))

    def load(
        self, model: str, *, config: str | Mapping[str, Any] = "", files: Mapping[str, bytes] | None = None
    ) -> None:
        """Load or reload a model and wait for it.

        `config` is JSON text, or a dict such as `config()` returns. `files` maps `1/model.onnx` to its content.
        """
        text = config if isinstance(config, str) else json.dumps(dict(config))
        uploads = {path: bytes(content) for path, content in (files or {}).items()}
        ask(self._gateway, control.LoadModel(model, text, uploads))

    def unload(self, model: str, *, dependents: bool = False) -> None:
        ask(self._gateway, control.UnloadModel(model, dependents))


def _input(name: str, value: Any) -> Any:
    try:
        tensor = as_tensor(value)
    except (InvalidArgument, ValueError) as error:
        raise InvalidArgument(f"input '{name}' is not a tensor: {error}") from None
    if hasattr(tensor, "flags"):
        # A model in this process must not write into the caller's array.
        tensor = tensor.view()  # type: ignore[union-attr]
        tensor.flags.writeable = False
    return tensor
