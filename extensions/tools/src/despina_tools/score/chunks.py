"""A run of rows, as it passes from a reader through the model to a writer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from despina_predict.model import Model

MOST_ROWS = 16384
MOST_BYTES = 16 << 20
_MOST_TENSOR_BYTES = 64 << 20
_USUAL_SIZE = 256  # Of an axis that varies.

JSON_TEXT = {b"despina": b"json"}
"""The metadata of a column of strings, each of which is a JSON value."""


def rows_in_chunk(model: Model) -> int:
    """Fewer if a row's tensors are large, as an image's or an embedding's are."""
    size = sum(
        slot.dtype.itemsize * math.prod(_USUAL_SIZE if each == -1 else each for each in slot.dims)
        for slot in (*model.inputs.values(), *model.outputs.values())
    )
    return max(1, min(MOST_ROWS, _MOST_TENSOR_BYTES // max(size, 1)))


def is_json(column: pa.Field) -> bool:
    return bool(column.metadata == JSON_TEXT)


@dataclass
class Chunk:
    rows: pa.RecordBatch
    places: Sequence[int | str]
    """Each row's line, number or file."""
    progress: int
    """How much of its source's `total` has been read."""
    faults: dict[int, str] = field(default_factory=dict)
    """By row, why it has no result."""
    absent: dict[int, set[str]] = field(default_factory=dict)
    """By row, the keys that other lines of JSON have and this one lacks."""
    lines: list[bytes | None] | None = None
    """For JSON Lines, each object as it was written."""


@dataclass
class Source:
    schema: pa.Schema
    chunks: Iterator[Chunk]
    total: int
    unit: str
    """Of `total`: `B`, `row` or `file`."""
    place: str
    """What a row's place is called: `line`, `row` or `file`."""
    has_header: bool = True
    delimiter: str = ""
    """A CSV file's. Its cells are text, whatever they hold."""
    needs_bom: bool = False
    """Whether it was saved by a program that would not take a result without one for UTF-8."""
