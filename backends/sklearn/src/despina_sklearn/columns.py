"""One column of a table: the tensor that carries it, and how its values become those that the model was fitted on."""

import datetime
import json
import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from despina.backend import Array, InvalidArgument, TensorSpec, datatype_of

Kind = Literal["number", "integer", "boolean", "text", "bytes", "datetime", "date", "any", "dropped"]

LARGEST_EXACT = 2**53
"""Above this, FP64 does not hold every whole number."""


@dataclass(frozen=True)
class Column:
    """A field of a request. Its dtype is settled at load, so that it never depends on the other rows of a batch."""

    name: str
    kind: Kind
    """`any` takes JSON, and passes each value on as it came. `dropped` takes JSON, and ignores it."""
    dtype: Any = None
    """The pandas dtype that the model gets, if it is not the usual one for the kind."""
    nullable: bool = True
    missing: Any = math.nan
    """What the model takes for a missing value among objects."""
    known: Sequence[Any] = ()
    """The categories that it was fitted on."""
    optional: bool = False

    @property
    def is_json(self) -> bool:
        # A BOOL tensor has no way to say that a value is missing.
        return self.kind in ("any", "dropped") or (self.kind == "boolean" and self.nullable)

    @property
    def datatype(self) -> str:
        if self.is_json or self.kind not in ("number", "integer", "boolean"):
            return "BYTES"
        if isinstance(self.dtype, np.dtype) and self.dtype.kind in "iuf":
            return datatype_of(self.dtype)
        return {"number": "FP64", "integer": "INT64", "boolean": "BOOL"}[self.kind]

    @property
    def missing_text(self) -> str:
        return "\0" if "<NA>" in self.known else "<NA>"

    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.datatype, (-1, 1), optional=self.optional)

    def example(self) -> Any:
        """A value that the model is likely to take, as JSON has it."""
        usual = {"boolean": True, "text": "text", "bytes": "", "datetime": "2024-01-31T12:00:00", "date": "2024-01-31"}
        value = self.known[0] if self.known else usual.get(self.kind, 1)
        return value.isoformat() if isinstance(value, datetime.date) else value

    def example_tensor(self) -> Array:
        if self.datatype != "BYTES":
            return np.array([[self.example()]])
        text = json.dumps(self.example()) if self.is_json else self.example()
        return np.array([[text.encode()]], object)

    def plain(self) -> dict[str, Any]:
        """Its entry in the metadata's `plain.inputs`."""
        entry: dict[str, Any] = {"example": self.example()} if self.known or self.kind in ("datetime", "date") else {}
        if self.is_json:
            entry["encoding"] = "json"
            if self.kind == "boolean":
                entry["schema"] = {"type": ["boolean", "null"]}
        elif self.kind == "bytes":
            entry["encoding"] = "file"
        elif self.datatype == "BYTES":
            entry["encoding"] = "text"
            if self.nullable:
                entry["missing"] = self.missing_text
        return entry

    def values(self, tensor: Array) -> Array:
        """One value a row: the tensor's own numbers, or the objects that its bytes stand for."""
        if self.datatype != "BYTES" or self.kind == "bytes":
            return tensor.reshape(-1)
        return objects([self._decode(item) for item in tensor.flat])

    def series(self, values: Array) -> Any:
        """The column of a DataFrame. For the kind `any`, the values all have one type."""
        if self.kind == "any":
            return pd.Series([math.nan if value is None else value for value in values])
        dtype = values.dtype if self.dtype is None else self.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            return self._categorical(values, dtype)
        if self.kind == "number" and dtype.kind in "iu" and (np.abs(values) > LARGEST_EXACT).any():
            raise InvalidArgument(f"field '{self.name}' has a whole number above 2^53, which FP64 does not hold")
        if self.kind == "number" and dtype == np.dtype(object):
            values = objects([self.missing if math.isnan(value) else value for value in values.tolist()])
        try:
            return pd.Series(values, dtype=values.dtype).astype(dtype)
        except (ValueError, TypeError) as error:
            raise InvalidArgument(f"field '{self.name}' does not fit the type {dtype}: {error}") from None

    def absent(self, rows: int) -> Any:
        """The column with every value missing."""
        if self.kind in ("number", "datetime"):
            return pd.Series([None] * rows, dtype=self.dtype or float)
        return pd.Series([self.missing] * rows, dtype=float if self.kind in ("integer", "dropped") else object)

    def remark(self, values: Array) -> str:
        """What about these values may have made the model refuse them, or nothing."""
        absent = pd.isna(values)
        if self.known and self.kind != "datetime":
            known = set(self.known)
            for value in values[~absent].tolist():
                if value not in known:
                    return f"field '{self.name}' is {reprlib.repr(value)}, which the model was not fitted on"
        if absent.any():
            return f"field '{self.name}' has a missing value"
        if values.dtype.kind == "f" and np.abs(values).max() > np.finfo(np.float32).max:
            return f"field '{self.name}' has a very large value"
        return ""

    def _categorical(self, values: Array, dtype: Any) -> Any:
        # New values go last, so that the known ones keep their codes and the library sees the new ones for itself.
        present = pd.unique(values[~pd.isna(values)]).tolist()
        if dtype.categories.dtype.kind in "iu":
            if any(value % 1 or abs(value) >= 2**63 for value in present):
                raise InvalidArgument(f"field '{self.name}' must be a whole number")
            present = [int(value) for value in present]
        known = set(self.known)
        listed = pd.Index([*self.known, *(value for value in present if value not in known)])
        codes = listed.get_indexer(pd.Index(values, dtype=values.dtype))
        return pd.Series(pd.Categorical.from_codes(codes, listed))

    def _decode(self, item: bytes) -> Any:
        try:
            text = item.decode()
        except UnicodeDecodeError:
            raise InvalidArgument(f"field '{self.name}' is not UTF-8 text") from None
        if self.is_json:
            return self._from_json(text)
        if self.nullable and text == self.missing_text:
            return self.missing
        return text if self.kind == "text" else self._moment(text)

    def _from_json(self, text: str) -> Any:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            example = '1.5, true, null or "text" in its quotes'
            message = f"field '{self.name}' is {reprlib.repr(text)} but must be JSON, such as {example}"
            raise InvalidArgument(message) from None
        if self.kind != "boolean" or isinstance(value, bool):
            return value
        if value is not None:
            raise InvalidArgument(f"field '{self.name}' is {reprlib.repr(value)} but must be true, false or null")
        return self.missing

    def _moment(self, text: str) -> Any:
        try:
            if self.kind == "date":
                return datetime.date.fromisoformat(text)
            # pandas also reads "now" and "today", and takes empty text for a missing value.
            if not text[:4].isdigit():
                raise ValueError(text)
            moment = pd.to_datetime(text, format="ISO8601")
            zone = getattr(self.dtype, "tz", None)
            if zone is not None:
                return moment.tz_localize(zone) if moment.tz is None else moment.tz_convert(zone)
        except (ValueError, NotImplementedError):  # The second is for a time that a zone moves past the year 9999.
            message = f"field '{self.name}' is {reprlib.repr(text)} but must be a date in ISO 8601"
            raise InvalidArgument(f"{message}, such as {self.example()}") from None
        if moment.tz is not None:
            raise InvalidArgument(f"field '{self.name}' has a time zone, but the model was fitted on times without one")
        return moment


def objects(values: Sequence[Any]) -> Array:
    """An array of one dimension, even if the values are lists."""
    return np.fromiter(values, object, len(values))


def of_categories(name: str, categories: Any) -> Column:
    """The column that an encoder's fitted categories show."""
    values = pd.Series(categories, dtype=categories.dtype if categories.dtype.kind != "U" else object)
    absent = values.isna()
    known = [value.item() if isinstance(value, np.generic) else value for value in values[~absent].tolist()]
    # An encoder tells None from NaN.
    missing = values[absent].iloc[-1] if absent.any() and values.dtype == object else math.nan
    kind = pd.api.types.infer_dtype(known)
    if kind == "string":
        return Column(name, "text", missing=missing, known=known)
    if kind == "boolean":
        return Column(name, "boolean", nullable=values.dtype == object, missing=missing, known=known)
    if kind == "date":
        return Column(name, "date", missing=missing, known=known)
    if kind == "datetime":
        dtype = pd.Series(known).dtype if values.dtype == object else values.dtype
        return Column(name, "datetime", dtype, known=known)
    if kind == "integer" and max(map(abs, known)) > LARGEST_EXACT:
        if values.dtype == object:
            return Column(name, "any")
        return Column(name, "integer", values.dtype, nullable=False, known=known)
    if kind in ("integer", "floating", "mixed-integer-float"):
        # As FP32, 0.1 is another category than as FP64.
        usual = values.dtype.kind in "iu" or values.dtype == np.float64
        return Column(name, "number", None if usual else values.dtype, missing=missing, known=known)
    return Column(name, "any")


def of_pandas_categories(name: str, categories: Sequence[Any]) -> Column:
    """A column that the model takes with pandas' `category` dtype."""
    index = pd.Index(categories)
    column = of_categories(name, index.to_numpy())
    if column.kind not in ("text", "number", "integer", "boolean"):
        raise InvalidArgument(f"the categories of column '{name}' must all be text, numbers or booleans")
    return Column(name, column.kind, pd.CategoricalDtype(index), column.kind != "integer", known=column.known)
