"""Refuses a `model.py` that has no state dict and does not load its own weights."""

import zlib
from collections.abc import Callable
from pathlib import Path

import torch

from despina.backend import InvalidArgument


def build_trained(build: Callable[[], torch.nn.Module], weights: Path) -> torch.nn.Module:
    """A parameter that two constructions give different values still has its random initial ones."""
    module = build()
    first = _checksums(module)
    if not first:
        return module
    del module  # Two copies may not fit in memory.
    module = build()
    for name, checksum in _checksums(module).items():
        if checksum is None or checksum != first.get(name):
            raise InvalidArgument(
                f"{weights} does not exist, and parameter '{name}' of {type(module).__name__} has random values; write "
                "the trained ones there with torch.save(module.state_dict(), ...), or load them in __init__. If they "
                "are meant to be random, call torch.manual_seed in __init__"
            )
    return module


def _checksums(module: torch.nn.Module) -> dict[str, int | None]:
    """None for a lazy parameter, which the first request would fill at random."""
    checksums: dict[str, int | None] = {}
    for name, parameter in module.named_parameters():
        if isinstance(parameter, torch.nn.UninitializedParameter):
            checksums[name] = None
        elif type(parameter) is torch.nn.Parameter and not (parameter.is_meta or parameter.is_quantized):
            values = parameter.detach().cpu().to_dense().contiguous().flatten()
            checksums[name] = zlib.crc32(values.view(torch.uint8).numpy().data) if values.numel() else 0
    return checksums
