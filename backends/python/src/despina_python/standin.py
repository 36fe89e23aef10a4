"""What stands in for the server when `despina_python.testing` runs a model."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from despina.backend import (
    Cancelled,
    Error,
    InvalidArgument,
    NotFound,
    Response,
    as_tensor,
    datatype_of,
    numpy_dtype,
    suggest,
)
from despina.plugins import gateway as calls
from despina.plugins.gateway import ControlCall, Gateway, Reply
from despina.testing import output_shape

Target = Callable[[dict[str, Any]], Mapping[str, Any] | Iterable[Mapping[str, Any]]]
Series = tuple[str, frozenset[tuple[str, str]]]


class OpenRequest:
    """A client's request as the `despina.backend.Request` that a model gets."""

    def __init__(self, record: Any, callback: Callable[[Response], None], config: Mapping[str, Any]) -> None:
        self._record = record
        self._callback = callback
        self._config = config
        self._lock = threading.Lock()
        self.ended = self.rescheduled = False
        self.outputs = record.outputs or tuple(entry["name"] for entry in config["output"])
        self.inputs = _checked_inputs(record.inputs, config)
        if unknown := set(self.outputs) - {entry["name"] for entry in config["output"]}:
            raise InvalidArgument(f"unexpected inference output '{min(unknown)}' for model '{config['name']}'")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._record, name)

    def send(
        self, outputs: Mapping[str, Any], parameters: Mapping[str, Any] | None = None, *, final: bool = False
    ) -> None:
        self.respond(Response(dict(outputs), parameters or {}, final))

    def finish(self) -> None:
        self.respond(Response())

    def fail(self, error: Error, *, final: bool = True) -> None:
        self.respond(Response(final=final, error=error))

    def reschedule(self) -> None:
        if not self._config.get("sequence_batching", {}).get("iterative_sequence"):
            raise Error("a request can be rescheduled only if the config sets sequence_batching.iterative_sequence")
        self.rescheduled = True
        self.sequence_start = self.sequence_end = False

    def respond(self, response: Response) -> None:
        response.outputs = {
            entry["name"]: _reshaped_output(response.outputs[entry["name"]], entry, self._config)
            for entry in self._config["output"]
            if entry["name"] in self.outputs and entry["name"] in response.outputs
        }
        with self._lock:
            if self.ended:
                raise Error("a response was sent for a request that has already ended")
            self.ended = response.final
            self._callback(response)


def _checked_inputs(inputs: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse what the server would, so that a test cannot pass on a request that no client could make."""
    entries = {entry["name"]: entry for entry in config["input"]}
    controls = [control["name"] for control in config.get("sequence_batching", {}).get("control_input", ())]
    checked = dict(inputs)
    for name in inputs.keys() - entries.keys() - set(controls):
        raise InvalidArgument(f"unexpected inference input '{name}'{suggest(name, entries)}")
    for name, entry in entries.items():
        if name not in inputs:
            if not entry["optional"]:
                raise InvalidArgument(f"input '{name}' is missing")
            continue
        array, dtype = inputs[name], numpy_dtype(entry["data_type"])
        if array.dtype != dtype:
            raise InvalidArgument(f"input '{name}' is {datatype_of(array.dtype)} but needs {datatype_of(dtype)}")
        if not _fits(array.shape, pattern := _pattern(entry["dims"], config)):
            raise InvalidArgument(f"input '{name}' has shape {list(array.shape)} but needs {pattern}")
        if (limit := config["max_batch_size"]) and not 1 <= len(array) <= limit:
            raise InvalidArgument(f"input '{name}' has {len(array)} rows but needs 1 to {limit}")
        checked[name] = _reshaped_input(array, entry, config)
    return checked


def _pattern(dims: list[int], config: Mapping[str, Any]) -> list[int]:
    return [-1, *dims] if config["max_batch_size"] else dims


def _fits(shape: tuple[int, ...], pattern: list[int]) -> bool:
    return len(shape) == len(pattern) and all(want in (-1, size) for size, want in zip(shape, pattern, strict=True))


def _reshaped_input(array: Any, entry: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    if "reshape" not in entry:
        return array
    source, target = _pattern(entry["dims"], config), _pattern(entry["reshape"]["shape"], config)
    free = (size for size, want in zip(array.shape, source, strict=True) if want == -1)
    return array.reshape([next(free) if want == -1 else want for want in target])


def _reshaped_output(array: Any, entry: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    if "reshape" not in entry:
        return array
    return array.reshape(output_shape(entry, config["max_batch_size"] > 0, array.shape))


class Transport(Gateway):
    """The parts of a `Client`'s gateway that need no server."""

    def cancel(self, request: Any) -> None:
        request.cancelled = True

    def pause(self, request: Any, paused: bool) -> None:
        """A test's stream is small enough to buffer."""

    def call(self, call: ControlCall[Any]) -> Reply[Any]:
        reply: Reply[Any] = Reply()
        reply.resolve(self.answer_call(call))
        return reply

    def answer_call(self, call: ControlCall[Any]) -> Any:
        raise Error(f"a model under test cannot make {type(call).__name__} calls")


class Surroundings(Transport):
    """The other models and the metrics that a model under test sees."""

    def __init__(self, targets: Mapping[str, Target]) -> None:
        self._targets = targets
        self._unloaded: set[str] = set()
        self._handles: dict[int, Series] = {}
        self._kinds: dict[str, str] = {}
        self._lock = threading.RLock()
        self.values: dict[Series, Any] = {}

    def submit(self, request: Any, callback: Callable[[Response], None]) -> None:
        threading.Thread(target=self._answer, args=(request, callback), daemon=True).start()

    def _answer(self, request: Any, callback: Callable[[Response], None]) -> None:
        def response(outputs: Mapping[str, Any], final: bool) -> Response:
            return Response({name: as_tensor(outputs[name]) for name in request.outputs or outputs}, final=final)

        try:
            if not self._ready(request.model):
                raise NotFound(f"Request for unknown model: '{request.model}' is not among this test's `models`")
            result = self._targets[request.model](request.inputs)
            if isinstance(result, Mapping):
                return callback(response(result, final=True))
            if not request.streaming:
                raise InvalidArgument(f"model '{request.model}' is decoupled, so call it with decoupled=True")
            for outputs in result:
                if request.cancelled:
                    raise Cancelled("the request was cancelled")
                callback(response(outputs, final=False))
            callback(Response())
        except BaseException as error:
            callback(Response(error=error if isinstance(error, Error) else Error(f"{type(error).__name__}: {error}")))

    def answer_call(self, call: ControlCall[Any]) -> Any:
        match call:
            case calls.ModelReady(model):
                return self._ready(model)
            case calls.LoadModel(model):
                self._load(model)
            case calls.UnloadModel(model):
                self._unloaded.add(model)
            case calls.DeclareMetric(kind, name):
                self._declare_metric(kind, name)
            case calls.OpenMetric(handle, kind, name, _, labels):
                self._handles[handle] = series = (name, frozenset(labels.items()))
                self.values.setdefault(series, [] if kind == "histogram" else 0.0)
            case calls.UpdateMetric(handle, action, value):
                self._update_metric(handle, action, value)
            case calls.ReadMetric(handle):
                return float(self.values[self._handles[handle]])
            case calls.CloseMetric(handle):
                self._close_metric(handle)
            case _:
                return super().answer_call(call)
        return None

    def _ready(self, model: str) -> bool:
        return model in self._targets and model not in self._unloaded

    def _load(self, model: str) -> None:
        if model not in self._targets:
            raise Error(f"failed to load '{model}', which is not among this test's `models`")
        self._unloaded.discard(model)

    def _declare_metric(self, kind: str, name: str) -> None:
        if self._kinds.setdefault(name, kind) != kind:
            raise InvalidArgument(f"metric '{name}' already exists as a {self._kinds[name]}, so it cannot be a {kind}")

    def _update_metric(self, handle: int, action: str, value: float) -> None:
        series = self._handles[handle]
        with self._lock:
            if action == "set":
                self.values[series] = value
            else:
                self.values[series] += [value] if action == "observe" else value

    def _close_metric(self, handle: int) -> None:
        series = self._handles.pop(handle, None)
        if series is not None and series not in list(self._handles.values()):
            self.values.pop(series, None)
