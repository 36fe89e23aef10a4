"""The engine as frontends see it. Only plain data and tensors pass, so a frontend may be in another process."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from despina.base.errors import InvalidArgument
from despina.base.records import DECOUPLED, Callback, Request
from despina.engine.engine import Engine
from despina.engine.execution.inner_calls import ADMINISTRATION, cancel, pause

_ROLLOUTS = ("status", "stage", "promote", "roll_back", "clear")


class LocalGateway:
    cancel = staticmethod(cancel)
    pause = staticmethod(pause)

    def __init__(self, engine: Engine, others: Mapping[str, Callable[..., Any]]) -> None:
        """`others` are the methods that parts of the server outside the engine provide."""
        self._submit = engine.submit
        self._regions = regions = engine.regions
        self._methods = {
            **{name: getattr(engine, name) for name in ADMINISTRATION},
            **{f"rollout_{name}": getattr(engine.rollouts, name) for name in _ROLLOUTS},
            "regions": regions.status,
            "register_system": regions.register_system,
            "register_cuda": lambda name, handle, *rest: regions.register_cuda(name, bytes.fromhex(handle), *rest),
            "unregister": regions.unregister,
            **others,
        }

    def submit(self, request: Request, callback: Callback) -> None:
        if request.shared_memory is None:
            self._submit(request, callback)
        else:
            self._submit(request, self._regions.attach(request, callback))
        if request.announce and getattr(request.owner, "decoupled", False):
            callback(DECOUPLED)

    async def call(self, method: str, *arguments: Any) -> Any:
        if method not in self._methods:
            raise InvalidArgument(f"the engine has no method '{method}'")
        result = self._methods[method](*arguments)
        return await result if inspect.isawaitable(result) else result

    def notify(self, method: str, *arguments: Any) -> None:
        self._methods[method](*arguments)
