"""A loaded version of a model: what every kind shares, from accepting a request to its final response."""

import abc
import enum
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import monotonic_ns
from typing import Any, NamedTuple, Protocol

from despina.backend.names import Names, as_properties
from despina.base.datatypes import BY_CONFIG_NAME
from despina.base.errors import Code, Error, Unavailable, Unsupported
from despina.base.records import DESCRIPTION, TIMING, Callback, Request, Response
from despina.base.shapes import client_shape
from despina.base.tasks import Signal
from despina.engine.execution.validation import RequestValidator
from despina.engine.statistics.counters import Statistics
from despina.engine.statistics.distribution import BACKLOG
from despina.hosting.runner import Times
from despina.repository import ModelSource

log = logging.getLogger("despina")

_serials = itertools.count()


class Readiness(enum.Enum):
    """A version's state in the repository index, by Triton's names."""

    READY = enum.auto()
    LOADING = enum.auto()
    UNLOADING = enum.auto()
    UNAVAILABLE = enum.auto()


class Health(NamedTuple):
    state: Readiness
    reason: str = ""


@dataclass(frozen=True)
class VersionDescription:
    """What a load has found out about a version, before it has any instance."""

    key: str
    """Its model's key in the registry."""
    source: ModelSource
    version: int
    config: dict[str, Any]
    """Completed and checked."""
    names: Names
    """Its own feature names and labels, which its metadata shows."""
    labels: Mapping[str, Sequence[bytes]]
    """Those labels, and the ones in label files that all versions share."""
    statistics: Statistics


class ModelVersion(abc.ABC):
    """One load of one version of a model: a `BackendModel` or an `Ensemble`.

    It owns each request from `submit` to the final response, and counts it in the statistics. The engine and ensembles
    call `submit`. A subclass runs the request, and hands each response to `respond`. A reload makes a new object.
    """

    takes_device_tensors = False
    """Whether it is worth leaving its inputs on a GPU."""

    def __init__(self, description: VersionDescription) -> None:
        self.key = description.key
        self.source = description.source
        self.config = config = description.config
        self.name: str = config["name"]
        self.version = str(description.version)
        self.statistics = description.statistics
        self.names = description.names
        self.labels = description.labels
        self.decoupled: bool = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.serial = next(_serials)
        """Tells this load from every other."""
        self.leases = 0
        """Open requests, and ensemble requests that may yet send one. The model closes only at zero."""
        self.activity = Signal()
        """Notified when a request, a batch or a sequence ends."""
        self.callees: set[tuple[str, str]] = set()
        """The name and version of each model that its answers depend on."""
        self.properties: dict[str, Any] = {}
        """What its backend adds to its metadata."""
        tags = {f"_{key}": value for key, value in config["metric_tags"].items()}
        self.metric_labels: dict[str, str] = {"model": self.name, "version": self.version, **tags}
        """The labels of each of its series."""
        self.load_seconds = 0.0
        """How long it took to build and warm."""
        self.notice = ""
        """A warning that the index shows beside READY."""
        self.instance_listeners: list[Callable[[str], None]] = []
        """Each gets the name of an instance that has started or restarted."""
        self.execution_listeners: dict[Request, Callable[[int, Times, int], None]] = {}
        """For some requests, whom to tell when their batch began, how long it took, and how many rows it had."""
        self.entry_point: Callable[[Request], None] = self.enqueue
        """Where a checked request goes: `enqueue`, wrapped in the plugins' interceptors."""
        self._timings: dict[Request, list[int]] = {}
        """The value of TIMING for each open request that asks for it. It is empty until the request has run."""
        self.validator = RequestValidator(config, self.names.fp64_inputs)
        self.classify: Callable[[Mapping[str, int], Callback], Callback] = _refuse_classes
        """Wraps the callback of a request that has `top_classes`. A plugin sets it, in `despina_model_loaded`."""

    def tensors(self, side: str) -> list[dict[str, Any]]:
        """Each `input` or `output`, as the metadata shows it."""
        batched = self.config["max_batch_size"] > 0
        return [
            {
                "name": entry["name"],
                "datatype": BY_CONFIG_NAME[entry["data_type"]].name,
                "shape": list(client_shape(entry, batched)),
            }
            for entry in self.config[side]
        ]

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """The answer to `ModelDescription`."""
        labels = {output: [label.decode() for label in listed] for output, listed in self.labels.items()}
        properties = self.properties | as_properties(replace(self.names, labels=labels))
        metadata = {"inputs": self.tensors("input"), "outputs": self.tensors("output"), "properties": properties}
        config = {
            "max_batch_size": self.config["max_batch_size"],
            "input": [{"name": each["name"], "optional": bool(each.get("optional"))} for each in self.config["input"]],
            "model_transaction_policy": {"decoupled": self.decoupled},
        }
        signature = hashlib.sha256(repr((metadata, config)).encode()).hexdigest()[:32]
        return {"signature": signature, "metadata": metadata, "config": config}

    def outdated(self) -> Response:
        """The refusal of a request that was made for another description. It counts in no statistics."""
        error = Unavailable(f"model '{self.name}' has changed its inputs or outputs; try again")
        response = Response(parameters={DESCRIPTION: self.description}, error=error)
        response.model, response.version = self.name, self.version
        return response

    def submit_timed(self, request: Request, callback: Callback) -> None:
        """`submit`, with the parameter TIMING added to the final response."""

        def add_timing(response: Response) -> None:
            if response.final and (timing := self._timings.pop(request)):
                response.parameters = {**response.parameters, TIMING: timing}
            callback(response)

        self.submit(request, add_timing)
        self._timings[request] = []

    def submit(self, request: Request, callback: Callback) -> None:
        """Raise, or call `callback` later, on the loop, up to and including one final response."""
        request.arrived = monotonic_ns()
        try:
            if self.decoupled and not request.streaming:
                call = {"HTTP": "HTTP end point", "GRPC": "ModelInfer RPC"}.get(request.wire, "this call")
                raise Unsupported(
                    f"{call} doesn't support models with decoupled transaction policy, and '{self.name}' is one; "
                    "use a gRPC stream, generate_stream or a streaming call"
                )
            self.validator.check(request)
            request.callback = self.classify(request.top_classes, callback) if request.top_classes else callback
            self.entry_point(request)
        except Error:
            self.statistics.failures["OTHER"] += 1
            raise
        request.owner = self
        self.leases += 1

    def respond(self, request: Request, response: Response, now: int, reason: str = "BACKEND") -> None:
        """Hand a response to the caller, unless the request has ended. `reason` is what a failure counts as."""
        if request.owner is None:
            return
        response.model = self.name
        response.version = self.version
        response.id = request.id
        if response.error is not None:
            request.failed = True
        if response.final:
            request.owner = None
            self.leases -= 1
            if self.activity.waiters:
                self.activity.notify()
            statistics = self.statistics
            statistics.last = now
            if request.failed:
                cancelled = request.cancelled or (response.error is not None and response.error.code is Code.CANCELLED)
                statistics.failures["CANCELED" if cancelled else reason] += 1
                statistics.failure_time += now - request.arrived
            else:
                latencies = statistics.latency.fresh
                latencies.append(now - request.arrived)
                if len(latencies) > BACKLOG:
                    statistics.latency.fold()
        try:
            request.callback(response)
        except Exception:
            # The rest of the batch must still be answered.
            log.exception("a response of model '%s' could not be delivered", self.name)
        if response.final:
            # Callbacks often refer to their request, and a cycle would keep its tensors until the next collection.
            del request.callback

    def fail(self, request: Request, error: Error, reason: str = "BACKEND") -> None:
        self.respond(request, Response(error=error), monotonic_ns(), reason)

    def count_execution(
        self, batch: Sequence[Request], responses: Sequence[Response | None], started: int, times: Times
    ) -> None:
        rows = size = 0
        waits = []
        for index, response in enumerate(responses):
            request = batch[index]
            size += request.rows
            if request.arrived and not request.failed and (response is None or response.error is None):
                rows += request.rows
                waits.append(started - request.arrived)
        if waits:
            self.statistics.batch(waits, rows, size, times)
        if self._timings:
            for request in batch:
                if request in self._timings:
                    self._timings[request] = [started - request.arrived, sum(times), size]
        if self.execution_listeners:
            for request in batch:
                if (listener := self.execution_listeners.get(request)) is not None:
                    listener(started, times, size)

    @abc.abstractmethod
    def enqueue(self, request: Request) -> None:
        """Take a checked request, or raise. It must not be answered before this returns."""

    @abc.abstractmethod
    def cancel(self, request: Request) -> None: ...

    @abc.abstractmethod
    def resume(self, request: Request) -> None:
        """The caller can take responses again."""

    @abc.abstractmethod
    async def health(self) -> Health: ...

    @abc.abstractmethod
    def requests(self) -> Iterable[Request]:
        """Those that wait or run, apart from the steps that wait in its own sequences."""

    @property
    def busy(self) -> bool:
        return bool(self.leases or self.open_sequences)

    @property
    def health_is_slow(self) -> bool:
        """Whether `health` may have to wait for an answer from the model."""
        return True

    @property
    def broken(self) -> bool:
        """Whether loading it again could help, even with no file changed."""
        return False

    @property
    def stuck_instances(self) -> int:
        return 0

    @property
    def pending(self) -> int:
        """How many requests wait for an instance."""
        return 0

    @property
    def open_sequences(self) -> int:
        return 0

    def holds_sequence(self, sequence_id: int | str) -> bool:
        return False

    def is_executing(self, request: Request) -> bool:
        """Whether the request is in a batch that an instance has not yet returned from."""
        return False

    def worker_pids(self, *, shared: bool = False) -> list[int]:
        """The workers that only it runs in or, with `shared`, those that other models may run in too."""
        return []

    def keep_in_order(self, request: Request) -> None:  # noqa: B027 - optional
        """For an interceptor that may answer by itself: under `preserve_ordering`, take the request's place in line."""

    def stop_delaying(self) -> None:  # noqa: B027 - optional
        """No more requests are coming, so stop waiting for batches to grow."""

    @abc.abstractmethod
    async def close(self, timeout: float) -> None:
        """Fail what is still open, and release everything. Instances get `timeout` seconds to clean up."""


def _refuse_classes(counts: Mapping[str, int], callback: Callback) -> Callback:
    raise Unsupported("the parameter 'classification' needs the plugin 'classification', which is disabled")


class ModelLookup(Protocol):
    """How ensembles and models find the models that they call. `ModelRegistry` is one."""

    def route(self, request: Request) -> ModelVersion:
        """The version that this request goes to, which may be one on trial. Raises if there is none."""

    def find(self, name: str, version: str = "") -> ModelVersion:
        """That version or, with none named, the live one. Raises if there is none."""
