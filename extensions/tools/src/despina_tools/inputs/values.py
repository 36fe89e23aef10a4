"""Fits values to an input's datatype and shape. Nothing is changed silently."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, to_bfloat16
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.tensors import bytes_array, fits, show_shape
from despina_tools.client.model import Slot

_NOT_FINITE = (None, "NaN", "Infinity", "-Infinity")


@dataclass(frozen=True)
class Reading:
    """What the user has said about how to read their files."""

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    columns: Sequence[str] = ()
    header: str = "auto"
    decimal: str = ""
    pixels: str = ""
    encoding: str = "UTF-8"
    empty_rows: str = ""
    totals: str = ""


def typed(values: Any, slot: Slot) -> Array:
    """An array, or nested lists, in the slot's datatype."""
    dtype = slot.dtype
    if isinstance(values, np.ndarray) and values.dtype == dtype and not dtype.hasobject:
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and (dtype.kind == "f" or dtype == BFLOAT16):
        return _floats(values, slot)
    try:
        array = np.array(values, object)
        items = array.ravel().tolist()
    except (ValueError, RuntimeError):
        raise InvalidArgument(f"the values of input {slot} are not a rectangular array") from None
    if dtype.kind == "f" or dtype == BFLOAT16:
        # JSON has no NaN, so its writers put null or a word.
        items = [float(item or "nan") if item in _NOT_FINITE else item for item in items]
    for item in items:
        if isinstance(item, list):
            raise InvalidArgument(f"the lists of input {slot} have different lengths")
        if not _suits(item, dtype):
            raise InvalidArgument(f"input {slot} cannot hold {'null' if item is None else quote(item)}")
    if dtype.hasobject:
        return bytes_array([_encoded(item, slot) for item in items], array.shape)
    if dtype.kind in "iub":
        return array.astype(dtype)
    return _floats(np.array(items, np.float64).reshape(array.shape), slot)


def _suits(item: object, dtype: np.dtype[Any]) -> bool:
    if dtype.hasobject:
        return isinstance(item, (str, bytes))
    if not isinstance(item, (int, float)):
        return False
    if dtype.kind == "b":
        return item in (0, 1)
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= item <= np.iinfo(dtype).max and item == int(item))
    return isinstance(item, float) or item.bit_length() < 1024


def _encoded(item: str | bytes, slot: Slot) -> bytes:
    try:
        return item if isinstance(item, bytes) else item.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidArgument(f"the text for input {slot} holds half of a surrogate pair") from None


def _floats(values: Array, slot: Slot) -> Array:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32 if slot.dtype == BFLOAT16 else slot.dtype)
    if (lost := np.isinf(narrow) & np.isfinite(values)).any():
        raise InvalidArgument(f"input {slot} cannot hold {values[lost][0]}")
    return to_bfloat16(narrow) if slot.dtype == BFLOAT16 else narrow


def dims_of(slot: Slot, reading: Reading) -> tuple[int, ...]:
    return reading.shapes.get(slot.name, slot.dims)


def takes(slot: Slot, count: int, reading: Reading) -> bool:
    """Whether that many values make one row."""
    dims = dims_of(slot, reading)
    if -1 not in dims:
        return count == math.prod(dims)
    fixed = math.prod(size for size in dims if size != -1)
    # Where only the first size is free, that is the model's own batch dimension.
    return count == fixed if dims[0] == -1 not in dims[1:] and fixed > 1 else count % fixed == 0


def shaped(array: Array, slot: Slot, reading: Reading) -> Array:
    """The array as a request carries it. It may come as a batch, as one row, or as a flat list of one row's values."""
    dims, batch = dims_of(slot, reading), (1,) * slot.batched
    if slot.batched and len(array.shape) > len(dims) and fits(array.shape[1:], dims) and len(array):
        return array
    if fits(array.shape, dims):
        return array.reshape(batch + array.shape)
    if slot.batched and array.ndim == 1 and array.size and math.prod(dims) == 1 and -1 not in dims:
        return array.reshape(-1, *dims)
    if dims[:1] in ((-1,), (1,)) and fits(array.shape, dims[1:]):
        return array.reshape(*batch, 1, *array.shape)
    if array.ndim > 1:
        raise InvalidArgument(f"input {slot} cannot take an array of shape {show_shape(array.shape)}")
    return one_row(array, slot, reading)


def one_row(array: Array, slot: Slot, reading: Reading) -> Array:
    """Flat values as one row. The last variable dimension takes what the fixed ones leave, and the others are 1."""
    dims = dims_of(slot, reading)
    fixed = math.prod(size for size in dims if size != -1)
    if array.size != fixed and (-1 not in dims or array.size % fixed):
        wanted = f"a multiple of {fixed}" if -1 in dims else fixed
        raise InvalidArgument(f"input {slot} takes {wanted} values a row, not {array.size}")
    last = max((index for index, size in enumerate(dims) if size == -1), default=-1)
    shape = [array.size // fixed if index == last else abs(size) for index, size in enumerate(dims)]
    return array.reshape(*(1,) * slot.batched, *shape)
