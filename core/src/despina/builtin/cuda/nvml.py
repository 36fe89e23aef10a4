"""Finds NVIDIA GPUs and reads their metrics through NVML, which takes no GPU memory."""

import ctypes
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from despina.backend.cuda import uuids
from despina.plugins.engine import Gpu, Sample
from despina.plugins.errors import Error

_log = logging.getLogger("despina")


@dataclass(frozen=True)
class NvidiaGpu(Gpu):
    energy_at_start: int = field(default=0, compare=False, repr=False)
    """Millijoules. The driver counts from its own start, and the metric from the server's."""


@functools.cache
def discover_gpus() -> tuple[NvidiaGpu, ...]:
    """The GPUs that CUDA shows to this process, in its order."""
    try:
        # Failing here costs microseconds, where importing pynvml costs milliseconds.
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ()
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        found = _visible(nvml)
    except nvml.NVMLError_DriverNotLoaded:
        return ()
    except (nvml.NVMLError, Error) as error:
        _log.warning("no GPU will be used, because they could not be listed: %s", error)
        return ()
    return tuple(replace(gpu, index=index) for index, gpu in enumerate(found))


def _visible(nvml: Any) -> list[NvidiaGpu]:
    boards: dict[str, NvidiaGpu] = {}
    slices: list[NvidiaGpu] = []
    partitioned = False
    count = nvml.nvmlDeviceGetCount()
    for position in range(count):
        try:
            board = nvml.nvmlDeviceGetHandleByIndex(position)
            boards[nvml.nvmlDeviceGetPciInfo(board).busId] = _describe(nvml, board, board)
        except nvml.NVMLError as error:
            _log.warning("GPU %d of nvidia-smi cannot be used: %s", position, error)
            continue
        if _optional(nvml, nvml.nvmlDeviceGetMigMode, board, [0])[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            partitioned = True
            slices += [_describe(nvml, handle, board) for handle in _slices(nvml, board)]
    by_bus = [boards[bus] for bus in sorted(boards)]
    ranked = len({gpu.name for gpu in by_bus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if by_bus and (ranked or partitioned or len(by_bus) < count):
        return _ask_cuda(by_bus + slices)
    return _select(by_bus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _describe(nvml: Any, handle: Any, board: Any) -> NvidiaGpu:
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(board)
    energy = _optional(nvml, nvml.nvmlDeviceGetTotalEnergyConsumption, handle, 0)
    return NvidiaGpu(-1, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), f"{major}.{minor}", energy)


def _slices(nvml: Any, board: Any) -> Iterator[Any]:
    for position in range(nvml.nvmlDeviceGetMaxMigDeviceCount(board)):
        try:
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(board, position)
        except (nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
            continue


def _optional(nvml: Any, read: Callable[[Any], Any], handle: Any, default: Any = None) -> Any:
    try:
        return read(handle)
    except nvml.NVMLError:
        return default


def _select(gpus: list[NvidiaGpu], selection: str | None) -> list[NvidiaGpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: the list ends at an entry that names no one GPU; a repeat voids it."""
    if selection is None:
        return gpus
    chosen: list[NvidiaGpu] = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _ask_cuda(gpus: list[NvidiaGpu]) -> list[NvidiaGpu]:
    """Only the driver knows how it ranks unlike GPUs and which MIG devices it shows.

    This is not the usual way because, once it is asked, a forked child of this process cannot use CUDA.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    by_uuid = {gpu.uuid.partition("-")[2]: gpu for gpu in gpus}
    ordered = []
    for ordinal, name in enumerate(uuids()):
        if name not in by_uuid:
            raise Error(f"CUDA device {ordinal} has UUID {name}, which NVML does not list")
        ordered.append(by_uuid[name])
    return ordered


def memory_in_use(gpu: Gpu) -> float:
    """The share of its memory that all processes have taken. Call this off the event loop."""
    import pynvml as nvml

    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
    except nvml.NVMLError as error:
        raise Error(f"the memory in use on GPU {gpu.index} cannot be read: {error}") from None
    return float(memory.used / memory.total)


_METRICS = (
    ("nv_gpu_utilization", "gauge", "Share of the last sample period in which the GPU ran a kernel, from 0 to 1"),
    ("nv_gpu_memory_total_bytes", "gauge", "GPU memory in all, in bytes"),
    ("nv_gpu_memory_used_bytes", "gauge", "GPU memory in use, in bytes"),
    ("nv_gpu_power_usage", "gauge", "GPU power draw, in watts"),
    ("nv_gpu_power_limit", "gauge", "GPU power limit, in watts"),
    ("nv_energy_consumption", "counter", "GPU energy used since the server started, in joules"),
)


def gpu_metrics(gpus: Iterable[NvidiaGpu]) -> list[Sample]:
    """Grouped by name, and without what a device cannot report.

    NVML can take milliseconds a GPU, so call this off the event loop.
    """
    readings = [(gpu, _read(gpu)) for gpu in gpus]
    return [
        Sample(*metric, value, {"gpu_uuid": gpu.uuid})
        for position, metric in enumerate(_METRICS)
        for gpu, values in readings
        if (value := values[position]) is not None
    ]


def _read(gpu: NvidiaGpu) -> list[float | None]:
    """One value for each of `_METRICS`."""
    import pynvml as nvml

    handle = _optional(nvml, nvml.nvmlDeviceGetHandleByUUID, gpu.uuid)
    if handle is None:
        return [None] * len(_METRICS)
    memory = _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    readers: list[Callable[[Any], float | None]] = [
        lambda handle: nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
        lambda handle: None if memory is None else memory.total,
        lambda handle: None if memory is None else memory.used,
        lambda handle: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
        lambda handle: nvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
        lambda handle: (nvml.nvmlDeviceGetTotalEnergyConsumption(handle) - gpu.energy_at_start) / 1000,
    ]
    return [_optional(nvml, read, handle) for read in readers]
