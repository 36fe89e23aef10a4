"""Typed Python functions as models. Users reach these names as `despina.model`, `despina.call` and so on."""

from despina_function.calls import call, call_async
from despina_function.decorator import model

__all__ = ["call", "call_async", "model"]
