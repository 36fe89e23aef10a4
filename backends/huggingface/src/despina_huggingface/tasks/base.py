"""What every task is, and how it reads a request."""

import abc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from despina.backend import Array, InvalidArgument, quote, suggest
from despina_huggingface.batching import Item

Tensors = Mapping[str, Array]

MAX_TEXT_BYTES = 1_000_000
MAX_REQUEST_BYTES = 16_000_000

UNFINISHED = object()
"""In place of a result: the item is long, and is to run again once others have had their turns."""


@dataclass(frozen=True, slots=True)
class Work:
    rows: int
    items: list[Item]
    """At least one."""
    finish: Callable[[], dict[str, Array]]
    """Makes the outputs, once every item has its result."""


class Task(abc.ABC):
    """A loaded model. Any number of threads may call its methods at once."""

    reads_text: ClassVar[bool] = True
    runtime = "pytorch"
    can_batch = True
    """False if a row's result was found to depend on its neighbours or on padding."""

    @abc.abstractmethod
    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        """Check a request and tokenize it."""

    @abc.abstractmethod
    def run(self, items: Sequence[Item]) -> list[Any]:
        """The result of each item of a batch, or `UNFINISHED`."""

    def properties(self) -> dict[str, Any]:
        """Facts for the model's metadata."""
        return {}


def read_parameters(given: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """A request's parameters over their defaults. A type in place of a default stands for None, and a tuple lists the
    choices, of which the first is the default."""
    values = {
        name: None if isinstance(default, type) else default[0] if isinstance(default, tuple) else default
        for name, default in defaults.items()
    }
    for name, value in given.items():
        if name not in defaults:
            hint = suggest(name, defaults) or f"; this model takes {', '.join(defaults) or 'none'}"
            raise InvalidArgument(f"unknown parameter {quote(name)}{hint}")
        default = defaults[name]
        kind = default if isinstance(default, type) else type(default)
        if kind is tuple:
            valid, wanted = value in default, f"one of {', '.join(default)}"
        elif kind is int:
            valid, wanted = type(value) is int and value > 0, "a whole number, 1 or more"
        elif kind is float:
            valid, wanted = type(value) in (int, float), "a number"
        else:
            valid, wanted = type(value) is kind, "true or false" if kind is bool else "text"
        if not valid:
            raise InvalidArgument(f"parameter '{name}' is {quote(value)} but must be {wanted}")
        if isinstance(value, str) and len(value) > 10_000:
            raise InvalidArgument(f"parameter '{name}' has {len(value):,} characters, and the limit is 10,000")
        values[name] = value
    return values


def in_row(error: Exception, row: int, rows: int) -> Exception:
    return error if rows == 1 else InvalidArgument(f"row {row}: {error}")


def count_rows(inputs: Tensors) -> int:
    """The server has checked this already, unless the config turns batching off."""
    counts = {len(tensor) for tensor in inputs.values()}
    if len(counts) != 1 or 0 in counts:
        raise InvalidArgument("every input must have the same number of rows, and at least one")
    return counts.pop()


def text_bytes(inputs: Tensors) -> int:
    return sum(sum(map(len, tensor.flat)) for tensor in inputs.values())


def check_total(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise InvalidArgument(f"the request has {size:,} bytes of text to read, and the limit is {MAX_REQUEST_BYTES:,}")


def read_texts(inputs: Tensors, name: str) -> list[str]:
    """Every element of one input."""
    rows, texts = count_rows(inputs), []
    check_total(text_bytes(inputs))
    for index, value in enumerate(inputs[name].flat):
        try:
            if len(value) <= MAX_TEXT_BYTES:
                texts.append(str(value, "utf-8"))
                continue
            fault = f"has {len(value):,} bytes, and the limit is {MAX_TEXT_BYTES:,}"
        except UnicodeDecodeError:
            fault = "is not UTF-8 text"
        raise in_row(InvalidArgument(f"input '{name}' {fault}"), index * rows // inputs[name].size, rows)
    return texts


def check_lengths(lengths: Sequence[int], limit: int, truncate: bool) -> None:
    """Refuse a row that is too long for the model, unless it may be cut."""
    for row, length in enumerate(lengths):
        if length > limit and not truncate:
            message = (
                f"the text has {length} tokens, and the model reads at most {limit}; "
                "shorten it, or set the parameter 'truncate' to true"
            )
            raise in_row(InvalidArgument(message), row, len(lengths))


def column(values: Sequence[Any], dtype: Any) -> Array:
    return np.array(values, dtype).reshape(len(values), 1)


def text_column(texts: Sequence[str]) -> Array:
    return column([text.encode() for text in texts], object)


def json_column(documents: Sequence[Any]) -> Array:
    return text_column([json.dumps(document, ensure_ascii=False, separators=(",", ":")) for document in documents])


def usage(tokens: Sequence[int], truncated: Sequence[bool]) -> dict[str, Array]:
    return {"tokens": column(tokens, np.int32), "truncated": column(truncated, np.bool_)}


def shortest(value: Any) -> float:
    """A score with no more digits than FP32 has."""
    return float(str(np.float32(value)))
