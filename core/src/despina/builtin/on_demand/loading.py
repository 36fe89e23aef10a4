"""Loads a model when a request comes for it, and holds its requests meanwhile."""

import asyncio
from collections.abc import Callable
from typing import Any

from despina.plugins.engine import Engine, PendingRequests
from despina.plugins.errors import Error, NotFound, Unavailable, as_error, quote
from despina.plugins.gateway import Callback, ModelConfig, ModelDescription, ModelMetadata, ModelReady, Request, Submit
from despina.plugins.tasks import SECOND, Tasks

# For this long a failed load is its requests' answer, so that traffic cannot keep a broken model loading.
_COOL_DOWN = 5 * SECOND

_Question = ModelMetadata | ModelConfig | ModelDescription


class DemandLoader:
    """Owns the loads that requests have set off. It stands before the engine's route, and some of its control calls."""

    _submit: Submit
    """The rest of the route."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = engine.registry
        self._pending = engine.pending
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._ready_if_loaded = engine.handler(ModelReady)
        engine.handle(ModelReady, self._ready)
        for kind in (ModelMetadata, ModelConfig, ModelDescription):
            engine.handle(kind, self._after_loading(engine.handler(kind)))

    def wrap(self, submit: Submit) -> Submit:
        self._submit = submit
        return self._route

    def _route(self, request: Request, callback: Callback) -> None:
        # A model may serve a moment before its pending requests are released, and none may overtake those.
        if request.model not in self._pending:
            try:
                return self._submit(request, callback)
            except NotFound:
                if self._is_loaded(request.model):
                    raise
            self._start_loading(request.model)
        return self._pending[request.model].submit(request, callback)

    def _is_loaded(self, name: str) -> bool:
        return any(record.serving for record in self._registry.named(name))

    def _recent_failure(self, name: str) -> str:
        for record in self._registry.named(name):
            if record.failure and self._engine.clock.now() - record.changed_at < _COOL_DOWN:
                return record.failure
        return ""

    def _after_loading(self, handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
        async def load_first(call: _Question) -> Any:
            if not self._is_loaded(call.model):  # A load may have ended before this task began.
                if call.model not in self._pending:
                    self._start_loading(call.model)
                await asyncio.shield(self._loads[call.model])
            return handler(call)

        def answer(call: _Question) -> Any:
            return handler(call) if self._is_loaded(call.model) else load_first(call)

        return answer

    async def _ready(self, call: ModelReady) -> bool:
        """A model that is not loaded is ready if a request for it can be expected to succeed."""
        if self._is_loaded(call.model):
            return bool(await self._ready_if_loaded(call))
        if self._recent_failure(call.model):
            return False
        models = self._engine.models
        try:
            requests = await models.resolve(models.operation("none"), call.model)
            if len(requests) != 1 or requests[0].conflict:
                return False
            return not call.version or call.version in map(str, await models.versions_to_load(requests[0]))
        except Error:
            return False

    def _start_loading(self, name: str) -> None:
        if failure := self._recent_failure(name):
            raise Unavailable(f"failed to load '{name}', {failure}")
        self._pending[name] = PendingRequests()
        self._loads[name] = self._tasks.spawn(self._load_and_release(name))

    async def _load_and_release(self, name: str) -> None:
        failure: Error | None = None
        try:
            await self._load(name)
        except asyncio.CancelledError:
            failure = Unavailable("Server is stopping")
        except Exception as error:
            failure = as_error(error)
        del self._loads[name]
        self._pending.pop(name).release(self._submit, failure)
        self._registry.changes.notify()  # The model may be evicted from now on.
        if failure is not None:
            raise failure

    async def _load(self, name: str) -> None:
        models = self._engine.models
        operation = models.operation("missing", demanded=True)
        requests = await models.resolve(operation, name)
        if not requests:
            self._registry.find(name)  # Its error suggests a name.
            raise NotFound(f"Request for unknown model: {quote(name, 260)} is not found")
        if failures := await models.load(operation, requests):
            raise Unavailable(next(iter(failures.values())).message)

    async def close(self) -> None:
        await self._tasks.wait()
