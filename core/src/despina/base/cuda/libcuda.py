"""The few calls of the CUDA driver that the core makes. They go through ctypes, so it needs no CUDA package."""

import ctypes
import functools
import os
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from despina.base.errors import Error, Unsupported


class IpcHandle(ctypes.Structure):
    """`CUipcMemHandle`, which has the layout of the runtime's `cudaIpcMemHandle_t` and is passed by value."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


Uuid = ctypes.c_ubyte * 16

LAZY_ENABLE_PEER_ACCESS = 1
STREAM_NON_BLOCKING = 1
STREAM_LEGACY = 1
EVENT_BLOCKING_SYNC = 1
EVENT_DISABLE_TIMING = 2

_LIBRARY = "libcuda.so.1"
_NOT_INITIALIZED = 3

FATAL_STATUSES = {
    "ECC_UNCORRECTABLE": 214,
    "NVLINK_UNCORRECTABLE": 220,
    "CONTAINED": 226,
    "ILLEGAL_ADDRESS": 700,
    "LAUNCH_TIMEOUT": 702,
    "ASSERT": 710,
    "HARDWARE_STACK_ERROR": 714,
    "ILLEGAL_INSTRUCTION": 715,
    "MISALIGNED_ADDRESS": 716,
    "INVALID_ADDRESS_SPACE": 717,
    "INVALID_PC": 718,
    "LAUNCH_FAILED": 719,
    "TENSOR_MEMORY_LEAK": 721,
    "MPS_CLIENT_TERMINATED": 810,
    "EXTERNAL_DEVICE": 911,
}
"""After one of these, CUDA fails in the same way until the process ends."""

capture_lock = threading.RLock()
"""Held while a CUDA graph is captured, and while anything waits for a whole GPU, which would break a capture."""

# cuda.h maps the plain names to these `_v2` symbols; the unsuffixed ones take 32-bit addresses.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (POINTER(Uuid), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxGetState": (c_int, POINTER(c_uint), POINTER(c_int)),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxGetStreamPriorityRange": (POINTER(c_int), POINTER(c_int)),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemsetD8Async": (c_uint64, ctypes.c_ubyte, c_size_t, c_void_p),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamCreateWithPriority": (POINTER(c_void_p), c_uint, c_int),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventDestroy_v2": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
}


class DriverError(Error):
    """A call of the driver failed."""

    fatal = False
    """Whether it has left CUDA unusable in this process."""


class Driver:
    """The loaded library. `driver()` gives the process's one."""

    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(_LIBRARY)
            self._functions = {name: getattr(library, name) for name in _PROTOTYPES}
        except OSError:
            raise Unsupported("this machine has no NVIDIA driver") from None
        except AttributeError:
            raise Unsupported("this machine's NVIDIA driver is older than CUDA 11.4") from None
        for name, function in self._functions.items():
            function.argtypes = _PROTOTYPES[name]
        try:
            self.call("cuInit", 0)
        except DriverError as error:
            raise Unsupported(f"the NVIDIA driver found no usable GPU ({error})") from None

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            text = c_char_p()
            self._functions["cuGetErrorName"](status, ctypes.byref(text))
            error = DriverError(f"{name} gave {text.value.decode() if text.value else f'error {status}'}")
            error.fatal = status in FATAL_STATUSES.values()
            raise error

    def get(self, name: str, *arguments: Any) -> Any:
        """Call a function whose first parameter receives its result."""
        result = _PROTOTYPES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments)
        return getattr(result, "value", result)


@functools.cache
def driver() -> Driver:
    return Driver()


def is_started() -> bool:
    """Whether any library in this process has started CUDA. Asking does not start it."""
    try:
        library = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(library.cuCtxGetCurrent(ctypes.byref(c_void_p())) != _NOT_INITIALIZED)
