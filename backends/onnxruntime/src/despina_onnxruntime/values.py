"""Converts the tensors that ONNX Runtime does not take or give as plain numpy arrays: text, BF16 and maps."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, InvalidArgument
from despina_onnxruntime.runtime import ort

ONNX_BFLOAT16 = 16


def to_feed(name: str, array: Array) -> Any:
    """A host array in the form that the runtime takes."""
    if array.dtype == BFLOAT16:
        bits = np.asarray(array, order="C").view(np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, ONNX_BFLOAT16)
    return _to_text(name, array) if array.dtype.hasobject else array


def to_array(value: Any) -> Array:
    """An OrtValue in host memory as an array."""
    if value.element_type() != ONNX_BFLOAT16:
        array: Array = value.numpy()
        return array
    shape = value.shape()
    size = math.prod(shape) * BFLOAT16.itemsize
    return np.frombuffer(ctypes.string_at(value.data_ptr(), size), BFLOAT16).reshape(shape)


def to_scores(rows: Sequence[Mapping[Any, float]], classes: Sequence[int] | Sequence[str]) -> Array:
    """Undo a ZipMap. Its maps are sorted by key, which need not be the order of the classes."""
    scores = [row[label] for row in rows for label in classes]
    return np.array(scores, np.float32).reshape(len(rows), len(classes))


def _to_text(name: str, array: Array) -> Array:
    """Given `bytes`, the runtime would hand the model their repr."""
    texts = np.empty(array.size, object)
    for index, item in enumerate(array.ravel().tolist()):
        try:
            texts[index] = item.decode()
        except UnicodeDecodeError as error:
            raise InvalidArgument(
                f"element {index} of input '{name}' is not UTF-8 (at byte {error.start}), and ONNX strings must be; "
                "send binary data as UINT8"
            ) from None
    return texts.reshape(array.shape)
