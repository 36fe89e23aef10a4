"""`despina.call`: a function's calls to other models, in plain values."""

import asyncio
import contextlib
import contextvars
import enum
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from despina.backend import Array, Client, Code, Context, Error, InvalidArgument, Response, numpy_dtype, suggest
from despina_function import values

_DECODERS: dict[str, Callable[[bytes], Any]] = {"json": json.loads, "file": bytes}
_TRUST_SECONDS = 1.0  # How long a model's tensors are taken to be the same. It may be loaded again with others.


class _Callee:
    """Another model's tensors, and the conversions to and from them."""

    def __init__(self, client: Client, name: str) -> None:
        config = client.config(name)
        self.expires = time.monotonic() + _TRUST_SECONDS
        self.streams = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._plain = client.metadata(name).get("properties", {}).get("plain", {})
        self._batch_axis = config["max_batch_size"] > 0
        self._inputs = {entry["name"]: entry for entry in config["input"]}
        self._dims = {entry["name"]: entry["dims"] for entry in config["output"]}

    def _encoding(self, side: str, name: str) -> str:
        return str(self._plain.get(side, {}).get(name, {}).get("encoding", "text"))

    def inputs(self, fields: Mapping[str, Any]) -> dict[str, Array]:
        tensors = {}
        for name, value in fields.items():
            if name not in self._inputs:
                hint = suggest(name, self._inputs) or f"; it takes {', '.join(self._inputs) or 'none'}"
                raise InvalidArgument(f"it has no input '{name}'{hint}")
            if value is None and self._inputs[name]["optional"]:
                continue
            try:
                tensor = self._tensor(name, value)
            except (TypeError, ValueError) as error:
                raise InvalidArgument(f"invalid field '{name}': {error}") from None
            tensors[name] = tensor[None] if self._batch_axis else tensor
        return tensors

    def _tensor(self, name: str, value: Any) -> Array:
        dtype = numpy_dtype(self._inputs[name]["data_type"])
        if self._encoding("inputs", name) == "json":
            return np.array([values.dump_json(value)], object)
        if dtype.hasobject:
            return np.atleast_1d(np.array(_as_bytes(value), object))
        tensor: Array = np.atleast_1d(values.cast(value.value if isinstance(value, enum.Enum) else value, dtype))
        return tensor

    def answer(self, response: Response) -> Any:
        fields = {name: self._value(name, tensor) for name, tensor in response.outputs.items()}
        return fields[self._plain["answer"]] if "answer" in self._plain else fields

    def _value(self, name: str, tensor: Array) -> Any:
        if self._batch_axis:
            tensor = tensor[0]
        single = self._dims[name] == [1]
        if not tensor.dtype.hasobject:
            schema = self._plain.get("outputs", {}).get(name, {}).get("schema", {})
            return tensor.item() if single else tensor.tolist() if schema.get("type") == "array" else tensor
        decode = _DECODERS.get(self._encoding("outputs", name), _text_if_possible)
        return decode(tensor.item()) if single else np.frompyfunc(decode, 1, 1)(tensor).tolist()


def _as_bytes(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, (list, tuple, np.ndarray)):
        return list(map(_as_bytes, value))
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if values.is_image_type(type(value)):
        return values.write_image(value)
    raise TypeError(f"expected text, bytes or a picture, got {type(value).__name__}")


def _text_if_possible(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


class _Caller:
    """One instance's way to the other models."""

    of_process: ClassVar["_Caller | None"] = None
    """In a worker process, so that the threads that a function starts can call too."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._callees: dict[str, _Callee] = {}

    def known(self, name: str) -> _Callee | None:
        callee = self._callees.get(name)
        return callee if callee is not None and time.monotonic() < callee.expires else None

    def look_up(self, name: str) -> _Callee:
        """It blocks."""
        callee = self._callees[name] = _Callee(self.client, name)
        return callee


_current: contextvars.ContextVar[_Caller | None] = contextvars.ContextVar("caller", default=None)


def serve_calls(context: Context) -> None:
    """Send the calls of this thread, or of this whole worker process, through an instance's client."""
    caller = _current.get()
    if caller is None or caller.client is not context.client:
        caller = _Caller(context.client)
        _current.set(caller)
    if context.isolated:
        _Caller.of_process = caller


@contextlib.contextmanager
def _calling(model: str) -> Iterator[_Caller]:
    caller = _current.get() or _Caller.of_process
    if caller is None:
        raise Error(f"model '{model}' can be called only inside a server; in a test, monkeypatch despina.call")
    try:
        yield caller
    except Error as error:
        # A 400 or a 404 would blame the function's own client.
        code = error.code if error.code in (Code.UNAVAILABLE, Code.CANCELLED) else Code.INTERNAL
        raise Error(f"the call to model '{model}' failed: {error.message}", code) from error


def call(model: str, /, **fields: Any) -> Any:
    """Send one row to another model of this server, and return its answer, or the list of a stream's answers.

    A failure is a `despina.Error`, whose `__cause__` is the other model's own.
    """
    with _calling(model) as caller:
        callee = caller.known(model) or caller.look_up(model)
        if callee.streams:
            return list(map(callee.answer, caller.client.stream(model, callee.inputs(fields))))
        return callee.answer(caller.client.infer(model, callee.inputs(fields)))


async def call_async(model: str, /, **fields: Any) -> Any:
    """`call`, for `async def`."""
    with _calling(model) as caller:
        callee = caller.known(model) or await asyncio.to_thread(caller.look_up, model)
        if callee.streams:
            return [callee.answer(response) async for response in caller.client.stream(model, callee.inputs(fields))]
        return callee.answer(await caller.client.infer_async(model, callee.inputs(fields)))
