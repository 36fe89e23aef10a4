"""Reads from a model file what a session does not say. The `onnx` package would load the weights; this skips them."""

import mmap
import os
from pathlib import Path

from despina_onnxruntime.wire import find

# Field numbers in onnx.proto.
_GRAPH = 7
_INPUT, _OUTPUT = 11, 12
_NAME = 1
_INITIALIZER, _EXTERNAL_DATA = 5, 13
_KEY, _VALUE = 1, 2
_TYPE_TENSOR_SHAPE = (2, 1, 2)
_TYPE_OPTIONAL_TENSOR_SHAPE = (2, 9, 1, 1, 2)


def declared_scalars(file: Path) -> set[str]:
    """The inputs and outputs whose shape is present and empty. The runtime must have accepted the file.

    It reports a scalar and a tensor of unknown rank alike, with shape [].
    """
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[4:8] == b"ORTM":  # The runtime's own format, which is not protobuf.
            return set()
        return {
            data[slice(*name)].decode()
            for side in (_INPUT, _OUTPUT)
            for tensor in find(data, (0, len(data)), _GRAPH, side)
            for path in (_TYPE_TENSOR_SHAPE, _TYPE_OPTIONAL_TENSOR_SHAPE)
            if any(start == end for start, end in find(data, tensor, *path))
            for name in find(data, tensor, _NAME)
        }


def weight_files(file: Path) -> set[Path]:
    """The other files that hold the main graph's weights. The runtime must have accepted the file."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        entries = () if data[4:8] == b"ORTM" else find(data, (0, len(data)), _GRAPH, _INITIALIZER, _EXTERNAL_DATA)
        return {
            file.parent / os.fsdecode(data[slice(*value)])
            for entry in entries
            if any(data[slice(*key)] == b"location" for key in find(data, entry, _KEY))
            for value in find(data, entry, _VALUE)
        }
