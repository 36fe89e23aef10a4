"""Drives one backend object. The same code runs in a thread of the server and in a worker process."""

import gc
import importlib
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from despina.backend import Context, Device, Metrics, Model, TensorModel
from despina.backend.context import SharedObjects
from despina.backend.failures import BatchError, is_shared, limit_tracebacks, withhold
from despina.backend.names import as_properties
from despina.backend.rows import RowFinding, examine_rows
from despina.base.client import Client
from despina.base.cuda import device as gpus
from despina.base.errors import Error, without_frames
from despina.base.gateway import Gateway
from despina.base.records import Request, Response, current_batch
from despina.base.tensors import DeviceTensor, on_host
from despina.hosting.outputs import OutputRules

Times = tuple[int, int, int]
"""Nanoseconds that a batch spent on its inputs, in the model, and on its outputs."""

WINDOW = 64
"""How far, in `cost`, a stream's producer may run ahead of its reader."""


def _name_the_request(record: logging.LogRecord) -> bool:
    if ids := [request.id for request in current_batch.get() if request.id]:
        record.request_id = ",".join(dict.fromkeys(ids))
    return True


def _name_the_model(record: logging.LogRecord) -> bool:
    """Triton's log format has no place for a logger's name, and a traceback need not show whose it is."""
    if record.exc_info:
        model = record.name.removeprefix("despina.models.")
        record.msg, record.args = f"model '{model}': {record.getMessage()}", None
    return True


def cost(response: Response) -> int:
    """What a response uses of its stream's `WINDOW`: one, and one more for each 64 KiB in it."""
    size = 0
    for tensor in response.outputs.values():
        if tensor.dtype.hasobject:
            size += sum(map(len, tensor.flat))
        else:
            size += getattr(tensor, "nbytes", 0) or math.prod(tensor.shape) * tensor.dtype.itemsize
    return 1 + (size >> 16)


@dataclass(frozen=True)
class InstanceSpec:
    """All that is needed to build an instance, as plain data."""

    target: str
    name: str
    version: int
    path: str
    file: str
    config: dict[str, Any]
    instance: str
    kind: Any
    device: int
    group: dict[str, Any]
    settings: dict[str, str]
    auto_complete: bool
    gpu_optional: bool = False


class Described(NamedTuple):
    """What a backend reads from a model's file."""

    config: dict[str, Any]
    """As the backend has completed it."""
    gpu: bool
    """Whether `KIND_AUTO` may mean a GPU."""
    names: dict[str, Any]
    """The names of features and classes, in the form of a model's metadata."""


class Started(NamedTuple):
    """What the engine needs to know of a model that has been built."""

    metadata: dict[str, Any]
    has_readiness_check: bool = False
    takes_device_tensors: bool = False
    runs_on_any_thread: bool = False
    repeatable: bool = False
    """Whether a batch may be run again, in another process, as if for the first time."""
    overlaps: bool = False
    """Whether it gains from being sent its next batch while one runs."""


class Responder(Protocol):
    """The way back to the engine, from any thread."""

    def respond(self, request: Request, response: Response) -> None: ...

    def reschedule(self, request: Request) -> None: ...

    def stage(self, responses: Sequence[Response | None]) -> None:
        """Make their device tensors fit to leave. It may wait for the engine, so no lock is held."""


class Runner:
    """Owns one instance's backend object, checks its outputs, and holds back a stream whose reader is slow.

    A `ThreadHost` or a `Worker` calls it, on the instance's one thread. `ready`, `confirm` and the methods that a
    model reaches through its requests may be called on any.
    """

    def __init__(self, responder: Responder, gateway: Gateway, shared: SharedObjects, isolated: bool = False) -> None:
        self._responder = responder
        self._isolated = isolated
        self._client = Client(gateway)
        self._metrics = Metrics(gateway)
        self._shared = shared
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._model: Model | None = None
        self._tensor_model: TensorModel | None = None
        self.overlapping: TensorModel | None = None
        """The model, if its batches may be in different stages of a `GpuPipeline` at once."""

    def describe(self, spec: InstanceSpec) -> Described:
        model_class = load_target(spec.target)
        gpu = not spec.gpu_optional or model_class.can_use_gpu()
        context = self._context(spec, Device(spec.kind, spec.device) if gpu else Device())
        config = model_class.describe(context)
        return Described(config, bool(gpu), as_properties(model_class.describe_names(context)))

    def start(self, spec: InstanceSpec) -> Started:
        """Build the model."""
        config = spec.config
        self._rules = OutputRules(config)
        self._decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._iterative = config.get("sequence_batching", {}).get("iterative_sequence", False)
        self._model = model = load_target(spec.target)(self._context(spec, Device(spec.kind, spec.device)))
        self._tensor_model = model if isinstance(model, TensorModel) else None
        # A worker's inputs are copied to the host by the server, before they are sent.
        self._copy_to_host = not model.accepts_device_tensors and not self._isolated
        if model.accepts_device_tensors:
            states = frozenset(state["output_name"] for state in config.get("sequence_batching", {}).get("state", ()))
            self._rules.states_on_device = states
            if self._tensor_model is not None:
                self._tensor_model._layout.states_on_device = states
        repeatable = self._tensor_model is not None and "sequence_batching" not in config
        if repeatable and isinstance(model, TensorModel) and model.gpu_pipeline is not None:
            # A model with an `execute` of its own needs each batch to pass through it.
            self.overlapping = model if type(model).execute is TensorModel.execute else None
        return Started(
            metadata=model.metadata(),
            has_readiness_check=getattr(model.ready, "__func__", None) is not Model.ready,
            takes_device_tensors=bool(model.accepts_device_tensors),
            runs_on_any_thread=bool(getattr(model, "runs_on_any_thread", False)),
            repeatable=repeatable,
        )

    def probe_rows(self) -> RowFinding | None:
        """Whether the started model's rows are independent, or None if it gets each request of a batch apart."""
        if (model := self._tensor_model) is None:
            return None
        finding = examine_rows(model.context.config, model.run, model.row_hints())
        if not model.ready():
            raise Error("it is no longer ready afterwards")
        return finding

    def _context(self, spec: InstanceSpec, device: Device) -> Context:
        logger = logging.getLogger("despina.models").getChild(spec.name)
        logger.addFilter(_name_the_request)
        logger.addFilter(_name_the_model)
        limit_tracebacks(logger)
        return Context(
            name=spec.name,
            version=spec.version,
            path=Path(spec.path),
            file=Path(spec.file),
            config=spec.config,
            client=self._client,
            metrics=self._metrics,
            logger=logger,
            instance=spec.instance,
            device=device,
            group=spec.group,
            settings=spec.settings,
            auto_complete=spec.auto_complete,
            isolated=self._isolated,
            _shared=self._shared,
        )

    def run(self, batch: list[Request]) -> tuple[Sequence[Response | None], Times]:
        """Execute a batch. Never raises: a failure becomes the response of each request that is still open."""
        model = self._model
        assert model is not None
        started = time.monotonic_ns()
        results: Sequence[Response | None] | None
        token = current_batch.set(batch)
        try:
            for request in batch:
                request.outlet = self
                # A request from HTTP or gRPC has no device tensors, and neither has any until the first is made.
                if not request.wire and self._copy_to_host and DeviceTensor._ever:
                    request.inputs = {name: on_host(tensor) for name, tensor in request.inputs.items()}
            results = model.execute(batch)
            if results is not None and len(results) != len(batch):
                raise BatchError(f"execute returned {len(results)} responses for {len(batch)} requests")
        except BaseException as exception:  # A model's sys.exit() must not end its thread.
            results = _failed(model.context, batch, exception)
        finally:
            current_batch.reset(token)
        executed = time.monotonic_ns()
        if (
            (tensor_model := self._tensor_model) is not None
            and results is not None
            and tensor_model._run_started >= started
        ):
            # A `TensorModel` has checked and selected its outputs already.
            self._rules.reshape_all(results)
            begin, end = tensor_model._run_started, tensor_model._run_ended
            return results, (begin - started, end - begin, time.monotonic_ns() - end)
        responses: list[Response | None] = []
        for request in batch:
            response = results[len(responses)] if results else None
            responses.append(response and self._final_response(request, response))
        return responses, (0, executed - started, time.monotonic_ns() - executed)

    def recover(self, batch: list[Request], failure: BaseException) -> list[Response]:
        """The responses for a batch of the `overlapping` model that has failed in one of its stages. Never raises."""
        assert self.overlapping is not None
        try:
            return self.overlapping._recover(batch, failure)
        except BaseException as exception:
            return _failed(self.overlapping.context, batch, exception)

    def reshape(self, responses: Sequence[Response]) -> None:
        """Give a `TensorModel`'s outputs the shapes that clients see, as `run` does."""
        self._rules.reshape_all(responses)

    def _final_response(self, request: Request, response: Response) -> Response | None:
        try:
            response = self._rules.apply(request, response)
        except Exception as error:
            response = Response(error=without_frames(error))
        response.final = True
        with self._lock:
            if request.answered:
                return None
            request.answered = True
        return response

    def send(self, request: Request, response: Response) -> None:
        """Pass on a response that the model sends by itself. It waits while the stream's reader is too far behind."""
        response = self._rules.apply(request, response)
        response.final = response.final or not self._decoupled
        if DeviceTensor._ever:
            self._responder.stage((response,))
        with self._changed:
            while not response.final and self.congested(request):
                self._changed.wait()
            if request.answered:
                raise Error("a response was sent for a request that has already ended")
            if response.final:
                request.answered = True
                request.watcher = None
            else:
                request.unconfirmed += cost(response)
            self._responder.respond(request, response)

    def reschedule(self, request: Request) -> None:
        if not self._iterative:
            raise Error("a request can be rescheduled only if the config sets sequence_batching.iterative_sequence")
        if not request.answered:
            self._responder.reschedule(request)

    def congested(self, request: Request) -> bool:
        return request.unconfirmed >= WINDOW and not request.cancelled and not request.answered

    def watch(self, request: Request, watcher: Callable[[], None]) -> None:
        """Have `watcher` called, on some other thread, when the request is cancelled or may send again."""
        request.watcher = watcher

    def confirm(self, request: Request, delivered: int) -> None:
        """Wake a producer: responses were delivered, or the request was cancelled."""
        with self._changed:
            request.unconfirmed -= delivered
            self._changed.notify_all()
        if (watcher := request.watcher) is not None:
            watcher()

    def ready(self) -> bool:
        return self._model is not None and self._model.ready() is True

    def close(self) -> None:
        model, self._model, self._tensor_model, self.overlapping = self._model, None, None, None
        try:
            if model is not None:
                model.close()
                survivor = weakref.ref(model)
                del model
                # A model in a reference cycle would keep its weights until the collector happened to run.
                if survivor() is not None:
                    gc.collect()
        finally:
            gpus.trim()


def _failed(context: Context, batch: list[Request], exception: BaseException) -> list[Response]:
    if not isinstance(exception, BatchError) and is_shared(context, batch):
        exception = withhold(context, exception)
    elif not isinstance(exception, Error):
        context.logger.error("execute failed", exc_info=exception)
    return [Response(error=without_frames(exception)) for _ in batch]


def load_target(target: str) -> type[Model]:
    """Import the backend's class, which `target` names as `module:class`."""
    module, _, name = target.partition(":")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise Error(f"its backend, {target}, failed to import: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise Error(f"its backend, {target}, is not a TensorModel, RequestModel or StreamModel")
    return found


def may_overlap(spec: InstanceSpec) -> bool:
    """Whether the instance is a `TensorModel` on a GPU, and so may turn out to have a `GpuPipeline`."""
    try:
        return (
            spec.kind == "GPU" and "sequence_batching" not in spec.config and load_target(spec.target).pipelines_on_gpu
        )
    except Exception:
        return False  # Starting it reports that.


def guarded(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Error | None]:
    """Call into a backend. What it did not mean to raise is logged with its traceback."""
    try:
        return function(*arguments), None
    except BaseException as exception:
        if not isinstance(exception, Error):
            logging.getLogger("despina.models").exception("the backend's %s raised", function.__name__)
        return None, without_frames(exception)
