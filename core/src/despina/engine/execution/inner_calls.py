"""The engine's side of a `Client`: for the embedding program, and for a model that calls other models."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from despina.base.errors import Cancelled, Error, InvalidArgument, as_error
from despina.base.parameters import check_options
from despina.base.records import Callback, Request, Response
from despina.engine.execution.instance import Instance
from despina.engine.statistics.custom_metrics import Handles

if TYPE_CHECKING:
    from despina.engine.engine import Engine

log = logging.getLogger("despina")

ADMINISTRATION = ("ready", "metadata", "config", "index", "statistics", "load", "unload")
"""The engine's methods that a client or a frontend may call by name."""


def cancel(request: Request) -> None:
    """The caller no longer wants this request. It still ends with a final response."""
    if request.owner is not None and not request.cancelled:
        request.cancelled = True
        request.owner.cancel(request)


def pause(request: Request, paused: bool) -> None:
    """Say whether the caller is too far behind to take more responses."""
    if request.paused != paused:
        request.paused = paused
        if not paused and request.owner is not None:
            request.owner.resume(request)


class Calls:
    cancel = staticmethod(cancel)
    pause = staticmethod(pause)

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._metrics = Handles(engine.custom_metrics)

    def submit(self, request: Request, callback: Callback, parents: Sequence[Request]) -> None:
        try:
            check_options(request)
            self._engine.submit(request, callback)
        except Exception as error:
            callback(Response(error=as_error(error)))

    async def call(self, method: str, arguments: Sequence[Any]) -> Any:
        result = self._method(method)(*arguments)
        return await result if inspect.isawaitable(result) else result

    def notify(self, method: str, arguments: Sequence[Any]) -> None:
        self._method(method)(*arguments)

    def _method(self, name: str) -> Any:
        if name.startswith("metric_"):
            return getattr(self._metrics, name)
        if name not in ADMINISTRATION:
            raise InvalidArgument(f"the engine has no method '{name}'")
        return getattr(self._engine, name)


class InnerCall(NamedTuple):
    parents: Sequence[Request]
    batch: list[Request]
    """The batch that was executing when the call was made."""
    certain: bool
    """Whether it came from that execution itself, rather than from some thread of the model."""


class InnerCalls(Calls):
    """One instance's calls, which end with the requests that they were made for."""

    def __init__(self, engine: "Engine", instance: Instance) -> None:
        super().__init__(engine)
        self.instance = instance
        self.open: dict[Request, InnerCall] = {}
        self.asking: dict[object, tuple[str, list[Request]]] = {}
        """Its calls that may wait for a model to load: that model, and the batch that was executing."""

    def submit(self, request: Request, callback: Callback, parents: Sequence[Request]) -> None:
        instance = self.instance
        known = [parent for parent in parents if parent.owner is not None]
        # A thread of the model could be working for any request that the instance holds.
        parents = known or [parent for parent in instance.open.union(instance.batch) if parent.owner is not None]
        if parents and all(parent.cancelled for parent in parents) and not request.sequence_end:
            callback(Response(error=Cancelled("the request that this call was made for has been cancelled")))
            return
        request.inner = True
        if len(known) == 1 and known[0].trace and not request.trace:
            request.trace = known[0].trace
        self.open[request] = InnerCall(parents, instance.batch, bool(known))
        super().submit(request, functools.partial(self._answer, request, callback), ())
        if request in self.open:
            if hasattr(instance, "model"):
                instance.model.callees.add((request.model, request.version))
            self._engine.deadlocks.watch(self)

    def _answer(self, request: Request, callback: Callback, response: Response) -> None:
        if response.final:
            del self.open[request]
        callback(response)

    def parent_cancelled(self, parent: Request) -> None:
        for request, call in list(self.open.items()):
            if parent in call.parents and all(other.cancelled or other.owner is None for other in call.parents):
                cancel(request)

    def reset(self) -> None:
        """The instance has gone, and its calls and metrics go with it."""
        for request in list(self.open):
            pause(request, False)
            cancel(request)
        self._metrics.close_all()

    async def call(self, method: str, arguments: Sequence[Any]) -> Any:
        if method in ("load", "unload") and not self.instance.working:
            # It may hold the very lock or loading slot that the call would wait for.
            raise Error(f"a model cannot {method} models while it is itself loading or closing")
        if method in ("metadata", "config") and not self.instance.working:
            self._engine.registry.find(arguments[0])  # For the same reason, it loads nothing on demand.
        key = object()
        if method in ("load", "unload", "metadata", "config"):
            self.asking[key] = arguments[0], self.instance.batch
            self._engine.deadlocks.watch(self)
        try:
            return await asyncio.shield(super().call(method, arguments))
        finally:
            self.asking.pop(key, None)
