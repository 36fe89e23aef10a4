"""Despina, an inference server for Triton's model repositories and clients."""

from typing import TYPE_CHECKING, Any

from despina.base.client import Call, Client
from despina.base.errors import Code, Error
from despina.base.records import Response
from despina.base.version import __version__ as __version__

if TYPE_CHECKING:
    from despina.server.embedded import Server

__all__ = ["Call", "Client", "Code", "Error", "Response", "Server"]


def __getattr__(name: str) -> Any:
    # Workers import this package in environments that lack the server's dependencies.
    if name == "Server":
        from despina.server.embedded import Server

        return Server
    raise AttributeError(f"module 'despina' has no attribute {name!r}")
