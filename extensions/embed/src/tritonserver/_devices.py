"""The ways in which a program may name a device."""

import re

from despina_embed.enums import DLDeviceType, MemoryType
from tritonserver._errors import InvalidArgumentError

Device = MemoryType | tuple[MemoryType | DLDeviceType, int] | str

_MEMORY_TYPES = {
    DLDeviceType.kDLCPU: MemoryType.CPU,
    DLDeviceType.kDLCUDAHost: MemoryType.CPU_PINNED,
    DLDeviceType.kDLCUDA: MemoryType.GPU,
}


def memory_type_of(dlpack_device: int) -> MemoryType:
    for device, memory_type in _MEMORY_TYPES.items():
        if device == dlpack_device:
            return memory_type
    raise InvalidArgumentError(f"DLPack device type {int(dlpack_device)} is not supported; use the CPU or CUDA")


def parse_device(device: Device) -> tuple[MemoryType, int]:
    match device:
        case MemoryType():
            return device, 0
        case (MemoryType() as kind, int(index)):
            return kind, index
        case (DLDeviceType() as kind, int(index)):
            return memory_type_of(kind), index
        case str() if named := re.fullmatch(r"(CPU|CPU_PINNED|GPU)(?::([0-9]+))?", device.upper()):
            return MemoryType[named[1]], int(named[2] or 0)
    raise InvalidArgumentError(
        f"{device!r} is not a device; give a MemoryType, a pair of one and an id, 'cpu', 'cpu_pinned', 'gpu' or 'gpu:1'"
    )
