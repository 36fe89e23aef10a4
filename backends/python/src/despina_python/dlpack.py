"""DLPack in both directions, including what numpy cannot do alone: BF16, bare capsules and device memory."""

import contextlib
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from despina.backend import Array, CudaTensor, DeviceTensor, DLTensor, Error, Tensor, Unsupported
from despina_python.errors import TritonModelException

CPU = 1
_HOST_DEVICES = (CPU, 3, 11)  # Plain memory, and memory pinned by CUDA or ROCm.
_CUDA_DEVICES = (2, 13)  # Device memory, and managed memory.
_DEFAULT_STREAM = 1


def _header(capsule: object) -> DLTensor:
    try:
        return DLTensor.of(capsule)
    except Error:
        raise TritonModelException(
            "Provided tensor is not supported. Tensor must be a DLPack capsule that has not been used yet, or have "
            f"`__dlpack__` and `__dlpack_device__` attributes; got {type(capsule).__name__}"
        ) from None


def _dtype(header: DLTensor) -> np.dtype[Any]:
    try:
        return header.dtype
    except Error as error:
        raise TritonModelException(error.message) from None


class _Exporter:
    """Offers a bare capsule to a consumer that takes only objects."""

    def __init__(self, capsule: object) -> None:
        header = _header(capsule)
        self._capsule = capsule
        self._device = (header.device_type, header.device_id)

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


class ForeignTensor(DeviceTensor):
    """Device memory that the model may still write to, with kernels that may still be queued."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        # The default stream, on which it will be read, now waits for the stream that the model is using.
        capsule = self.__dlpack__(stream=None)
        header = _header(capsule)
        self.shape = tuple(header.shape[: header.ndim])
        self.dtype = _dtype(header)

    def __dlpack__(self, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        # PyTorch exports a tensor only while its device is the current one.
        its_own = torch is not None and isinstance(self._owner, torch.Tensor) and self._owner.is_cuda
        with torch.cuda.device(self._owner.device) if torch and its_own else contextlib.nullcontext():
            if options.get("stream") is None and self.__dlpack_device__()[0] in _CUDA_DEVICES:
                # Older PyTorch orders no streams for None, and another library may take nothing else.
                with contextlib.suppress(Exception):
                    return self._owner.__dlpack__(**{**options, "stream": _DEFAULT_STREAM})
            return self._owner.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._owner.__dlpack_device__()
        return int(kind), int(index)

    def finished(self) -> Tensor:
        """A copy that the model cannot change, on its GPU if there is room."""
        try:
            return CudaTensor.copy(self, self.__dlpack_device__()[1])
        except Error:
            return self.to_host()

    def reshape(self, shape: tuple[int, ...]) -> Tensor:
        return self.finished().reshape(shape)

    def to_host(self) -> Array:
        kind, gpu = self.__dlpack_device__()
        if kind in _CUDA_DEVICES:
            # The owner copies on a stream that may not wait for the default one. Even an empty `copy` does.
            with contextlib.suppress(Unsupported):
                CudaTensor.copy(CudaTensor(0, (0,), self.dtype, gpu, None), gpu)
        if isinstance(self._owner, CudaTensor):
            return self._owner.to_host()
        if hasattr(self._owner, "cpu"):  # PyTorch
            return _to_numpy(self._owner.cpu().__dlpack__())
        if hasattr(self._owner, "get"):  # CuPy
            return np.asarray(self._owner.get())
        try:
            return _to_numpy(self._owner.__dlpack__(dl_device=(CPU, 0), copy=True))
        except (TypeError, BufferError) as error:
            raise TritonModelException(
                f"a {type(self._owner).__name__} on a GPU cannot copy itself to the host ({error}); copy it first"
            ) from None


def export(array: Array) -> Any:
    """A capsule that shares a writable array's memory."""
    # numpy knows neither BF16 nor, before 1.25, bool. It exports the bits, and the header then gets the real type.
    capsule = array.view(f"uint{8 * array.itemsize}").__dlpack__()
    DLTensor.of(capsule).dtype = array.dtype
    return capsule


def consume(source: Any) -> Tensor:
    """Take a capsule or an object with `__dlpack__`, without a copy."""
    if not hasattr(source, "__dlpack__"):
        exporter = _Exporter(source)
        if exporter.__dlpack_device__()[0] in _HOST_DEVICES:
            return _to_numpy(source)
        for name in ("torch", "cupy"):
            if name in sys.modules:
                return ForeignTensor(sys.modules[name].from_dlpack(source if name == "torch" else exporter))
        # A capsule can be used only once, so this one is copied.
        return ForeignTensor(exporter).finished()
    if source.__dlpack_device__()[0] in _HOST_DEVICES:
        return _to_numpy(source.__dlpack__())
    return ForeignTensor(source)


def _to_numpy(capsule: object) -> Array:
    header = _header(capsule)
    dtype = _dtype(header)
    header.dtype = np.dtype(f"uint{header.bits}")
    exporter: Any = _Exporter(capsule)
    array = np.from_dlpack(exporter)
    # numpy takes every such capsule as read-only, though a producer refuses to export what really is.
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(dtype)
