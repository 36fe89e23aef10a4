"""Despina, an inference server for Triton's model repositories and clients."""

import importlib.util
from typing import TYPE_CHECKING, Any, NoReturn

from despina.base.client import Call, Client
from despina.base.errors import Code, Error, InvalidArgument
from despina.base.records import Response
from despina.base.version import __version__ as __version__

if TYPE_CHECKING:
    from despina.server.embedded import Server
    from despina_function import call, call_async, model

__all__ = ["Call", "Client", "Code", "Error", "InvalidArgument", "Response", "Server", "call", "call_async", "model"]


def __getattr__(name: str) -> Any:
    # Workers import this package in environments that lack the server's dependencies.
    if name == "Server":
        from despina.server.embedded import Server

        return Server
    if name in ("call", "call_async", "model"):
        if importlib.util.find_spec("despina_function") is None:
            return _needs_function_backend
        found = globals()[name] = getattr(importlib.import_module("despina_function"), name)
        return found
    raise AttributeError(f"module 'despina' has no attribute {name!r}")


def _needs_function_backend(*arguments: object, **options: object) -> NoReturn:
    raise ImportError(
        "despina.model and despina.call need the package despina-function; "
        "in Despina's source tree, pip install ./backends/function"
    )
