"""The three forms in which an estimator takes its rows: a DataFrame, an array, or a list."""

import abc
import dataclasses
import math
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from despina.backend import Array, InvalidArgument, TensorSpec, numpy_dtype
from despina_sklearn.columns import Column

Part = tuple[Array, list[Any]]
"""Some of a batch's row numbers, and the ways to hand those rows to the model, the likeliest first."""


class Inputs(abc.ABC):
    """Describes an estimator's input tensors, and turns a batch of them into what the estimator takes."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns

    def specs(self) -> list[TensorSpec]:
        return [column.spec() for column in self.columns]

    def plain(self) -> dict[str, Any]:
        return {column.name: entry for column in self.columns if (entry := column.plain())}

    def example(self) -> dict[str, Array]:
        return {column.name: column.example_tensor() for column in self.columns}

    def in_fp32(self) -> "Inputs":
        """The same, with FP32 for the numbers whose type nothing has shown."""

        def narrowed(column: Column) -> Column:
            is_open = column.kind == "number" and column.dtype is None
            return dataclasses.replace(column, dtype=np.dtype(np.float32)) if is_open else column

        return type(self)(list(map(narrowed, self.columns)))

    def remarks(self, tensors: Mapping[str, Array]) -> list[str]:
        """Which fields may have made the model refuse this batch."""
        used = [column for column in self.columns if column.name in tensors and column.kind != "dropped"]
        return [remark for column in used if (remark := column.remark(column.values(tensors[column.name])))]

    @abc.abstractmethod
    def parts(self, tensors: Mapping[str, Array]) -> Iterator[Part]:
        """The batch, split so that no row changes the dtype that another row's values get."""


class Frame(Inputs):
    """Named columns, each in a tensor of its own."""

    def parts(self, tensors: Mapping[str, Array]) -> Iterator[Part]:
        values = {each.name: each.values(tensors[each.name]) for each in self.columns if each.kind != "dropped"}
        untyped = [column.name for column in self.columns if column.kind == "any"]
        count = len(next(iter(tensors.values())))
        for rows in groups([map(_json_type, values[name]) for name in untyped], count):
            frame = pd.DataFrame(
                {
                    each.name: each.series(values[each.name][rows]) if each.name in values else each.absent(len(rows))
                    for each in self.columns
                }
            )
            # A null does not say whether a number or a text is missing. Code for text refuses a column of floats.
            nulls = [name for name in untyped if values[name][rows[0]] is None]
            yield rows, [frame, frame.astype(dict.fromkeys(nulls, object))] if nulls else [frame]


class Documents(Inputs):
    """One list, of texts or of JSON values."""

    def parts(self, tensors: Mapping[str, Array]) -> Iterator[Part]:
        (column,) = self.columns
        values = column.values(tensors[column.name])
        # Code that was written for a Series may not take a list.
        yield np.arange(len(values)), [values.tolist(), pd.Series(values.tolist())]


class Matrix(Inputs):
    """Columns with no names, in one tensor: of numbers if they all are, and otherwise of JSON values."""

    NAME = "X"

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__(columns)
        used = [column for column in columns if column.kind != "dropped"]
        dtypes = {column.dtype for column in used} - {None}
        self._objects = np.dtype(object) in dtypes or any(each.kind in ("text", "date", "datetime") for each in used)
        self._numeric = not self._objects and all(column.kind == "number" for column in used)
        self._datatype = "FP32" if np.dtype(np.float32) in dtypes else "FP64"
        self._json = Column(self.NAME, "any")

    def specs(self) -> list[TensorSpec]:
        return [TensorSpec(self.NAME, self._datatype if self._numeric else "BYTES", (-1, len(self.columns)))]

    def plain(self) -> dict[str, Any]:
        if self._numeric:
            return {}
        return {self.NAME: {"encoding": "json", "example": [column.example() for column in self.columns]}}

    def example(self) -> dict[str, Array]:
        row = [column.example() for column in self.columns]
        if self._numeric:
            return {self.NAME: np.array([row], numpy_dtype(self._datatype))}
        return {self.NAME: np.hstack([Column(self.NAME, "any", known=[value]).example_tensor() for value in row])}

    def remarks(self, tensors: Mapping[str, Array]) -> list[str]:
        return [remark] if (remark := self._json.remark(self._values(tensors).reshape(-1))) else []

    def parts(self, tensors: Mapping[str, Array]) -> Iterator[Part]:
        values = self._values(tensors)
        if self._numeric:
            # Some steps write to their input.
            yield np.arange(len(values)), [values.copy()]
            return
        for index, column in enumerate(self.columns):
            for row, value in enumerate(values[:, index]):
                if value is None:
                    values[row, index] = column.missing if self._objects else math.nan
                elif column.kind in ("text", "number") and isinstance(value, str) != (column.kind == "text"):
                    wanted = "text" if column.kind == "text" else "a number"
                    raise InvalidArgument(f"field '{self.NAME}' has {reprlib.repr(value)} at {index}, not {wanted}")
        kinds = [frozenset(map(_json_type, row)) for row in values]
        for rows in groups([kinds], len(values)):
            numbers = not self._objects and kinds[rows[0]] <= {int, float, bool}
            yield rows, [np.array(values[rows].tolist()) if numbers else values[rows]]

    def _values(self, tensors: Mapping[str, Array]) -> Array:
        tensor = tensors[self.NAME]
        # A config with dims of -1 lets any width through.
        if tensor.shape[1] != len(self.columns):
            raise InvalidArgument(f"field '{self.NAME}' has {tensor.shape[1]} values, not {len(self.columns)}")
        return tensor if self._numeric else self._json.values(tensor).reshape(tensor.shape)


def groups(keys: Sequence[Iterable[Hashable]], count: int) -> list[Array]:
    """The numbers of the rows that agree in all of `keys`, each of which has one value for each of `count` rows."""
    if not keys:
        return [np.arange(count)]
    found: dict[Hashable, list[int]] = {}
    for row, key in enumerate(zip(*keys, strict=True)):
        found.setdefault(key, []).append(row)
    return [np.array(rows) for rows in found.values()]


def in_order(parts: Sequence[tuple[Array, Mapping[str, Array]]]) -> Mapping[str, Array]:
    """One batch's outputs, from those of its groups of rows."""
    if len(parts) == 1:
        return parts[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))
    return {name: np.concatenate([outputs[name] for _, outputs in parts])[order] for name in parts[0][1]}


def _json_type(value: Any) -> Any:
    # A whole number that int64 does not hold would change its column's dtype.
    return value if type(value) is int and abs(value) >= 2**63 else type(value)
