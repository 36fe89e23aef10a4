"""From a model's output tensors to plain values, one answer for each row."""

import base64
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson

from despina.backend import BFLOAT16, Array
from despina.plugins.errors import Error, InvalidArgument, quote
from despina.plugins.json_values import parse
from despina.plugins.tensors import from_bfloat16, show_shape
from despina_predict.model import Model, Slot, Tensors

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class Style(NamedTuple):
    """What a request may choose about its answer."""

    v1: bool = False
    """As TensorFlow Serving: scores without labels, files as `b64`, and no name for an only output."""
    top: int | None = None
    """How many of the best labels to give. 0 gives the scores alone, in the model's order."""
    files: tuple[str, ...] = ()
    """BYTES outputs to give as files."""
    outputs: tuple[str, ...] = ()
    nan_as_text: bool = False
    """Whether NaN and the infinities are written as the strings that inputs take, and not as null."""


def to_json(document: Any) -> bytes:
    """Strict JSON, in which NaN and the infinities are null."""
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def data_url(data: bytes, slot: Slot) -> str:
    return f"data:{slot.plain.get('media_type', 'application/octet-stream')};base64,{base64.b64encode(data).decode()}"


def with_row_axis(array: Array, slot: Slot, rows: int) -> Array:
    """The output of a request with that many rows, in a dtype that numpy knows, and with no axis for a scalar."""
    if array.dtype == BFLOAT16:
        array = from_bfloat16(array)
    if not slot.batched:
        array = array[np.newaxis]
    if array.shape[:1] != (rows,) or (slot.is_scalar and array.size != rows):
        raise Error(f"output {slot} has shape {show_shape(array.shape)} for a request of {rows} rows")
    return array.reshape(rows) if slot.is_scalar else array


def has_labels(slot: Slot) -> bool:
    return bool(slot.labels) and slot.datatype not in ("BYTES", "BOOL")


def labels_span_row(slot: Slot) -> bool:
    """Whether the labels are for all of a row's values, and not for each list along its last axis."""
    return len(slot.dims) <= 1 or slot.dims[-1] not in (-1, len(slot.labels))


def best_first(scores: Array) -> Array:
    """Indices along the last axis. NaN comes last, and of equal scores the first comes first."""
    return np.argsort(-scores if scores.dtype.kind == "f" else ~scores, axis=-1, kind="stable")


def document_of(data: bytes, slot: Slot) -> Any:
    """An element of a `json` output. Its own text is kept if that can be, since parsing rounds long integers."""
    try:
        orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            return parse(data)
        except InvalidArgument:
            raise Error(f"output {quote(slot.name)} should hold JSON, but holds {quote(data)}") from None
    # In JSON a line can end only between values, and an event must be one line.
    return orjson.Fragment(data.translate(None, b"\r\n"))


def _write_value(slot: Slot, style: Style, streams: bool) -> Callable[[bytes], Any]:
    if slot.encoding == "file" or slot.name in style.files or (style.v1 and slot.name.endswith("_bytes")):
        if style.v1:
            return lambda data: {"b64": base64.b64encode(data).decode()}
        return lambda data: data_url(data, slot)
    if slot.encoding == "json":
        return lambda data: document_of(data, slot)

    def text(data: bytes) -> str:
        try:
            # A stream may cut a character in two, which must not end it.
            return data.decode(errors="replace" if streams else "strict")
        except UnicodeDecodeError:
            name = quote(slot.name)
            raise InvalidArgument(f"output {name} holds bytes that are not UTF-8; add ?files={slot.name}") from None

    return text


def _nested(convert: Callable[[Any], Any], values: list[Any], depth: int) -> list[Any]:
    if depth == 1:
        return list(map(convert, values))
    return [_nested(convert, each, depth - 1) for each in values]


def _numbers(array: Array) -> list[Any]:
    # Left in numpy, FP32 is written with the fewest digits that give the same value: 0.1, not 0.10000000149011612.
    if array.dtype.char in "fe" and array.size:
        array = np.ascontiguousarray(array)
        return [array[0]] if len(array) == 1 else list(array)
    values: list[Any] = array.tolist()
    return values


def _numbers_or_text(array: Array) -> list[Any]:
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return _numbers(array)
    if array.ndim > 1:
        return list(map(_numbers_or_text, array))
    return [value if math.isfinite(value) else _NOT_FINITE[str(value)] for value in _numbers(array)]


def _writer(slot: Slot, style: Style, streams: bool) -> Callable[[Array], list[Any]]:
    """A function from an output, as `with_row_axis` gives it, to its value in each row."""
    if slot.datatype == "BYTES":
        write = _write_value(slot, style, streams)
        return lambda array: _nested(write, array.tolist(), array.ndim)
    numbers = _numbers_or_text if style.nan_as_text else _numbers
    if not has_labels(slot) or style.top == 0 or (style.v1 and style.top is None):
        return numbers
    labels, spans_row = slot.labels, labels_span_row(slot)

    def ranked(scores: Array) -> list[Any]:
        if scores.ndim > 1:
            return list(map(ranked, scores))
        order = best_first(scores)[: style.top]
        return [
            {"label": labels[index] if index < len(labels) else str(index), "score": score}
            for index, score in zip(order.tolist(), numbers(scores[order]), strict=True)
        ]

    return lambda array: ranked(array.reshape(len(array), array[0].size) if spans_row else array)


class AnswerWriter:
    """Makes the answers of one model in one style."""

    def __init__(self, model: Model, style: Style) -> None:
        for name in (*style.outputs, *style.files):
            if name not in model.outputs:
                raise InvalidArgument(f"the model has no output {quote(name)}; it has {', '.join(model.outputs)}")
        slots = [model.outputs[name] for name in dict.fromkeys(style.outputs or model.outputs)]
        self._outputs = [(slot.name, slot, _writer(slot, style, model.decoupled)) for slot in slots]
        self._plain_numbers = {
            name: slot.dtype
            for name, slot, write in self._outputs
            if write is _numbers and slot.is_scalar and slot.datatype not in ("BF16", "FP16", "FP32")
        }
        """The dtype of each output that is one number in a row, and that Python's own number writes correctly."""
        self.names = [slot.name for slot in slots]
        self.bare = ""
        """The output whose value is itself the answer, if there is one."""
        if not style.outputs and model.plain.get("answer") in model.outputs:
            self.bare = model.plain["answer"]
        elif style.v1 and len(slots) == 1:
            self.bare = slots[0].name
        self.has_text = any(slot.datatype == "BYTES" for slot in slots)

    def write(self, outputs: Tensors, rows: int) -> list[Any]:
        """An output that the model left out is null."""
        answers: list[dict[str, Any]] = [{}] if rows == 1 else [{} for _ in range(rows)]
        for name, slot, write in self._outputs:
            array = outputs.get(name)
            if array is None:
                values = [None] * rows
            elif rows == 1 and array.size == 1 and array.dtype is self._plain_numbers.get(name):
                values = [array.item()]
            else:
                values = write(with_row_axis(array, slot, rows))
            if name == self.bare:
                return values
            if rows == 1:
                answers[0][name] = values[0]
            else:
                for answer, value in zip(answers, values, strict=True):
                    answer[name] = value
        return answers
