"""Turns a data set's columns into a model's tensors, and its outputs into columns."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.backend import as_tensor
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.tensors import BFLOAT16, BY_CONFIG_NAME, Array, fits, from_bfloat16, show_shape, to_bfloat16


class InputColumn:
    """One input of a model, and the column that fills it."""

    def __init__(self, entry: dict[str, Any], column: str) -> None:
        self.name: str = entry["name"]
        self.column = column
        self._datatype = BY_CONFIG_NAME[entry["data_type"]]
        self._dims: list[int] = entry["dims"]

    def shapes(self, values: Array) -> list[tuple[int, ...]]:
        """Each row's shape. A column of lists that differ in length comes as an array of arrays."""
        if values.dtype.hasobject and values.ndim == 1:
            return [np.shape(row) if isinstance(row, (np.ndarray, list)) else () for row in values]
        return [values.shape[1:]] * len(values)

    def tensor(self, rows: Array) -> Array:
        """Rows of one shape, in the input's type and with its dimensions after the first."""
        if rows.dtype.hasobject and rows.ndim == 1 and isinstance(rows[0], (np.ndarray, list)):
            rows = np.stack([row if isinstance(row, np.ndarray) else np.array(row, object) for row in rows])
        return self._cast(rows).reshape(len(rows), *self._fit(rows.shape[1:]))

    def _fit(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A row may leave out leading dimensions of 1, so a plain number fits `dims: [1]`."""
        padded = (1,) * (len(self._dims) - len(shape)) + shape
        if not fits(padded, self._dims):
            raise self._fault(f"has rows of shape {show_shape(shape)}", f"needs {show_shape(self._dims)}")
        return padded

    def _cast(self, rows: Array) -> Array:
        """Floats are rounded to the input's precision. Any other change of a value is refused."""
        name, dtype = self._datatype.name, self._datatype.dtype
        if rows.dtype.kind in "OSUT":
            kinds = (str, bytes) if dtype.hasobject else (int, float, np.number, np.bool_)
            for value in rows.ravel().tolist():
                if not isinstance(value, kinds):
                    raise self._fault("has a missing value" if value is None else f"holds {quote(value)}", f"is {name}")
            if dtype.hasobject:
                return np.asarray(as_tensor(rows))
            rows = np.array(rows.tolist())
        if dtype.hasobject or rows.dtype.kind not in "biuf":
            raise self._fault(f"holds {rows.dtype}", f"is {name}")
        if rows.dtype == dtype:
            return rows
        with np.errstate(all="ignore"):
            cast = to_bfloat16(rows.astype(np.float32)) if dtype == BFLOAT16 else rows.astype(dtype)
            if dtype == BFLOAT16:
                changed = np.isinf(from_bfloat16(cast)) & np.isfinite(rows)
            elif dtype.kind == "f":
                changed = np.isinf(cast) & np.isfinite(rows)
            else:
                changed = (cast.astype(rows.dtype) != rows) | ((cast < 0) != (rows < 0))
        if changed.any():
            value = rows[changed][0].item()
            raise self._fault("has a missing value" if math.isnan(value) else f"holds {value}", f"is {name}")
        return cast

    def _fault(self, found: str, wanted: str) -> InvalidArgument:
        return InvalidArgument(f"column {quote(self.column)} {found}, but input '{self.name}' {wanted}")


def column_of(parts: Sequence[Array], order: Array, scalar: bool) -> Array:
    """Join an output's parts, whose rows belong at the positions `order`. `scalar` drops a last dimension of 1."""
    parts = [from_bfloat16(part) if part.dtype == BFLOAT16 else part for part in parts]
    if len({part.shape[1:] for part in parts}) == 1:
        joined = np.concatenate(parts)
    else:
        joined = np.empty(len(order), object)
        for position, row in enumerate(itertools.chain.from_iterable(parts)):
            joined[position] = row.copy()
    column = np.empty_like(joined)
    column[order] = joined
    return column[:, 0] if scalar else column
