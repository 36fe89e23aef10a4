"""Tensors and parameters, between the forms that the library passes and the engine's."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.backend import CudaTensor
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.tensors import Tensor, from_raw, show_shape
from despina_embed.datatypes import DTYPES

Piece = memoryview | tuple[int, int, int]
"""Some of an input's bytes: on the CPU, or as an address, a size and a GPU."""
Input = tuple[str, int, list[int], list[Piece]]
"""A name, a `DataType`, a shape and the bytes."""
Parameter = tuple[str, int, bytes]
"""A key, a `TRITONSERVER_ParameterType`, and the value as it lies in C's memory."""

_STRING, _INT, _BOOL, _DOUBLE, _BYTES = range(5)
_PACKED = {_INT: struct.Struct("q"), _BOOL: struct.Struct("?"), _DOUBLE: struct.Struct("d")}


def read_input(model: str, name: str, datatype: int, shape: list[int], pieces: list[Piece]) -> Tensor:
    """Numbers that are in one aligned piece are not copied."""
    try:
        if (dtype := DTYPES.get(datatype)) is None:
            raise InvalidArgument(f"{datatype} is not a datatype")
        if shape and min(shape) < 0:
            raise InvalidArgument(f"its shape {show_shape(shape)} has a negative size")
        if len(pieces) != 1:
            return from_raw(b"".join(map(_on_host, pieces)), dtype, shape)
        [piece] = pieces
        if isinstance(piece, tuple) and not dtype.hasobject:
            tensor = CudaTensor(piece[0], shape, dtype, piece[2], None)
            if tensor.nbytes == piece[1]:
                return tensor
        return from_raw(_on_host(piece), dtype, shape)
    except (InvalidArgument, ValueError) as error:
        raise InvalidArgument(f"input {quote(name)} for model '{model}' cannot be read: {error}") from None


def _on_host(piece: Piece) -> memoryview:
    if isinstance(piece, memoryview):
        return piece
    address, size, gpu = piece
    return CudaTensor(address, [size], np.dtype(np.uint8), gpu, None).to_host().data


def read_parameters(parameters: Sequence[Parameter]) -> dict[str, Any]:
    return {key: _read_value(kind, value) for key, kind, value in parameters}


def _read_value(kind: int, value: bytes) -> object:
    if kind in _PACKED:
        return _PACKED[kind].unpack(value)[0]
    return value.decode() if kind == _STRING else value


def write_parameter(key: str, value: object) -> Parameter:
    if isinstance(value, bool):
        return key, _BOOL, _PACKED[_BOOL].pack(value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return key, _INT, _PACKED[_INT].pack(value)
    if isinstance(value, float):
        return key, _DOUBLE, _PACKED[_DOUBLE].pack(value)
    return key, _STRING, write_text(str(value))


def write_text(text: str) -> bytes:
    """What C can hold in a string."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace")
