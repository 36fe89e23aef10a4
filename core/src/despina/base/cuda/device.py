"""A GPU as this process sees it: its context, and copies that have ended when they return."""

import contextlib
import ctypes
import functools
import threading
import uuid
from collections.abc import Iterable, Iterator

from despina.base.cuda.libcuda import (
    LAZY_ENABLE_PEER_ACCESS,
    STREAM_LEGACY,
    STREAM_NON_BLOCKING,
    DriverError,
    IpcHandle,
    driver,
    is_started,
)
from despina.base.cuda.pool import Pool
from despina.base.errors import Unsupported

Copy = tuple[int, int, int]
"""A target, a source and a size. Either address may be in host memory or on any GPU."""


class CudaDevice:
    """A device's primary context, which the runtimes in this process use too. Making one takes up to a second."""

    def __init__(self, index: int) -> None:
        self.cuda = cuda = driver()
        if not 0 <= index < len(uuids()):
            raise Unsupported(f"there is no GPU {index}; CUDA shows {len(uuids())} to this process")
        self.index = index
        self.uuid = uuids()[index]
        self._context = cuda.get("cuDevicePrimaryCtxRetain", cuda.get("cuDeviceGet", index))
        self.pool = Pool(self)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Leaves the calling thread on the device that it was on."""
        self.cuda.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.cuda.get("cuCtxPopCurrent_v2")

    def copy(self, copies: Iterable[Copy], *, after_default_stream: bool = False) -> None:
        """Unless it is told to, this waits for no model's kernels."""
        with self.current():
            stream = STREAM_LEGACY if after_default_stream else self._stream
            try:
                for target, source, size in copies:
                    if size:
                        self.cuda.call("cuMemcpyAsync", target, source, size, stream)
            finally:
                self.cuda.call("cuStreamSynchronize", stream)

    def open(self, handle: bytes) -> int:
        """Map another process's allocation, and return its address here."""
        with self.current():
            exported = IpcHandle.from_buffer_copy(handle)
            return int(self.cuda.get("cuIpcOpenMemHandle_v2", exported, LAZY_ENABLE_PEER_ACCESS))

    def close(self, address: int) -> None:
        """Undo one `open`. The driver counts them, since each gives the same address for the same allocation."""
        with self.current():
            self.cuda.call("cuIpcCloseMemHandle", address)

    @functools.cached_property
    def _stream(self) -> int:
        return int(self.cuda.get("cuStreamCreate", STREAM_NON_BLOCKING))


_gpus: dict[int, CudaDevice] = {}
_starting = threading.Lock()


def gpu(index: int) -> CudaDevice:
    """The GPU with this CUDA ordinal. The first call for it makes its context."""
    if index not in _gpus:
        with _starting:
            if index not in _gpus:
                _gpus[index] = CudaDevice(index)
    return _gpus[index]


@functools.cache
def uuids() -> tuple[str, ...]:
    """In this process's order. Numbers differ between processes with CUDA_VISIBLE_DEVICES, and these do not."""
    cuda = driver()
    devices = [cuda.get("cuDeviceGet", index) for index in range(cuda.get("cuDeviceGetCount"))]
    return tuple(str(uuid.UUID(bytes=bytes(cuda.get("cuDeviceGetUuid_v2", device)))) for device in devices)


def gpu_named(name: str) -> CudaDevice:
    """The GPU with one of the `uuids`."""
    if name not in uuids():
        raise Unsupported(f"CUDA does not show GPU {name} to this process")
    return gpu(uuids().index(name))


def in_use() -> list[CudaDevice]:
    """The GPUs on which this process has a context already."""
    return list(_gpus.values())


fault = ""
"""What `fatal_error` has found, for code that must not call the driver."""


def fatal_error() -> str:
    """The error that has left CUDA unusable in this process, whichever library met it, or nothing.

    It makes no context, and waits for no model's kernels.
    """
    global fault
    if fault or not is_started():
        return fault
    try:
        cuda = driver()
        for index in range(len(uuids())):
            flags, active = ctypes.c_uint(), ctypes.c_int()
            device = cuda.get("cuDeviceGet", index)
            cuda.call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
            if active.value:
                gpu(index).copy(())
    except DriverError as error:
        if error.fatal:
            fault = error.message
    except Unsupported:
        pass  # The driver has no GPU to show.
    return fault


def trim() -> None:
    """Give idle memory back to the driver. That can wait for the GPU, so it is not for the event loop."""
    for each in in_use():
        each.pool.trim()
