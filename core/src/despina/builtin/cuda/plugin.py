"""The flags and hooks of the CUDA plugin."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from despina.builtin.cuda.exporter import IPC, CudaIpcExporter
from despina.builtin.cuda.fallback import FALLBACKS
from despina.builtin.cuda.load_limit import LoadLimit
from despina.builtin.cuda.nvml import NvidiaGpu, discover_gpus, gpu_metrics
from despina.plugins import hookimpl
from despina.plugins.engine import Engine, Gpu, ModelVersion, Sample
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.settings import Options, setting

log = logging.getLogger("despina")

_SHARED = ("despina_cuda_ipc_tensors_total", "counter", "Device tensors that passed to or from a worker by IPC")
_COPIED = ("despina_cuda_ipc_fallbacks_total", "counter", "Device tensors that went through host memory instead")
_EARLY = ("despina_cuda_early_steps_total", "counter", "Ensemble steps that were queued before their inputs were done")


@dataclass(frozen=True)
class CudaSettings:
    """GPUs"""

    allow_gpu_metrics: bool = setting(True, "report each GPU's use, memory and power")
    cuda_memory_pool_byte_size: tuple[str, ...] = setting(
        (),
        "how much of a GPU may hold tensors between processes, 1 GiB unless set; 0 sends them through host memory",
        value="GPU:BYTES",
    )
    min_supported_compute_capability: float = setting(0.0, "leave out the GPUs whose compute capability is lower")
    model_load_gpu_limit: tuple[str, ...] = setting(
        (), "refuse a load after which more than this share of a GPU's memory is in use", value="GPU:FRACTION"
    )

    def __post_init__(self) -> None:
        self.pool_limits()
        self.load_limits()

    def load_limits(self) -> dict[int, float]:
        limits = {}
        for item in self.model_load_gpu_limit:
            match = re.fullmatch(r"([0-9]+):([0-9]+\.?[0-9]*|\.[0-9]+)", item)
            if match is None or float(match[2]) > 1:
                raise InvalidArgument(f"--model-load-gpu-limit is {quote(item)} but takes GPU:FRACTION, from 0 to 1")
            limits[int(match[1])] = float(match[2])
        return limits

    def pool_limits(self) -> dict[int, int]:
        pools = {}
        for item in self.cuda_memory_pool_byte_size:
            gpu, _, size = item.partition(":")
            if not (gpu.isdecimal() and size.isdecimal()):
                raise InvalidArgument(f"--cuda-memory-pool-byte-size is {quote(item)} but takes GPU:BYTES")
            pools[int(gpu)] = int(size)
        return pools


@hookimpl
def despina_settings() -> list[type]:
    return [CudaSettings]


@hookimpl
def despina_gpus() -> Sequence[Gpu]:
    return discover_gpus()


@hookimpl
def despina_configure(engine: Engine, options: Options) -> object:
    settings = options[CudaSettings]
    for gpu in list(engine.gpus):
        if isinstance(gpu, NvidiaGpu) and float(gpu.compute_capability) < settings.min_supported_compute_capability:
            message = "GPU %d, %s, is not used: its compute capability, %s, is below --min-supported-compute-capability"
            log.warning(message, gpu.index, gpu.name, gpu.compute_capability)
            engine.gpus.remove(gpu)
    return Cuda(engine, settings)


class Cuda:
    """One server's state: the limits of its pools, and the latest reading of its GPUs."""

    def __init__(self, engine: Engine, settings: CudaSettings) -> None:
        self._models = engine.registry
        self._limits = settings.pool_limits()
        self._watched = [gpu for gpu in engine.gpus if isinstance(gpu, NvidiaGpu) and settings.allow_gpu_metrics]
        self._samples: list[Sample] = []
        self._read_at = -math.inf
        shares = settings.load_limits()
        self._load_limits = {gpu: shares.pop(gpu.index) for gpu in engine.gpus if gpu.index in shares}
        for index in shares:
            log.warning("--model-load-gpu-limit names GPU %d, which this server does not use", index)

    @hookimpl
    def despina_load(self) -> LoadLimit | None:
        return LoadLimit(self._load_limits) if self._load_limits else None

    @hookimpl
    def despina_device_exporter(self, instance: str, count: Callable[[str], None]) -> CudaIpcExporter:
        return CudaIpcExporter(instance, self._limits, count)

    @hookimpl
    async def despina_metrics(self, max_age: float) -> list[Sample]:
        if self._watched and time.monotonic() - self._read_at >= max_age:
            self._samples = await asyncio.to_thread(gpu_metrics, self._watched)
            self._read_at = time.monotonic()
        return [*self._samples, *(sample for model in self._models for sample in _crossings(model))]


def _crossings(model: ModelVersion) -> Iterator[Sample]:
    crossings = model.statistics.crossings
    if crossings or any(group["kind"] == "KIND_GPU" for group in model.config["instance_group"]):
        yield Sample(*_SHARED, crossings[IPC], model.metric_labels)
        yield Sample(*_EARLY, model.statistics.early_steps, model.metric_labels)
        for reason in FALLBACKS:
            yield Sample(*_COPIED, crossings[reason], {**model.metric_labels, "reason": reason})
