"""From a model's outputs to columns. Their names and types depend only on the model."""

import base64
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from despina.backend import Array
from despina.plugins.errors import Error, InvalidArgument, quote
from despina_predict.answers import best_first, document_of, has_labels, labels_span_row, to_json
from despina_predict.model import Slot
from despina_tools.score.chunks import JSON_TEXT

MOST_LABEL_COLUMNS = 32


class OutputColumns:
    """The columns of one output: its value or, with labels, the best one, its score, and each label's score."""

    def __init__(self, slot: Slot, prefix: str) -> None:
        self.slot = slot
        name = prefix + slot.name
        self._is_ranked = has_labels(slot) and (labels_span_row(slot) or all(size == 1 for size in slot.dims[:-1]))
        self._labels = pa.array(slot.labels, pa.string())
        if slot.datatype == "BYTES":
            element = pa.binary() if slot.encoding == "file" else pa.string()
        else:
            element = pa.float32() if slot.datatype in ("FP16", "BF16") else pa.from_numpy_dtype(slot.dtype)
        self._element = element
        if self._is_ranked:
            self.fields = [pa.field(f"{name}.label", pa.string()), pa.field(f"{name}.score", element)]
            if len(slot.labels) == len(set(slot.labels)) <= MOST_LABEL_COLUMNS:
                self.fields += [pa.field(f"{name}[{label}]", element) for label in slot.labels]
        elif slot.encoding == "json":
            self.fields = [pa.field(name, pa.string(), metadata=JSON_TEXT)]
        else:
            if not slot.is_scalar:
                for _ in slot.dims:
                    element = pa.list_(element)
            self.fields = [pa.field(name, element)]

    def columns(self, array: Array) -> list[pa.Array]:
        """`array` is as `with_row_axis` gives it. Raises if a value does not suit its column."""
        if array.dtype == np.float16:
            array = array.astype(np.float32)
        if self._is_ranked:
            return self._ranked(array.reshape(len(array), array[0].size))
        if self.slot.encoding == "json":
            documents = np.frompyfunc(lambda data: document_of(data, self.slot), 1, 1)(array).tolist()
            return [pa.array([to_json(each).decode() for each in documents], pa.string())]
        try:
            column = pa.array(array.ravel(), self._element)
        except pa.ArrowInvalid:
            raise InvalidArgument(f"output {quote(self.slot.name)} holds bytes that are not UTF-8") from None
        for axis in range(array.ndim - 1, 0, -1):
            offsets = np.arange(np.prod(array.shape[:axis]) + 1, dtype=np.int32) * np.int32(array.shape[axis])
            column = pa.ListArray.from_arrays(offsets, column)
        return [column]

    def _ranked(self, scores: Array) -> list[pa.Array]:
        if scores.shape[1] != len(self._labels):
            raise Error(f"output {quote(self.slot.name)} has {scores.shape[1]} scores for {len(self._labels)} labels")
        has_nan = scores.dtype.kind == "f" and np.isnan(scores).any()
        best = best_first(scores)[:, 0] if has_nan else scores.argmax(axis=1)
        top = scores[np.arange(len(scores)), best]
        labels = self._labels.take(pa.array(best, mask=np.isnan(top) if has_nan else None))
        return [labels, pa.array(top), *(pa.array(scores[:, index]) for index in range(len(self.fields) - 2))]


def spread(fields: Sequence[pa.Field], parts: list[tuple[Array, list[pa.Array]]], count: int) -> list[pa.Array]:
    """Whole columns, in the order of the rows, from the columns of each batch and its rows. Other rows are null."""
    if not parts:
        return [pa.nulls(count, field.type) for field in fields]
    columns = [pa.concat_arrays([part[index] for _, part in parts]) for index in range(len(fields))]
    scored = np.concatenate([rows for rows, _ in parts])
    if np.array_equal(scored, np.arange(count)):
        return columns
    sources = np.full(count, -1)
    sources[scored] = np.arange(len(scored))
    return [pc.take(column, pa.array(sources, mask=sources < 0)) for column in columns]


def as_plain(value: object) -> object:
    """For a value of a Parquet column that JSON has no type for."""
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    return str(value)
