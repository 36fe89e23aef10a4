"""GPUs and graphs, on the CUDA driver API. Streams and memory are the core's.

The runtime API would take memory on GPU 0 whenever a new thread, such as the server's loop, touched a tensor.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from despina.backend import Error, Unavailable
from despina.backend.cuda import DeviceBuffer, PinnedBuffer, Stream

__all__ = ["INSTALL", "DeviceBuffer", "Gpu", "PinnedBuffer", "Stream", "call", "driver", "gpu"]

INSTALL = "install it with: pip install './backends/tensorrt[runtime]'"


class CudaError(Error):
    """A call of the driver failed."""


@functools.cache
def driver() -> Any:
    try:
        from cuda.bindings import driver as module
    except ImportError:
        raise Unavailable(f"the tensorrt backend needs the cuda-bindings package; {INSTALL}") from None
    try:
        (status,) = module.cuInit(0)
    except RuntimeError:
        raise Unavailable("TensorRT needs an NVIDIA GPU, and this machine has no NVIDIA driver") from None
    if status:
        raise Unavailable(f"TensorRT needs an NVIDIA GPU, and the driver found none to use ({status.name})")
    return module


def call(name: str, *arguments: Any) -> Any:
    """Call the driver, and return its result or results without the status."""
    status, *results = getattr(driver(), name)(*arguments)
    if status:
        raise CudaError(f"{name} gave {status.name}")
    return results[0] if len(results) == 1 else results


class Gpu:
    """A device's primary context, which TensorRT and the other runtimes in this process share."""

    def __init__(self, index: int) -> None:
        count = call("cuDeviceGetCount")
        if not 0 <= index < count:
            raise Unavailable(f"there is no GPU {index}; CUDA shows {count} to this process")
        self.index = index
        device = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        attributes = driver().CUdevice_attribute
        major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.compute_capability = f"{major}.{minor}"
        self._context = call("cuDevicePrimaryCtxRetain", device)
        # Finalizers use these, perhaps while the interpreter shuts down.
        self._push, self._pop = driver().cuCtxPushCurrent, driver().cuCtxPopCurrent

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Every other call in this module, and every call of TensorRT, is made inside this."""
        if status := self._push(self._context)[0]:
            raise CudaError(f"cuCtxPushCurrent gave {status.name}")
        try:
            yield
        finally:
            self._pop()


gpu = functools.cache(Gpu)
