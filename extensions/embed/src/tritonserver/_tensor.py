"""`Tensor` and `MemoryBuffer`: memory that is shared with the program, by DLPack, without a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from despina.backend import CudaTensor, DLTensor, as_tensor
from despina.plugins.tensors import Array, from_raw, read_only, to_raw
from despina_embed.datatypes import DATATYPES, DTYPES, unsigned_view
from despina_embed.enums import DataType, DLDeviceType, MemoryType
from tritonserver._devices import Device, memory_type_of, parse_device
from tritonserver._errors import InvalidArgumentError, UnsupportedError, triton_errors


@dataclass
class MemoryBuffer:
    """`size` bytes at `data_ptr`, which stay there while `owner` lives."""

    data_ptr: int
    memory_type: MemoryType
    memory_type_id: int
    size: int
    owner: Any

    @staticmethod
    def from_dlpack(owner: Any) -> "MemoryBuffer":
        return Tensor.from_dlpack(owner).memory_buffer


@dataclass
class Tensor:
    """Row-major values in a `MemoryBuffer`. Each BYTES element has its length before it, in four bytes."""

    data_type: DataType
    shape: Sequence[int]
    memory_buffer: MemoryBuffer
    _exportable: "tuple[tuple[object, ...], Array] | None" = field(default=None, init=False, repr=False, compare=False)
    """The array that it was made from, if numpy can export that, after its datatype, shape and address at the time."""

    @property
    def data_ptr(self) -> int:
        return self.memory_buffer.data_ptr

    @property
    def memory_type(self) -> MemoryType:
        return self.memory_buffer.memory_type

    @property
    def memory_type_id(self) -> int:
        return self.memory_buffer.memory_type_id

    @property
    def size(self) -> int:
        """In bytes."""
        return self.memory_buffer.size

    @staticmethod
    @triton_errors()
    def from_dlpack(obj: Any) -> "Tensor":
        """The same memory. It must be contiguous, and on the CPU or a CUDA device."""
        if isinstance(obj, np.ndarray) and obj.dtype in DATATYPES and not obj.dtype.hasobject:
            # Older forms of DLPack cannot carry a read-only array.
            if not obj.flags.c_contiguous:
                raise InvalidArgumentError(_NOT_CONTIGUOUS)
            return _of_array(obj)
        try:
            memory_type = memory_type_of(obj.__dlpack_device__()[0])
            capsule = obj.__dlpack__()
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise InvalidArgumentError(f"a {type(obj).__name__} cannot be read through DLPack: {error}") from None
        header = DLTensor.of(capsule)
        shape = [header.shape[axis] for axis in range(header.ndim)]
        if header.strides and 0 not in shape:
            for axis, length in enumerate(shape):
                if length > 1 and header.strides[axis] != math.prod(shape[axis + 1 :]):
                    raise InvalidArgumentError(_NOT_CONTIGUOUS)
        address, size = (header.data or 0) + header.byte_offset, math.prod(shape) * header.dtype.itemsize
        # A capsule that nobody has consumed keeps the memory in place.
        buffer = MemoryBuffer(address, memory_type, header.device_id, size, (obj, capsule))
        return Tensor(DATATYPES[header.dtype], shape, buffer)

    @staticmethod
    def from_bytes_array(bytes_array: Any) -> "Tensor":
        return _of_text(bytes_array)

    @staticmethod
    def from_string_array(string_array: Any) -> "Tensor":
        return _of_text(string_array)

    @triton_errors()
    def to_bytes_array(self) -> Array:
        """An array of `bytes` objects, in this tensor's shape."""
        if self.data_type != DataType.BYTES:
            raise InvalidArgumentError(f"the tensor's data type is {DataType(self.data_type).name}, not BYTES")
        host = self.to_host()
        raw = unsigned_view(host.data_ptr, [host.size], 1, host, read_only=True)
        return from_raw(raw.data, DTYPES[DataType.BYTES], self.shape)

    def to_string_array(self) -> Array:
        items = self.to_bytes_array()
        return np.array([item.decode() for item in items.flat], str).reshape(items.shape)

    def __dlpack_device__(self) -> tuple[DLDeviceType, int]:
        if self.memory_type == MemoryType.GPU:
            return DLDeviceType.kDLCUDA, self.memory_type_id
        return DLDeviceType.kDLCPU, 0

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        """A capsule that keeps the memory alive. `options` are the standard's `max_version`, `dl_device` and `copy`."""
        if self._exportable is not None and stream is None:
            made_as, array = self._exportable
            if made_as == (self.data_type, self.shape, self.memory_buffer.data_ptr):
                return array.__dlpack__(**options)  # Several times quicker than what follows.
        if self.data_type == DataType.BYTES:
            raise InvalidArgumentError("DLPack cannot carry BYTES; use to_bytes_array or to_string_array")
        if self.memory_type == MemoryType.GPU:
            return self._on_gpu().__dlpack__(stream=stream, **options)
        if stream not in (None, 0):
            raise UnsupportedError("a tensor on the CPU has no stream to wait for; pass stream=None")
        dtype, owner = self._dtype(), self.memory_buffer.owner
        locked = isinstance(owner, np.ndarray) and not owner.flags.writeable and bool(options.get("max_version"))
        view = unsigned_view(self.data_ptr, self.shape, dtype.itemsize, self.memory_buffer, read_only=locked)
        capsule = view.__dlpack__(**options)
        DLTensor.of(capsule).dtype = dtype
        return capsule

    def to_host(self) -> "Tensor":
        return self.to_device(MemoryType.CPU)

    def to_device(self, device: Device) -> "Tensor":
        """This tensor if it is there already, or else a copy."""
        kind, index = parse_device(device)
        if (kind, index) == (self.memory_type, self.memory_type_id):
            return self
        if (kind, self.memory_type) == (MemoryType.CPU, MemoryType.CPU_PINNED):
            return self
        try:
            import cupy
        except ImportError:
            raise UnsupportedError(f"moving a tensor to {kind.name} memory needs CuPy; install it") from None
        raw = Tensor(DataType.UINT8, [self.size], self.memory_buffer)
        source = cupy.from_dlpack(raw) if self.memory_type == MemoryType.GPU else np.from_dlpack(raw)
        if kind == MemoryType.GPU:
            with cupy.cuda.Device(index):
                moved = cupy.array(source)
                cupy.cuda.get_current_stream().synchronize()
            address = moved.data.ptr
        else:
            moved = cupy.asnumpy(source)
            if kind == MemoryType.CPU_PINNED:
                values, moved = moved, np.frombuffer(cupy.cuda.alloc_pinned_memory(self.size), np.uint8, self.size)
                moved[:] = values
            address = moved.ctypes.data
        return Tensor(self.data_type, self.shape, MemoryBuffer(address, kind, index, self.size, moved))

    def _dtype(self) -> np.dtype[Any]:
        """That of a numeric tensor. Its fields are the program's to set, so this checks that they agree."""
        dtype = DTYPES.get(self.data_type)
        if dtype is None or min(self.shape, default=0) < 0 or math.prod(self.shape) * dtype.itemsize != self.size:
            raise InvalidArgumentError(
                f"a tensor of {DataType(self.data_type).name} with shape {list(self.shape)} "
                f"does not match its buffer of {self.size} bytes"
            )
        return dtype

    def _on_gpu(self) -> CudaTensor:
        return CudaTensor(self.data_ptr, self.shape, self._dtype(), self.memory_type_id, self.memory_buffer)


_NOT_CONTIGUOUS = "the tensor is not contiguous; make a row-major copy of it first"


def _of_array(array: Array) -> Tensor:
    """`array` is contiguous, or holds `bytes`."""
    memory = np.frombuffer(to_raw(array), np.uint8) if array.dtype.hasobject else array
    buffer = MemoryBuffer(memory.ctypes.data, MemoryType.CPU, 0, memory.nbytes, memory)
    tensor = Tensor(DATATYPES[array.dtype], list(array.shape), buffer)
    if array.dtype.kind in "iuf" and array.flags.writeable:
        tensor._exportable = (tensor.data_type, list(array.shape), buffer.data_ptr), array
    return tensor


@triton_errors()
def _of_text(values: Any) -> Tensor:
    array = as_input(values)
    if not isinstance(array, np.ndarray) or not array.dtype.hasobject:
        raise InvalidArgumentError(f"the array holds {DATATYPES[array.dtype].name}, not text or bytes")
    return _of_array(array)


def as_output(array: Array) -> Tensor:
    """The program may write to it. What is read-only is a cached response or one of its own inputs, and is copied."""
    flags = array.flags
    return _of_array(array if flags.c_contiguous and flags.writeable else array.copy())


def as_input(value: Any) -> Array | CudaTensor:
    """What the engine takes, sharing the program's memory. No model can write to it."""
    if isinstance(value, (np.ndarray, list)):
        try:
            array = value if isinstance(value, np.ndarray) and _is_numeric(value) else as_tensor(value)
        except ValueError as error:
            raise InvalidArgumentError(f"the list is not a tensor: {error}") from None
        return read_only(array)  # type: ignore[arg-type]
    if not isinstance(value, Tensor):
        if not hasattr(value, "__dlpack__"):
            raise InvalidArgumentError(
                f"a {type(value).__name__} is not a tensor; give a Tensor, an array, a list or a DLPack object"
            )
        value = Tensor.from_dlpack(value)
    tensor: Tensor = value
    if tensor.data_type == DataType.BYTES:
        return tensor.to_bytes_array()
    if tensor.memory_type == MemoryType.GPU:
        # The copy waits for whatever is still writing the values.
        return CudaTensor.copy(tensor._on_gpu(), tensor.memory_type_id)
    dtype = tensor._dtype()
    view = unsigned_view(tensor.data_ptr, tensor.shape, dtype.itemsize, tensor.memory_buffer, read_only=True)
    return view.view(dtype)


def _is_numeric(array: Array) -> bool:
    return type(array) is np.ndarray and array.dtype in DATATYPES and not array.dtype.hasobject
