"""The gateway of a model that calls other models. Its calls end with the requests that they were made for."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from despina.base.control import ControlCall, LoadModel, ModelConfig, ModelMetadata, ModelReady, UnloadModel
from despina.base.errors import Cancelled, Error
from despina.base.gateway import Gateway, LocalGateway, Reply, cancel, pause
from despina.base.records import Callback, Request, Response
from despina.engine.execution.model_version import ModelLookup
from despina.engine.statistics.custom_metrics import Family, InstanceMetrics

R = TypeVar("R")

_MAY_WAIT_FOR_A_LOAD = (LoadModel, UnloadModel, ModelMetadata, ModelConfig)


class Caller(Protocol):
    """What `InnerCalls` reads of its instance."""

    working: bool
    batch: list[Request]
    open: set[Request]


class InnerCall(NamedTuple):
    parents: Sequence[Request]
    batch: list[Request]
    """The batch that was executing when the call was made."""
    certain: bool
    """Whether it came from that execution itself, rather than from some other thread of the model."""


class InnerCalls(LocalGateway):
    """Stands between one instance and the engine. It owns the instance's open calls and its custom metrics."""

    def __init__(
        self,
        caller: Caller,
        engine: Gateway,
        models: ModelLookup,
        metrics: dict[str, Family],
        callees: set[tuple[str, str]],
        on_wait: Callable[[], None],
    ) -> None:
        """Each model that is called is added to `callees`. `on_wait` is called when the instance may begin to wait."""
        super().__init__()
        self._caller = caller
        self._engine = engine
        self._models = models
        self._callees = callees
        self._on_wait = on_wait
        self._metrics = InstanceMetrics(metrics)
        self._handlers = self._metrics.handlers()
        self.open: dict[Request, InnerCall] = {}
        self.awaiting_loads: dict[Reply[Any], tuple[str, list[Request]]] = {}
        """For each control call that may wait for a load: that model, and the batch that was executing."""

    def submit(self, request: Request, callback: Callback) -> None:
        caller = self._caller
        known = [parent for parent in request.parents if parent.owner is not None]
        request.parents = ()
        # A thread of the model could be working for any request that the instance holds.
        parents = known or [parent for parent in caller.open.union(caller.batch) if parent.owner is not None]
        if parents and all(parent.cancelled for parent in parents) and not request.sequence_end:
            raise Cancelled("the request that this call was made for has been cancelled")
        request.inner = True
        if len(known) == 1 and known[0].trace and not request.trace:
            request.trace = known[0].trace
        self.open[request] = InnerCall(parents, caller.batch, bool(known))
        self._engine.submit_or_refuse(request, functools.partial(self._answer, request, callback))
        if request in self.open:
            self._callees.add((request.model, request.version))
            self._on_wait()

    def _answer(self, request: Request, callback: Callback, response: Response) -> None:
        if response.error is not None or request.call_failed:
            for parent in self.open[request].parents:
                parent.call_failed = True
        if response.final:
            del self.open[request]
        callback(response)

    def call(self, call: ControlCall[R]) -> Reply[R]:
        if type(call) in self._handlers:
            return super().call(call)
        reply = self._ask_engine(call)
        reply.add_done_callback(functools.partial(self._note_failure, call))
        return reply

    def _note_failure(self, call: ControlCall[Any], reply: concurrent.futures.Future[Any]) -> None:
        """A model may look another up, and fall back without ever sending it a request."""
        if reply.cancelled() or reply.exception() is not None or (isinstance(call, ModelReady) and not reply.result()):
            for request in self._caller.open.union(self._caller.batch):
                request.call_failed = True

    def _ask_engine(self, call: ControlCall[R]) -> Reply[R]:
        if not isinstance(call, _MAY_WAIT_FOR_A_LOAD):
            return self._engine.call(call)
        reply: Reply[Any] = Reply()
        try:
            self._check_may_wait(call)
        except Error as error:
            reply.resolve(None, error)
            return reply
        self.awaiting_loads[reply] = call.model, self._caller.batch
        reply.add_done_callback(lambda _: self.awaiting_loads.pop(reply))
        reply.follow(self._engine.call(call))
        self._on_wait()
        return reply

    def _check_may_wait(self, call: LoadModel | UnloadModel | ModelMetadata | ModelConfig) -> None:
        """An instance that is loading or closing may hold the very lock or loading slot that a load would wait for."""
        if self._caller.working:
            return
        if isinstance(call, (LoadModel, UnloadModel)):
            verb = "load" if isinstance(call, LoadModel) else "unload"
            raise Error(f"a model cannot {verb} models while it is itself loading or closing")
        self._models.find(call.model)  # Raises, where the engine might load it on demand.

    def notify(self, call: ControlCall[None]) -> None:
        if (handler := self._handlers.get(type(call))) is not None:
            handler(call)
        else:
            self._engine.notify(call)

    def parent_cancelled(self, parent: Request) -> None:
        for request, call in list(self.open.items()):
            if parent in call.parents and all(other.cancelled or other.owner is None for other in call.parents):
                cancel(request)

    def cancel_all(self) -> None:
        for request in list(self.open):
            pause(request, False)
            cancel(request)

    def reset(self) -> None:
        """The instance has gone, and its calls and metrics go with it."""
        self.cancel_all()
        self._metrics.close_all()
