"""All that a frontend may ask of the engine, whether that is in this process or in another."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from despina import __version__
from despina.base.errors import Code, Error, InvalidArgument, as_error
from despina.base.parameters import check_options
from despina.base.records import Callback, Request, Response
from despina.protocol.json_values import TOO_DEEP

log = logging.getLogger("despina")

EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "cuda_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
)


class Gateway(Protocol):
    """Called on the event loop."""

    def submit(self, request: Request, callback: Callback) -> None:
        """Raise, or call `callback` later with each response. Exactly one is final, and it comes last."""

    def cancel(self, request: Request) -> None: ...

    def pause(self, request: Request, paused: bool) -> None: ...

    async def call(self, method: str, *arguments: Any) -> Any:
        """Run an administrative method. Its arguments and its result are plain data."""

    def notify(self, method: str, *arguments: Any) -> None: ...


class ClientPort:
    """Lets a `Client`, such as that of an extension's routes, use a gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.cancel, self.pause = gateway.cancel, gateway.pause

    def submit(self, request: Request, callback: Callback, parents: Sequence[Request]) -> None:
        try:
            check_options(request)
            self._gateway.submit(request, callback)
        except Exception as error:
            callback(Response(error=explained(error)))

    async def call(self, method: str, arguments: Sequence[Any]) -> Any:
        return await self._gateway.call(method, *arguments)

    def notify(self, method: str, arguments: Sequence[Any]) -> None:
        self._gateway.notify(method, *arguments)


def explained(exception: BaseException) -> Error:
    """The error to answer with. One that nothing meant to raise is logged."""
    if not isinstance(exception, Error):
        log.error("a request failed unexpectedly", exc_info=exception)
    return as_error(exception)


async def decoding_fault(gateway: Gateway, model: str, version: str, exception: BaseException) -> Error:
    """What to say of a request that could not be decoded. That its model is unknown matters more."""
    # A value that the parser could just take may be too deep to quote.
    error = InvalidArgument(TOO_DEEP) if isinstance(exception, RecursionError) else explained(exception)
    if error.code is not Code.INVALID_ARG or not model:
        return error
    try:
        await gateway.call("metadata", model, version)
    except Error as unknown:
        return unknown
    return error if f"'{model}'" in error.message else Error(f"{error.message} (model '{model}')", error.code)


def server_metadata(name: str) -> dict[str, Any]:
    return {"name": name, "version": __version__, "extensions": list(EXTENSIONS)}
