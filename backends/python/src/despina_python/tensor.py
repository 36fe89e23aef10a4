"""`Tensor`: a named array."""

from typing import Any

import numpy as np

from despina.backend import (
    BFLOAT16,
    Array,
    CudaTensor,
    DeviceTensor,
    InvalidArgument,
    as_tensor,
    datatype_of,
    numpy_dtype,
    on_host,
)
from despina_python import dlpack
from despina_python.errors import TritonModelException, text
from despina_python.scope import Scope

DATATYPES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
)
"""In the order of Triton's enum, which starts at 1."""

_NUMERIC = frozenset(numpy_dtype(name) for name in DATATYPES if name != "BYTES")


class Tensor:
    """A named array. As on Triton, it shares the memory of contiguous numbers, and copies any other array.

    Shared memory may be reused once the response is sent or returned.
    """

    __slots__ = ("__weakref__", "_data", "_name")
    _data: Any

    def __init__(self, name: str, array: Array) -> None:
        if type(array) is not np.ndarray:
            _check_array(name, array)
        if array.dtype in _NUMERIC:
            shared = array.flags.c_contiguous
        else:
            shared = False
            try:
                datatype_of(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)
            except InvalidArgument:
                raise TritonModelException(f"NumPy dtype is not supported. '{name}' is {array.dtype}.") from None
        self._name = name if type(name) is str and name else _checked_name(name)
        self._data = array if shared else array.copy()

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """Wrap a DLPack capsule, or an object that has `__dlpack__`, without a copy."""
        if isinstance(source, np.ndarray):
            return Tensor(name, source)
        return wrap(_checked_name(name), source._data if isinstance(source, Tensor) else dlpack.consume(source))

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def triton_dtype(self) -> int:
        """The datatype's number in Triton's enum, as `triton_to_numpy_type` takes it."""
        return DATATYPES.index(datatype_of(as_tensor(np.empty(0, self._data.dtype)).dtype)) + 1

    def is_cpu(self) -> bool:
        return not isinstance(self._data, DeviceTensor)

    def as_numpy(self) -> Array:
        """The values, writable. BYTES come as an object array of `bytes`. GPU data comes as a copy."""
        array: Array = self._data
        if not isinstance(array, np.ndarray):
            array = np.array(on_host(array))
        if array.dtype.names and array.dtype == BFLOAT16:
            raise TritonModelException(
                "Tensor dtype is BF16 and cannot be converted to NumPy. Use to_dlpack() and from_dlpack() instead."
            )
        if not array.flags.writeable:
            array = self._data = array.copy()
        return array

    def to_dlpack(self) -> Any:
        """A capsule that shares this tensor's memory."""
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if not self.is_cpu():
            if not isinstance(self._data, dlpack.ForeignTensor):
                # Others may be reading the server's tensor, and the model may write, on a stream that nobody waits for.
                self._data = dlpack.ForeignTensor(CudaTensor.copy(self._data, self.__dlpack_device__()[1]))
            return self._data.__dlpack__(stream=stream, **options)
        if options.get("dl_device") not in (None, (dlpack.CPU, 0)):
            raise BufferError(f"tensor '{self._name}' is in host memory")
        if self._data.dtype.kind in "OSUT":
            raise TritonModelException("DLPack does not have support for string tensors.")
        array = self._data = np.require(on_host(as_tensor(self._data)), requirements=("C", "W"))
        return dlpack.export(array.copy() if options.get("copy") else array)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = (dlpack.CPU, 0) if self.is_cpu() else self._data.__dlpack_device__()
        return device

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._data!r})"

    def _export(self, copy: bool) -> Array | DeviceTensor:
        """The values for the server. With `copy`, the model may overwrite its own array afterwards."""
        data = self._data
        if type(data) is np.ndarray and data.dtype in _NUMERIC:
            return data.copy() if copy else data
        if isinstance(data, DeviceTensor):
            # A worker makes such a copy itself, as it sends the tensor.
            return data.finished() if isinstance(data, dlpack.ForeignTensor) and Scope.of_process is None else data
        array = on_host(as_tensor(data))
        return array.copy() if copy else array


def wrap(name: str, data: Any) -> Tensor:
    """A tensor around data from the server, which needs no checks."""
    tensor = Tensor.__new__(Tensor)
    tensor._name = name
    tensor._data = data
    return tensor


def _check_array(name: str, array: Any) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"tensor '{name}' needs a numpy array, not {type(array).__name__}; use numpy.asarray")
    if isinstance(array, np.ma.MaskedArray) and np.any(array.mask):
        raise TypeError(f"tensor '{name}' has masked values, which a tensor cannot mark; use array.filled(VALUE)")


def _checked_name(name: object) -> str:
    if not (checked := text(name, "a tensor's name")):
        raise TritonModelException("Tensor name cannot be an empty string.")
    return checked
