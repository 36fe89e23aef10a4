"""The numpy dtype of each `DataType`, and a numpy view of memory that is known only by its address."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.plugins.tensors import BY_NAME, Array
from despina_embed.enums import DataType

DTYPES: dict[int, np.dtype[Any]] = {DataType[name]: datatype.dtype for name, datatype in BY_NAME.items()}
DATATYPES = {dtype: DataType(number) for number, dtype in DTYPES.items()}


class _Memory:
    def __init__(self, address: int, shape: Sequence[int], itemsize: int, owner: object, read_only: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(shape),
            "typestr": f"<u{itemsize}",
            "data": (address, read_only),
        }


def unsigned_view(address: int, shape: Sequence[int], itemsize: int, owner: object, *, read_only: bool) -> Array:
    """An array of unsigned integers of that size, which keeps `owner` alive. Making it reads nothing."""
    if 0 in shape:
        return np.empty(shape, f"<u{itemsize}")  # Its address may be null, which numpy refuses.
    return np.asarray(_Memory(address, shape, itemsize, owner, read_only))
