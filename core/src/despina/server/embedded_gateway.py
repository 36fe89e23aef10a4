"""The gateway of a `Server`, which any thread of the embedding program may use."""

from collections.abc import Callable
from typing import Any

from despina.base.errors import Error, Unavailable, explained
from despina.base.gateway import Reply, ThreadsafeGateway
from despina.base.records import Callback, Request
from despina.engine.engine import Engine


class EmbeddedGateway(ThreadsafeGateway):
    """Adds `admit`, for an interface whose callers expect a refusal at once. Make it on the engine's loop."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._registry = engine.registry
        self.closed = False
        """Set before the loop's last turn, so that nothing is posted to it and then never run."""

    def post(self, function: Callable[..., object], *arguments: Any) -> bool:
        return not self.closed and super().post(function, *arguments)

    def admit(self, request: Request, callback: Callback) -> None:
        """`submit`, but a refusal is raised, and then `callback` is never called.

        Waiting for the loop would cost more than a small model does, and keep a caller's requests out of one batch.
        So a request that is plainly acceptable is only posted. If its model goes away meanwhile, the callback is told.
        """
        if self._is_acceptable(request):
            if not self.post(self._gateway.submit_or_refuse, request, callback):
                raise Unavailable("the server has stopped")
            return
        self.check_may_block()
        verdict: Reply[None] = Reply()
        if not self.post(self._submit, request, callback, verdict):
            raise Unavailable("the server has stopped")
        verdict.result()

    def _submit(self, request: Request, callback: Callback, verdict: Reply[None]) -> None:
        try:
            self._gateway.submit(request, callback)
        except Exception as error:
            verdict.resolve(None, explained(error))
        else:
            verdict.resolve(None)

    def _is_acceptable(self, request: Request) -> bool:
        """It runs on the caller's thread, so it reads only one entry of the routes, and what a load has fixed."""
        model = self._registry.fixed_route(request.model, request.version)
        if model is None or (model.decoupled and not request.streaming) or _depends_on_state(model.config):
            return False
        # The check completes the request that it is given.
        probe = Request(request.model, request.version, request.inputs)
        probe.outputs = request.outputs
        try:
            model.validator.check(probe)
        except Error:
            return False
        return True

    def serves(self, model: str, version: str = "") -> bool:
        """Whether that version is known to serve. False also where only the loop can tell."""
        return self._registry.fixed_route(model, version) is not None


def _depends_on_state(config: dict[str, Any]) -> bool:
    """Whether the model's scheduler refuses valid requests, for their sequence or for a full queue."""
    batching = config.get("dynamic_batching", ())
    return (
        "sequence_batching" in config
        or "default_queue_policy" in batching
        or bool(batching and batching["priority_queue_policy"])
    )
