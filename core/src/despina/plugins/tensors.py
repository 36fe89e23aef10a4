"""Datatypes, shapes, and the raw form of a tensor."""

from despina.base.datatypes import BY_NAME, NAME_OF, from_bfloat16
from despina.base.shapes import client_shape, compatible
from despina.base.tensors import from_raw, on_host, show_shape, to_raw

__all__ = [
    "BY_NAME",
    "NAME_OF",
    "client_shape",
    "compatible",
    "from_bfloat16",
    "from_raw",
    "on_host",
    "show_shape",
    "to_raw",
]
