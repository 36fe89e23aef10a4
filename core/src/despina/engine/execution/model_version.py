"""A loaded version of a model: what every kind shares, from admitting a request to its final response."""

import abc
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

from despina.backend.names import Names
from despina.base.errors import Code, Error, Unsupported
from despina.base.records import Callback, Request, Response
from despina.engine.execution.classification import Classifier
from despina.engine.execution.validation import RequestValidator
from despina.engine.statistics.counters import Statistics
from despina.engine.statistics.distribution import BACKLOG
from despina.hosting.runner import Times
from despina.repository import ModelSource

log = logging.getLogger("despina")

READY = ("READY", "")

_serials = itertools.count()


@dataclass(frozen=True)
class Blueprint:
    """A version, as it was read and completed."""

    source: ModelSource
    version: int
    config: dict[str, Any]
    names: Names
    """Its own feature names and labels, which its metadata shows."""
    labels: Mapping[str, Sequence[bytes]]
    """Those labels, and the ones in label files that all versions share."""
    statistics: Statistics


class ModelVersion(abc.ABC):
    takes_device_tensors = False
    """Whether it is worth leaving its inputs on a GPU."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.source = blueprint.source
        self.config = config = blueprint.config
        self.name: str = config["name"]
        self.version = str(blueprint.version)
        self.statistics = blueprint.statistics
        self.names = blueprint.names
        self.labels = blueprint.labels
        self.decoupled: bool = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.serial = next(_serials)
        """Tells this load from every other."""
        self.leases = 0
        """Open requests, and ensemble requests that may yet send one. The model closes only at zero."""
        self.callees: set[tuple[str, str]] = set()
        """The models that its answers depend on."""
        self.properties: dict[str, Any] = {}
        self.metric_labels: dict[str, str] = {}
        self.begin: Callable[[Request], None] = self.start
        """Where an admitted request goes. The response cache steps in here."""
        self.tap: Callable[[ModelVersion, Request], None] | None = None
        """While anything is traced, called in place of `begin`."""
        self.watched: dict[Request, Callable[[int, Times, int], None]] = {}
        """Traced requests, and whom to tell of their execution's start, times and rows."""
        self._admission = RequestValidator(config)
        self._classifier = Classifier(config, blueprint.labels)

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
            self._admission.check(request)
            request.callback = self._classifier.wrap(request.top_classes, callback) if request.top_classes else callback
            if self.tap is None:
                self.begin(request)
            else:
                self.tap(self, request)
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

    def executed(
        self, batch: Sequence[Request], responses: Sequence[Response | None], started: int, times: Times
    ) -> None:
        """Count one execution."""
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
        if self.watched:
            for request in batch:
                if (tell := self.watched.get(request)) is not None:
                    tell(started, times, size)

    def fail(self, request: Request, error: Error, reason: str = "BACKEND") -> None:
        self.respond(request, Response(error=error), monotonic_ns(), reason)

    @abc.abstractmethod
    def start(self, request: Request) -> None:
        """Take an admitted request, or raise. It must not be answered before this returns."""

    @abc.abstractmethod
    def cancel(self, request: Request) -> None: ...

    @abc.abstractmethod
    def resume(self, request: Request) -> None:
        """The caller can take responses again."""

    @abc.abstractmethod
    async def health(self) -> tuple[str, str]:
        """The state and reason for the repository index."""

    @property
    def broken(self) -> bool:
        """Whether loading it again could help, even with no file changed."""
        return False

    @property
    def pending(self) -> int:
        return 0

    @property
    def open_sequences(self) -> int:
        return 0

    @abc.abstractmethod
    def requests(self) -> Iterable[Request]:
        """Those that wait or run, apart from the steps that wait in its own sequences."""

    def holds_sequence(self, sequence_id: int | str) -> bool:
        return False

    def hurry(self) -> None:  # noqa: B027 - optional
        """No more requests are coming, so stop waiting for them."""

    async def close(self, timeout: float) -> None:  # noqa: B027 - optional
        """Fail what is still open, and release everything."""
