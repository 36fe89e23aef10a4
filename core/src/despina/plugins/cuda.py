"""The CUDA driver, which is loaded at its first use."""

from despina.base.cuda.device import gpu
from despina.base.cuda.libcuda import STREAM_NON_BLOCKING, DriverError, IpcHandle, driver

__all__ = ["STREAM_NON_BLOCKING", "DriverError", "IpcHandle", "driver", "gpu"]
