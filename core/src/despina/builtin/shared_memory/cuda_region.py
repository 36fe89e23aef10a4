"""CUDA shared memory: a client's device allocation, opened through its IPC handle."""

import contextlib
import ctypes
import threading
from typing import Any

import numpy as np

from despina.backend import CudaTensor
from despina.backend.cuda import STREAM_NON_BLOCKING, DriverError, IpcHandle, driver, gpu
from despina.plugins.errors import InvalidArgument, Unsupported


class CudaRegion:
    """The first `byte_size` bytes of an allocation. Any thread may call it; each call waits for its copy."""

    def __init__(self, raw_handle: bytes, device_id: int, byte_size: int) -> None:
        try:
            self._cuda = driver()
        except Unsupported as error:
            raise Unsupported(f"CUDA shared memory is not available: {error}") from None
        if len(raw_handle) != ctypes.sizeof(IpcHandle):
            raise InvalidArgument(f"raw_handle has {len(raw_handle)} bytes but a cudaIpcMemHandle_t has 64")
        count = self._cuda.get("cuDeviceGetCount")
        if not 0 <= device_id < count:
            raise InvalidArgument(f"device_id is {device_id} but the server sees GPUs 0 to {count - 1}")
        if byte_size < 0:
            raise InvalidArgument(f"byte_size is {byte_size} but cannot be negative")
        self.device_id = device_id
        self.byte_size = byte_size
        self._gpu = gpu(device_id)
        self._lock = threading.Lock()
        self._open = True
        with self._gpu.current(), contextlib.ExitStack() as undo:
            self._address = self._map(raw_handle)
            undo.callback(self._cuda.call, "cuIpcCloseMemHandle", self._address)
            base, size = ctypes.c_uint64(), ctypes.c_size_t()
            self._cuda.call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), self._address)
            if byte_size > (available := base.value + size.value - self._address):
                raise InvalidArgument(f"byte_size is {byte_size} but the CUDA allocation has {available} bytes")
            # On the default stream, a copy would wait for models' kernels.
            self._stream = self._cuda.get("cuStreamCreate", STREAM_NON_BLOCKING)
            undo.pop_all()

    def read(self, offset: int, size: int) -> bytearray:
        self._check(offset, size)
        data = bytearray(size)
        self._copy("cuMemcpyDtoHAsync_v2", np.frombuffer(data, np.uint8).ctypes.data, self._address + offset, size)
        return data

    def write(self, offset: int, data: bytes | memoryview) -> None:
        source = np.frombuffer(data, np.uint8)
        self._check(offset, source.size)
        self._copy("cuMemcpyHtoDAsync_v2", self._address + offset, source.ctypes.data, source.size)

    def read_tensor(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaTensor | None:
        """A copy on the same GPU, or None if there is no room. A worker can map only the server's own memory."""
        try:
            tensor = CudaTensor.empty(shape, dtype, self.device_id)
        except DriverError:
            return None
        self._check(offset, tensor.nbytes)
        self._copy("cuMemcpyAsync", tensor.address, self._address + offset, tensor.nbytes)
        return tensor

    def write_tensor(self, offset: int, tensor: CudaTensor) -> None:
        self._check(offset, tensor.nbytes)
        self._copy("cuMemcpyAsync", self._address + offset, tensor.address, tensor.nbytes)

    def close(self) -> None:
        """Waits for a copy in progress. Safe to call twice."""
        with self._lock:
            if self._open:
                self._open = False
                # A client that died has taken its allocation with it, and there is nothing left to release.
                with contextlib.suppress(DriverError), self._gpu.current():
                    self._cuda.call("cuStreamDestroy_v2", self._stream)
                    self._cuda.call("cuIpcCloseMemHandle", self._address)

    def _map(self, raw_handle: bytes) -> int:
        try:
            return self._gpu.open(raw_handle)
        except DriverError as error:
            raise InvalidArgument(
                f"failed to open CUDA IPC handle: {error}; it must come from another live process on this machine, "
                f"for memory that the server's GPU {self.device_id} can reach"
            ) from None

    def _check(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.byte_size:
            raise InvalidArgument(f"{size} bytes at offset {offset} do not fit a CUDA region of {self.byte_size} bytes")

    def _copy(self, function: str, target: int, source: int, size: int) -> None:
        with self._lock:
            if not self._open:
                raise InvalidArgument("the CUDA shared memory region has been unregistered")
            if size:
                with self._gpu.current():
                    self._cuda.call(function, target, source, size, self._stream)
                    self._cuda.call("cuStreamSynchronize", self._stream)
