"""Converts between the server's tensors and OpenVINO's."""

from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, InvalidArgument
from despina_openvino.runtime import ov


def pad(array: Array, rows: int) -> Array:
    """Repeats the last row, since zeros may not be valid input."""
    return array if len(array) == rows else array[np.minimum(np.arange(rows), len(array) - 1)]


def to_openvino(name: str, array: Array, element_type: Any) -> Any:
    """Numbers stay in the array's memory, which must be contiguous."""
    if array.dtype.hasobject:
        items = array.ravel().tolist()
        if any(item.endswith(b"\0") for item in items):
            raise InvalidArgument(f"input '{name}' has a string that ends in a zero byte, which OpenVINO would drop")
        tensor = ov.Tensor(ov.Type.string, ov.Shape(array.shape))
        tensor.bytes_data = np.array(items, "S").reshape(array.shape)
        return tensor
    return ov.Tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array, ov.Shape(array.shape), element_type)


def to_array(tensor: Any, rows: int | None) -> Array:
    """A copy of the first `rows`, since the next run overwrites the tensor."""
    kind = tensor.element_type
    array: Array = tensor.bytes_data if kind == ov.Type.string else tensor.data
    array = (array if rows is None else array[:rows]).copy()
    return array.view(BFLOAT16) if kind == ov.Type.bf16 else array
