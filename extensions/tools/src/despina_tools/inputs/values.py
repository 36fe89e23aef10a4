"""Fits values to an input's shape. Nothing is changed silently."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from despina.backend import Array
from despina.plugins.errors import InvalidArgument
from despina.plugins.tensors import fits, show_shape
from despina_predict.features import find_names, some
from despina_predict.model import Slot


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


def order_chosen(slot: Slot, titles: Sequence[str]) -> list[int]:
    """The order in which to send what `--columns` chose. A title that is no feature's stands for the one there."""
    names = slot.feature_names
    places = find_names(names, titles, "column")
    if names and None not in places:
        return [place for place in places if place is not None]
    for index, place in enumerate(places):
        if place is not None and (place != index or len(titles) != len(names)):
            missing = some(name for name, place in zip(names, places, strict=True) if place is None)
            raise InvalidArgument(
                f"--columns has nothing named {missing}; to use columns of other names, give one for each feature, "
                f"in the model's order: {some(names)}"
            )
    return list(range(len(titles)))
