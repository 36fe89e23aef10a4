"""The protocol's 14 datatypes and their numpy forms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from despina.base.errors import InvalidArgument, quote, suggest

Array = npt.NDArray[Any]

# numpy has no bfloat16, and workers may have nothing but numpy. A one-field record keeps the bits and the meaning.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])


@dataclass(frozen=True)
class DataType:
    """One datatype under its three names, such as `FP32`, `TYPE_FP32` and numpy's `float32`."""

    name: str
    config_name: str
    dtype: np.dtype[Any]


def _datatype(name: str, dtype: npt.DTypeLike) -> DataType:
    return DataType(name, "TYPE_STRING" if name == "BYTES" else f"TYPE_{name}", np.dtype(dtype))


DATATYPES = (
    _datatype("BOOL", np.bool_),
    *(_datatype(f"UINT{bits}", f"uint{bits}") for bits in (8, 16, 32, 64)),
    *(_datatype(f"INT{bits}", f"int{bits}") for bits in (8, 16, 32, 64)),
    *(_datatype(f"FP{bits}", f"float{bits}") for bits in (16, 32, 64)),
    _datatype("BYTES", object),
    _datatype("BF16", BFLOAT16),
)
BY_NAME = {datatype.name: datatype for datatype in DATATYPES}
BY_CONFIG_NAME = {datatype.config_name: datatype for datatype in DATATYPES}
NAME_OF = {datatype.dtype: datatype.name for datatype in DATATYPES}


def numpy_dtype(datatype: str) -> np.dtype[Any]:
    """The numpy dtype of a protocol name (`FP32`) or a config name (`TYPE_FP32`)."""
    found = BY_NAME.get(datatype) or BY_CONFIG_NAME.get(datatype)
    if found is None:
        raise InvalidArgument(f"unknown datatype {quote(datatype)}{suggest(datatype, BY_NAME)}")
    return found.dtype


def datatype_of(dtype: npt.DTypeLike) -> str:
    """The protocol name of a numpy dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind in "SUT":
        return "BYTES"
    if dtype.name == "bfloat16":
        return "BF16"
    if dtype not in NAME_OF:
        raise InvalidArgument(f"numpy dtype '{dtype}' has no equivalent in the inference protocol")
    return NAME_OF[dtype]


def to_bfloat16(values: npt.ArrayLike) -> Array:
    """Round numbers to BF16, to nearest even."""
    floats = np.asarray(values, np.float32)
    bits = floats.reshape(-1).view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + ((bits >> np.uint64(16)) & np.uint64(1))) >> np.uint64(16)
    # Rounding could carry a NaN's payload into the exponent.
    rounded[np.isnan(floats.reshape(-1))] = 0x7FC0
    return rounded.astype("<u2").view(BFLOAT16).reshape(floats.shape)


def from_bfloat16(array: Array) -> Array:
    """Widen a BF16 array to FP32, exactly."""
    bits = array["bfloat16"].astype(np.uint32).reshape(-1) << np.uint32(16)
    return bits.view(np.float32).reshape(array.shape)
