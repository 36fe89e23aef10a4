"""Runs PyTorch on the stream of a `GpuPipeline`, and passes tensors between the two."""

import contextlib
from collections.abc import Iterator

import torch
from torch.utils.dlpack import from_dlpack

from despina.backend import CudaTensor, numpy_dtype
from despina.backend.cuda import GpuPipeline, capture_lock
from despina_pytorch.tensors import DATATYPES


class Lane:
    """The pipeline's stream as PyTorch sees it."""

    def __init__(self, pipeline: GpuPipeline, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.ExternalStream(pipeline.stream.handle, device)  # type: ignore[no-untyped-call]
        # The weights were copied on the default stream. Waiting for the whole GPU would break a capture elsewhere.
        torch.cuda.default_stream(device).synchronize()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def lend(self, result: torch.Tensor) -> CudaTensor:
        """A result, for the pipeline to read. Call it inside `current`."""
        result = result.detach().to(self._device).resolve_neg().contiguous()
        dtype = numpy_dtype(DATATYPES[result.dtype])
        return CudaTensor(result.data_ptr(), result.shape, dtype, self._device.index, result)


def borrow(tensor: CudaTensor) -> torch.Tensor:
    """A view of an input, which a later batch will overwrite."""
    return from_dlpack(tensor)


def free_cached_memory() -> None:
    """Give it back to the driver. That waits for the whole GPU."""
    with capture_lock:
        torch.cuda.empty_cache()
