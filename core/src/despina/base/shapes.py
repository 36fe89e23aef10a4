"""What a config's `dims` and `reshape` mean for a tensor's shape. A dimension of -1 stands for any size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from despina.base.errors import Error

Shape = tuple[int, ...]


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    return len(shape) == len(pattern) and all(want in (-1, size) for size, want in zip(shape, pattern, strict=True))


def compatible(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether some shape fits both patterns."""
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))


def client_shape(entry: Mapping[str, Any], batched: bool) -> Shape:
    """The pattern that clients see for an input or output of a config."""
    return (-1, *entry["dims"]) if batched else tuple(entry["dims"])


def model_shape(entry: Mapping[str, Any], batched: bool) -> Shape:
    """The pattern that the model sees, after any `reshape`."""
    dims = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"]
    return (-1, *dims) if batched else tuple(dims)


def convert(shape: Sequence[int], source: Sequence[int], target: Sequence[int]) -> Shape:
    """Carry a shape that fits `source` over to `target`: variable sizes keep their order."""
    variable = iter([size for size, want in zip(shape, source, strict=True) if want == -1])
    return tuple(next(variable) if want == -1 else want for want in target)


def output_shape(entry: Mapping[str, Any], batched: bool, shape: Sequence[int]) -> Shape:
    """The shape that a client gets for an output that has a `reshape`, given the shape that the model returned.

    As on Triton, any shape will do that has its variable sizes in the configured places and the right number of
    elements. A scalar has no batch dimension, and gains none.
    """
    batched = batched and len(shape) > 0
    source, target = model_shape(entry, batched), client_shape(entry, batched)
    if -1 not in source[len(shape) :]:
        variable = iter([size for size, want in zip(shape, source, strict=False) if want == -1])
        converted = tuple(next(variable) if want == -1 else want for want in target)
        if math.prod(converted) == math.prod(shape):
            return converted
    if fits(shape, target):
        return tuple(shape)
    raise Error(
        f"output tensor shape does not match size of output for '{entry['name']}': the model returned {list(shape)}, "
        f"and its config's reshape expects {list(source)}"
    )
