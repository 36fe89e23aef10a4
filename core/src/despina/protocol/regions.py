"""Tensors that live in a client's shared memory. Only the engine touches that, so a request just says where."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from despina.base.errors import InvalidArgument, quote
from despina.base.parameters import count

REGION = "shared_memory_region"
_SIZE, _OFFSET = "shared_memory_byte_size", "shared_memory_offset"

Span = tuple[str, int, int]
"""A region's name, and an offset and a size within it."""


class Placement(NamedTuple):
    inputs: dict[str, tuple[str, tuple[int, ...], Span]]
    """Each tensor's datatype, shape and place."""
    outputs: dict[str, Span]


def read_span(tensor: str, parameters: Mapping[str, Any]) -> Span | None:
    if REGION not in parameters:
        for key in (_SIZE, _OFFSET):
            if key in parameters:
                raise InvalidArgument(f"{quote(tensor)} has '{key}' but no '{REGION}'")
        return None
    if not isinstance(parameters[REGION], str) or _SIZE not in parameters:
        raise InvalidArgument(f"{quote(tensor)} needs a region's name in '{REGION}', and a '{_SIZE}'")
    return parameters[REGION], count(_OFFSET, parameters.get(_OFFSET, 0)), count(_SIZE, parameters[_SIZE])
