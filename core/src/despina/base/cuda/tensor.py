"""`CudaTensor`: the device tensor that needs no framework."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.base import dlpack
from despina.base.cuda import device
from despina.base.cuda.pool import Lease
from despina.base.cuda.streams import Unfinished
from despina.base.datatypes import Array
from despina.base.errors import InvalidArgument
from despina.base.tensors import DeviceTensor, Tensor, on_host


class CudaTensor(DeviceTensor):
    """Row-major values at `address` on a GPU, which stay there while `owner` lives.

    It is split, reshaped and joined on the device. Any thread may use it.
    """

    def __init__(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], gpu: int, owner: object) -> None:
        self.address = address
        self.shape = tuple(shape)
        self.dtype = dtype
        self.gpu = gpu
        self._owner = owner

    @staticmethod
    def empty(shape: Sequence[int], dtype: np.dtype[Any], gpu: int) -> "CudaTensor":
        """Pooled memory for a result. It is reused as soon as the tensor and its views have gone."""
        if dtype.hasobject:
            raise InvalidArgument("a BYTES tensor cannot be in GPU memory")
        lease = device.gpu(gpu).pool.take(math.prod(shape) * dtype.itemsize)
        return CudaTensor(lease.address, shape, dtype, gpu, lease)

    @staticmethod
    def view(tensor: Tensor) -> "CudaTensor | None":
        """The same memory, or None if the values are not row-major on a CUDA device."""
        return view(tensor, finished=True)

    @staticmethod
    def copy(tensor: Tensor, gpu: int) -> "CudaTensor":
        """A copy that is the caller's own, to write to on any stream.

        It is made after the work that DLPack puts before the default stream, so `tensor` need not be finished.
        """
        result = CudaTensor.empty(tensor.shape, tensor.dtype, gpu)
        assert isinstance(result._owner, Lease)
        result._owner.private = True
        source = view(tensor, finished=False)
        if source is None:
            _fill(result, [on_host(tensor)])
        else:
            device.gpu(source.gpu).copy([(result.address, source.address, result.nbytes)], after_default_stream=True)
        return result

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor is exported only where it lies; to_host() makes a copy")
        if isinstance(self._owner, Lease):
            self._owner.exposed = True
        return dlpack.export_cuda(self, self.address, self.gpu)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.gpu

    def to_host(self) -> Array:
        if isinstance(self._owner, Unfinished):
            with device.gpu(self.gpu).current():
                self._owner.wait()
        array = np.empty(self.shape, self.dtype)
        device.gpu(self.gpu).copy([(array.ctypes.data, self.address, array.nbytes)])
        return array

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            return super().__getitem__(rows)
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return CudaTensor(address, (max(stop - start, 0), *self.shape[1:]), self.dtype, self.gpu, self._owner)

    def reshape(self, shape: tuple[int, ...]) -> Tensor:
        # numpy checks the size and fills in a -1, on an array that takes no memory.
        resolved = np.empty(self.shape, np.dtype([])).reshape(shape).shape
        return CudaTensor(self.address, resolved, self.dtype, self.gpu, self._owner)

    def concatenate(self, others: Sequence[Tensor]) -> Tensor:
        return join([self, *others])

    def __repr__(self) -> str:
        return f"CudaTensor(shape={self.shape}, dtype={self.dtype}, gpu={self.gpu})"


def view(tensor: Tensor, *, finished: bool) -> CudaTensor | None:
    """`CudaTensor.view`. Unless the values are `finished`, their producer makes the default stream wait for them."""
    if isinstance(tensor, CudaTensor):
        return tensor
    if not isinstance(tensor, DeviceTensor) or (index := dlpack.gpu_of(tensor)) is None:
        return None
    # PyTorch and CuPy order their streams on the current device.
    with device.gpu(index).current():
        lent = dlpack.borrow(tensor, finished=finished)
    return lent and CudaTensor(lent[0], tensor.shape, tensor.dtype, index, (lent[1], tensor))


def join(tensors: Sequence[Tensor]) -> Tensor:
    """Their rows, on the GPU of the first that is on one. The others may be anywhere."""
    parts = [view(tensor, finished=True) or on_host(tensor) for tensor in tensors]
    first = next((part for part in parts if isinstance(part, CudaTensor)), None)
    if first is None or any((part.shape[1:], part.dtype) != (first.shape[1:], first.dtype) for part in parts):
        return np.concatenate([on_host(part) for part in parts])
    joined = CudaTensor.empty((sum(part.shape[0] for part in parts), *first.shape[1:]), first.dtype, first.gpu)
    _fill(joined, parts)
    return joined


def owner_of(tensor: CudaTensor) -> object:
    """What keeps the tensor's memory in place, such as a `Lease`."""
    return tensor._owner


def _fill(target: CudaTensor, parts: Sequence[CudaTensor | Array]) -> None:
    parts = [part if isinstance(part, CudaTensor) else np.ascontiguousarray(part) for part in parts]
    copies, address = [], target.address
    for part in parts:
        copies.append((address, part.address if isinstance(part, CudaTensor) else part.ctypes.data, part.nbytes))
        address += part.nbytes
    device.gpu(target.gpu).copy(copies)
