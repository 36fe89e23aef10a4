"""Loads a model when a request comes for it, and holds its requests meanwhile."""

import asyncio
import logging
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from despina.base.errors import Cancelled, Error, NotFound, Unavailable, as_error, quote
from despina.base.records import DECOUPLED, Callback, Request, Response
from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.manager import ModelManager
from despina.engine.models.operation import Operation
from despina.engine.models.registry import ModelRegistry
from despina.engine.models.unloader import spawn

log = logging.getLogger("despina")

# Nanoseconds for which a failed load is its requests' answer, so that traffic cannot keep a broken model loading.
_COOL_DOWN = 5_000_000_000


class PendingRequests:
    """The requests that wait for one model, in their order."""

    def __init__(self) -> None:
        self.requests: dict[Request, Callback] = {}
        self.loaded: asyncio.Task[None]

    def submit(self, request: Request, callback: Callback) -> None:
        request.owner = self
        self.requests[request] = callback

    def cancel(self, request: Request) -> None:
        self.refuse(request, Cancelled("the request was cancelled while its model was loading"))

    def resume(self, request: Request) -> None:
        """It has sent nothing yet."""

    def refuse(self, request: Request, error: Error) -> None:
        request.owner = None
        response = Response(error=error)
        response.model, response.id = request.model, request.id
        try:
            self.requests.pop(request)(response)
        except Exception:
            log.exception("a response of model %s could not be delivered", quote(request.model))


class Demand:
    def __init__(self, lifecycle: ModelManager, registry: ModelRegistry) -> None:
        self._lifecycle = lifecycle
        self._registry = registry
        self._lobbies: dict[str, PendingRequests] = {}
        self.tasks: set[asyncio.Task[Any]] = set()

    def route(self, request: Request) -> ModelVersion | PendingRequests:
        # Checked first, so that no request overtakes one that waits.
        if (lobby := self._lobbies.get(request.model)) is not None:
            return lobby
        try:
            return self._registry.route(request)
        except NotFound:
            if not self.cold(request.model):
                raise
            return self._open(request.model)

    def waiting(self) -> Iterator[Request]:
        for lobby in self._lobbies.values():
            yield from lobby.requests

    def cold(self, name: str) -> bool:
        return not any(entry.serving for entry in self._registry.named(name))

    async def warm(self, name: str) -> None:
        """Return once the model serves."""
        if self.cold(name):
            await asyncio.shield((self._lobbies.get(name) or self._open(name)).loaded)

    async def loadable(self, name: str, version: str) -> bool:
        """Whether a request for a model that is not loaded can be expected to succeed."""
        if any(entry.failure and self._cooling(entry.changed) for entry in self._registry.named(name)):
            return False
        try:
            targets = await self._lifecycle.targets(Operation("none"), name)
        except Error:
            return False
        if len(targets) != 1 or targets[0].conflict:
            return False
        stored = targets[0].stored
        return not version or stored is None or version in await self._lifecycle.blocking(stored.stamp)

    def _cooling(self, since: int) -> bool:
        return monotonic_ns() - since < _COOL_DOWN

    def _open(self, name: str) -> PendingRequests:
        for entry in self._registry.named(name):
            if entry.failure and self._cooling(entry.changed):
                raise Unavailable(f"failed to load '{name}', {entry.failure}")
        lobby = self._lobbies[name] = PendingRequests()
        lobby.loaded = spawn(self.tasks, self._serve(name, lobby, Operation("missing", demanded=True)))
        return lobby

    async def _serve(self, name: str, lobby: PendingRequests, operation: Operation) -> None:
        failure: Error | None = None
        with self._lifecycle.residency.hold(name):
            try:
                targets = await self._lifecycle.targets(operation, name)
                if not targets:
                    self._registry.find(name)
                    raise NotFound(f"Request for unknown model: {quote(name, 260)} is not found")
                for error in (await self._lifecycle.load(operation, targets)).values():
                    raise Unavailable(error.message)
            except asyncio.CancelledError:
                failure = Unavailable("Server is stopping")
            except Exception as error:
                failure = as_error(error)
            del self._lobbies[name]
            # A callback may cancel a later request.
            for request in filter(lobby.requests.__contains__, list(lobby.requests)):
                self._release(lobby, request, failure)
        if failure is not None:
            raise failure

    def _release(self, lobby: PendingRequests, request: Request, failure: Error | None) -> None:
        try:
            if failure is None:
                request.owner = None
                (model := self._registry.route(request)).submit(request, lobby.requests[request])
                callback = lobby.requests.pop(request)
                if request.announce and model.decoupled:
                    callback(DECOUPLED)
                return
        except Exception as error:
            failure = as_error(error)
        lobby.refuse(request, failure)
