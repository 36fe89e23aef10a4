"""Tensors: numpy arrays on the host, DLPack objects on a device, and their raw byte form."""

import abc
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.base.datatypes import BFLOAT16, NAME_OF, Array, datatype_of
from despina.base.errors import InvalidArgument
from despina.base.offload import reserve

STRING_COST = 56
"""The bytes that an element of a BYTES tensor takes, besides its text."""

_LENGTH = struct.Struct("<I")
_PIECE = 16_384  # Elements that are handled before other threads get a turn.
_COPIED_AT_ONCE = 1 << 20


class DeviceTensor(abc.ABC):
    """A finished result in GPU memory. It passes between models without a host copy.

    The object owns its memory: nothing may overwrite that while the object lives. Whoever reads it keeps it until
    that work has finished.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    _ever = False
    """Whether this process has made one. Until it has, nothing needs to look for them."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        DeviceTensor._ever = True
        return super().__new__(cls)

    @abc.abstractmethod
    def __dlpack__(self, **options: Any) -> Any: ...

    @abc.abstractmethod
    def __dlpack_device__(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def to_host(self) -> Array:
        """Copy the values into a numpy array."""

    def __getitem__(self, rows: slice) -> "Tensor":
        """A range of rows. Override it to split a batch on the device."""
        return self.to_host()[rows]

    def reshape(self, shape: tuple[int, ...]) -> "Tensor":
        """The same values in another shape. Override it to stay on the device."""
        return self.to_host().reshape(shape)

    def concatenate(self, others: Sequence["Tensor"]) -> "Tensor":
        """These rows, then those of `others`. Override it to join a batch on the device."""
        return np.concatenate([self.to_host(), *map(on_host, others)])


Tensor = Array | DeviceTensor


def on_host(tensor: Tensor) -> Array:
    return tensor if isinstance(tensor, np.ndarray) else tensor.to_host()


def as_tensor(value: Any) -> Tensor:
    """Bring an array-like into the form that the server uses: a protocol dtype, with text as objects of `bytes`."""
    if isinstance(value, DeviceTensor):
        return value
    # Fixed-width numpy strings would drop trailing zero bytes.
    array = np.asarray(value)
    if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
        array = np.array(value, dtype=object)
    if array.dtype.kind in "OSUT":
        return bytes_array([_as_bytes(item) for item in array.ravel().tolist()], array.shape)
    if array.dtype in NAME_OF:
        return array
    if not array.dtype.isnative:
        return as_tensor(array.astype(array.dtype.newbyteorder("=")))
    datatype_of(array.dtype)  # Refuses all but another library's bfloat16.
    return array.view(BFLOAT16)


def _as_bytes(item: object) -> bytes:
    return bytes(item) if isinstance(item, (bytes, bytearray, memoryview)) else str(item).encode()


def bytes_array(items: Sequence[bytes], shape: Sequence[int]) -> Array:
    array = np.empty(len(items), dtype=object)
    if len(items) <= _PIECE:
        array[:] = items
    else:
        for start in range(0, len(items), _PIECE):
            array[start : start + _PIECE] = items[start : start + _PIECE]
    return array.reshape(shape)


def copy_bytes(data: bytes | bytearray | memoryview) -> bytes:
    """`bytes(data)`, during which other threads can run."""
    if type(data) is bytes or len(data) <= 8 * _COPIED_AT_ONCE:
        return bytes(data)
    view = memoryview(data)
    # `join` lets go of the GIL, but only if all its parts are bytes.
    return b"".join([bytes(view[start : start + _COPIED_AT_ONCE]) for start in range(0, len(view), _COPIED_AT_ONCE)])


def packing_work(array: Any) -> int:
    """Roughly the bytes of a BYTES tensor that takes long to pack or unpack. For any other tensor, 0."""
    if not array.dtype.hasobject:
        return 0
    if array.size > _PIECE:
        return int(array.size * STRING_COST)
    size = sum(map(len, array.flat))
    return size if size > 4 * _COPIED_AT_ONCE else 0


def to_raw(array: Array) -> bytes | memoryview:
    """Little-endian, row-major bytes, without a copy where the array already has that layout."""
    if array.dtype.hasobject:
        if array.size > _PIECE:
            flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
            return b"".join([to_raw(flat[start : start + _PIECE]) for start in range(0, array.size, _PIECE)])
        parts = []
        for item in array.ravel().tolist():
            parts.append(_LENGTH.pack(len(item)))
            parts.append(item)
        return b"".join(parts)
    if array.nbytes < 4096:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_raw(raw: bytes | bytearray | memoryview, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """The inverse of `to_raw`. A numeric result shares memory with `raw` when that is aligned."""
    count = math.prod(shape)
    if dtype.hasobject:
        return bytes_array(_split_elements(raw, count), shape)
    if len(raw) != count * dtype.itemsize:
        raise InvalidArgument(
            f"shape {show_shape(shape)} of {NAME_OF[dtype]} needs {count * dtype.itemsize} bytes, got {len(raw)}"
        )
    array: Array = np.ndarray(shape, dtype, raw)
    # Python aligns what it allocates.
    return array if type(raw) is bytes or array.flags.aligned else array.copy()


def _split_elements(raw: bytes | bytearray | memoryview, count: int) -> list[bytes]:
    size = len(raw)
    if count * _LENGTH.size > size:
        raise InvalidArgument(f"expected {count} string elements, which cannot fit in {size} bytes")
    if size > _PIECE:
        reserve(count * STRING_COST + size)
    items: list[bytes] = []
    position, read_length = 0, _LENGTH.unpack_from
    for _ in range(count):
        start = position + 4
        if start > size or (position := start + read_length(raw, position)[0]) > size:
            raise InvalidArgument(
                f"expected {count} string elements, but the data ends inside element {len(items)}; "
                "each needs a 4-byte little-endian length before it"
            )
        item = raw[start:position]
        items.append(bytes(item) if position - start <= _COPIED_AT_ONCE else copy_bytes(item))
    if position != size:
        raise InvalidArgument(f"expected {count} string elements, but {size - position} more bytes follow them")
    return items


def show_shape(shape: Sequence[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def blank_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)


def read_only(array: Array) -> Array:
    """A view that tells a model to copy before it writes."""
    view = array.view()
    view.flags.writeable = False
    return view
