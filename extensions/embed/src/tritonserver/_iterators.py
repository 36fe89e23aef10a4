"""Submits a request, and hands its responses from the server's thread to the program's."""

import asyncio
import contextlib
import numbers
import queue
from typing import Self

from despina import Error, Response
from despina.plugins.errors import quote
from despina.plugins.gateway import Request
from despina_embed.server import EmbeddedServer, version_text
from tritonserver._devices import parse_device
from tritonserver._errors import InvalidArgumentError, TritonError, triton_error
from tritonserver._records import InferenceRequest, InferenceResponse
from tritonserver._tensor import as_input, as_output

_START, _END = 1, 2


class _Responses:
    """What the two iterators share. Nothing holds a model back for a slow reader, since there may be no reader."""

    def __init__(self, server: EmbeddedServer, request: InferenceRequest, raise_on_error: bool) -> None:
        self._model = request.model
        self._device = None if request.output_memory_type is None else parse_device(request.output_memory_type)
        self._raise_on_error = raise_on_error
        self._ended = False
        try:
            self._gateway = server.gateway
            self._request = _engine_request(request)
            server.admit(self._request, self._receive)
        except Error as error:
            raise triton_error(error) from None

    def cancel(self) -> None:
        """Drop the request if it is queued, or tell its model to stop. Iteration still runs to a final response."""
        self._gateway.cancel(self._request)

    def _receive(self, response: Response) -> None:
        """Called on the server's thread."""
        raise NotImplementedError

    def _convert(self, response: Response) -> InferenceResponse:
        if response.version:
            self._model.version = int(response.version)
        result = InferenceResponse(self._model, self._request.id or None, dict(response.parameters))
        result.final = response.final
        if response.error is not None:
            result.error = triton_error(response.error)
        for name, array in response.outputs.items():
            result.outputs[name] = as_output(array)
        if self._device is not None:
            try:
                result.outputs = {name: tensor.to_device(self._device) for name, tensor in result.outputs.items()}
            except Exception as error:  # CuPy's own errors have no common base.
                result.error = InvalidArgumentError(f"cannot move the outputs to {self._device[0].name}: {error}")
        return result

    def _hand_over(self, item: Response | InferenceResponse) -> InferenceResponse:
        response = self._convert(item) if isinstance(item, Response) else item
        self._ended = response.final
        if response.error is not None and self._raise_on_error:
            raise type(response.error)(*response.error.args, response)
        return response


class ResponseIterator(_Responses):
    """The responses to `Model.infer`, up to and including the final one."""

    def __init__(self, server: EmbeddedServer, request: InferenceRequest, raise_on_error: bool) -> None:
        if not isinstance(request.response_queue, (queue.SimpleQueue, type(None))):
            raise InvalidArgumentError("the response_queue of infer must be a queue.SimpleQueue")
        self._user_queue = request.response_queue
        self._arrived: queue.SimpleQueue[Response | InferenceResponse] = queue.SimpleQueue()
        super().__init__(server, request, raise_on_error)

    def _receive(self, response: Response) -> None:
        if self._user_queue is None:
            self._arrived.put(response)  # The reader converts it, which spares the server's thread.
        else:
            converted = self._convert(response)
            self._user_queue.put(converted)
            self._arrived.put(converted)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        if self._ended:
            raise StopIteration
        return self._hand_over(self._arrived.get())


class AsyncResponseIterator(_Responses):
    """The responses to `Model.async_infer`, for `async for` on the loop that made the call."""

    def __init__(self, server: EmbeddedServer, request: InferenceRequest, raise_on_error: bool) -> None:
        if not isinstance(request.response_queue, (asyncio.Queue, type(None))):
            raise InvalidArgumentError("the response_queue of async_infer must be an asyncio.Queue")
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise InvalidArgumentError("async_infer needs a running event loop; outside one, use infer") from None
        self._user_queue = request.response_queue
        self._arrived: asyncio.Queue[InferenceResponse] = asyncio.Queue()
        self._waiting_put: asyncio.Task[None] | None = None
        """The last of the responses that wait for room in a `response_queue` with a `maxsize`."""
        super().__init__(server, request, raise_on_error)

    def _receive(self, response: Response) -> None:
        with contextlib.suppress(RuntimeError):  # The program's loop has closed, so nobody is left to tell.
            self._loop.call_soon_threadsafe(self._enqueue, response)

    def _enqueue(self, response: Response) -> None:
        converted = self._convert(response)
        self._arrived.put_nowait(converted)
        if self._user_queue is None:
            return
        if self._waiting_put is None and not self._user_queue.full():
            self._user_queue.put_nowait(converted)
        else:
            self._waiting_put = asyncio.create_task(_put_after(self._waiting_put, self._user_queue, converted))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> InferenceResponse:
        if self._ended:
            raise StopAsyncIteration
        return self._hand_over(await self._arrived.get())


async def _put_after(
    earlier: asyncio.Task[None] | None, target: asyncio.Queue[InferenceResponse], response: InferenceResponse
) -> None:
    if earlier is not None:
        await earlier
    await target.put(response)


def _engine_request(given: InferenceRequest) -> Request:
    inputs = {}
    for name, value in given.inputs.items():
        try:
            inputs[name] = as_input(value)
        except (TritonError, Error) as error:
            raise InvalidArgumentError(f"input {quote(name)}: {error}") from None
    request = Request(given.model.name, version_text(given.model.version), inputs)
    request.streaming = True
    if given.request_id is not None:
        if not isinstance(given.request_id, str):
            raise InvalidArgumentError(f"request_id is {quote(given.request_id)} but must be a string")
        request.id = given.request_id
    if given.flags:
        flags = _count("flags", given.flags)
        request.sequence_start, request.sequence_end = bool(flags & _START), bool(flags & _END)
    if (sequence := given.correlation_id) is not None:
        request.sequence_id = sequence if isinstance(sequence, str) else _count("correlation_id", sequence)
    if given.priority:
        request.priority = _count("priority", given.priority)
    if given.timeout:
        request.timeout_us = _count("timeout", given.timeout)
    if given.parameters:
        request.parameters = {key: _parameter(key, value) for key, value in given.parameters.items()}
    return request


def _count(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**64:
        raise InvalidArgumentError(f"{name} is {quote(value)} but must be a whole number, 0 or more")
    return int(value)


def _parameter(key: object, value: object) -> object:
    if not isinstance(key, str) or not isinstance(value, (str, int, float)):
        raise InvalidArgumentError(f"parameter {quote(key)} is {quote(value)} but must be a str, int, float or bool")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InvalidArgumentError(f"parameter {quote(key)} does not fit in 64 bits")
    return value
