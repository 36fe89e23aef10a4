"""Datatypes, shapes, and the raw form of a tensor."""

from despina.base.datatypes import BFLOAT16, BY_CONFIG_NAME, BY_NAME, NAME_OF, Array, from_bfloat16, to_bfloat16
from despina.base.shapes import Shape, client_shape, compatible, convert, fits, model_shape
from despina.base.tensors import (
    STRING_COST,
    Tensor,
    blank_array,
    bytes_array,
    copy_bytes,
    from_raw,
    on_host,
    packing_work,
    read_only,
    show_shape,
    to_raw,
)
from despina.engine.execution.warmup import read_tensor

__all__ = [
    "BFLOAT16",
    "BY_CONFIG_NAME",
    "BY_NAME",
    "NAME_OF",
    "STRING_COST",
    "Array",
    "Shape",
    "Tensor",
    "blank_array",
    "bytes_array",
    "client_shape",
    "compatible",
    "convert",
    "copy_bytes",
    "fits",
    "from_bfloat16",
    "from_raw",
    "model_shape",
    "on_host",
    "packing_work",
    "read_only",
    "read_tensor",
    "show_shape",
    "to_bfloat16",
    "to_raw",
]
