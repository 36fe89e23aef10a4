"""Made-up inputs, the same on every run."""

import math
import string

import numpy as np

from despina.backend import Array
from despina.plugins.errors import InvalidArgument
from despina.plugins.tensors import bytes_array
from despina_predict.model import Model, Slot, Tensors
from despina_predict.values import typed
from despina_tools.inputs.files import BINARY_LIMIT, MIB
from despina_tools.inputs.values import Reading, dims_of

_LETTERS = np.array(list(string.ascii_lowercase + " " * 5))
_TEXT_LENGTH = 32


def generate(model: Model, reading: Reading, count: int, *, zero: bool = False, free_size: int = 0) -> list[Tensors]:
    """Requests of one row. `free_size` stands in for variable sizes, which otherwise need `--shape`."""
    random, shapes = np.random.default_rng(0), {}
    for slot in model.inputs.values():
        if slot.optional and slot.name not in reading.shapes:
            continue
        dims = dims_of(slot, reading)
        if -1 in dims and not free_size:
            example = ",".join("16" if size == -1 else str(size) for size in dims)
            raise InvalidArgument(
                f"input {slot} has a variable size; give it, as --shape {slot.name}:{example}, or use --input-data"
            )
        shapes[slot] = (1,) * slot.batched + tuple(free_size if size == -1 else size for size in dims)
    size = sum(math.prod(shape) * (_TEXT_LENGTH if slot.datatype == "BYTES" else 8) for slot, shape in shapes.items())
    if size * count > 2 * BINARY_LIMIT:
        raise InvalidArgument(f"making up these inputs would take more than {2 * BINARY_LIMIT // MIB} MiB")
    return [{slot.name: _tensor(slot, shape, random, zero) for slot, shape in shapes.items()} for _ in range(count)]


def _tensor(slot: Slot, shape: tuple[int, ...], random: np.random.Generator, zero: bool) -> Array:
    if slot.datatype == "BYTES":
        length = 0 if zero else _TEXT_LENGTH
        return bytes_array(["".join(random.choice(_LETTERS, length)).encode() for _ in range(math.prod(shape))], shape)
    if zero:
        return np.zeros(shape, slot.dtype)
    if slot.dtype.kind in "iub":
        # Wider integers are usually indices or masks, and other values could be out of range.
        return np.asarray(random.integers(256 if slot.datatype == "UINT8" else 2, size=shape)).astype(slot.dtype)
    return typed(np.asarray(random.random(shape)), slot)
