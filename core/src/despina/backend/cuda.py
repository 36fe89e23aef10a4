"""The CUDA driver, GPU memory and streams, for backends and plugins that use a GPU. A worker may import it.

The driver is loaded at its first use.
"""

from despina.backend.cuda_graphs import GraphSpec, graph_specs, in_own_process, wants_graphs
from despina.backend.gpu_pipeline import GPU_FIELDS, GpuPipeline, warn_of_idle_settings
from despina.base.cuda.device import CudaDevice, gpu, gpu_named, in_use, trim, uuids
from despina.base.cuda.libcuda import STREAM_NON_BLOCKING, DriverError, IpcHandle, capture_lock, driver
from despina.base.cuda.pool import Lease, Segment
from despina.base.cuda.streams import DeviceBuffer, Event, PinnedBuffer, Stream
from despina.base.cuda.tensor import owner_of, view

__all__ = [
    "GPU_FIELDS",
    "STREAM_NON_BLOCKING",
    "CudaDevice",
    "DeviceBuffer",
    "DriverError",
    "Event",
    "GpuPipeline",
    "GraphSpec",
    "IpcHandle",
    "Lease",
    "PinnedBuffer",
    "Segment",
    "Stream",
    "capture_lock",
    "driver",
    "gpu",
    "gpu_named",
    "graph_specs",
    "in_own_process",
    "in_use",
    "owner_of",
    "trim",
    "uuids",
    "view",
    "wants_graphs",
    "warn_of_idle_settings",
]
