"""The CUDA driver and the pool of GPU memory, for a plugin that moves device tensors. A worker may import it.

The driver is loaded at its first use.
"""

from despina.base.cuda.device import CudaDevice, gpu, gpu_named, in_use, trim, uuids
from despina.base.cuda.libcuda import STREAM_NON_BLOCKING, DriverError, IpcHandle, driver
from despina.base.cuda.pool import Lease, Segment
from despina.base.cuda.tensor import owner_of, view

__all__ = [
    "STREAM_NON_BLOCKING",
    "CudaDevice",
    "DriverError",
    "IpcHandle",
    "Lease",
    "Segment",
    "driver",
    "gpu",
    "gpu_named",
    "in_use",
    "owner_of",
    "trim",
    "uuids",
    "view",
]
