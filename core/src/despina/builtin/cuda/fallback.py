"""Why a device tensor may have to go through host memory. Both the server and its workers import this."""

from despina.backend import Error
from despina.backend.cuda import CudaDevice, DriverError, gpu_named

FALLBACKS = {
    "driver": "the driver refused to share the memory",
    "layout": "it is not row-major in CUDA memory",
    "pool": "the GPU's pool has no room; see --cuda-memory-pool-byte-size",
    "visibility": "the two processes do not both see its GPU",
}


class Fallback(Exception):
    """Its arguments are a key of `FALLBACKS`, and the details."""

    def __init__(self, reason: str, detail: object = "") -> None:
        super().__init__(reason, str(detail))


def reach(uuid: str) -> CudaDevice:
    """The GPU that the other process has named."""
    try:
        return gpu_named(uuid)
    except Error as error:
        raise Fallback("driver" if isinstance(error, DriverError) else "visibility", error) from None
