"""Turns the entries of an MLflow signature into tensors, and a model's results into those tensors."""

import base64
import dataclasses
import datetime
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from despina.backend import Array, Error, InvalidArgument, TensorSpec, datatype_of, numpy_dtype
from despina_sklearn.columns import Column, objects

_NUMBERS = {"boolean": "bool", "integer": "int32", "long": "int64", "float": "float32", "double": "float64"}
_JSON_TYPES = {"boolean": "boolean", "integer": "integer", "long": "integer", "float": "number", "double": "number"}


def column_of(name: str, entry: Mapping[str, Any], optional: bool) -> Column:
    """`entry` is a column or a param, as the MLmodel file has it."""
    kind = "array" if entry.get("shape") else entry["type"]
    if kind in ("float", "double"):
        return Column(name, "number", np.dtype(_NUMBERS[kind]), optional=optional)
    if kind in _NUMBERS:
        dtype = np.dtype(_NUMBERS[kind])
        return Column(name, "boolean" if kind == "boolean" else "integer", dtype, False, optional=optional)
    if kind == "datetime":
        return Column(name, "datetime", np.dtype("datetime64[ns]"), optional=optional)
    if kind == "binary":
        return Column(name, "bytes", optional=optional)
    return Column(name, "text" if kind == "string" else "any", optional=optional)


def json_schema(entry: Mapping[str, Any]) -> dict[str, Any]:
    kind = entry["type"]
    if entry.get("shape"):
        return {"type": "array", "items": json_schema({**entry, "shape": None})}
    if kind == "array":
        return {"type": "array", "items": json_schema(entry["items"])}
    if kind == "map":
        return {"type": "object", "additionalProperties": json_schema(entry["values"])}
    if kind == "object":
        members = entry["properties"]
        required = [name for name, member in members.items() if member.get("required", True)]
        schemas = {name: json_schema(member) for name, member in members.items()}
        return {"type": "object", "properties": schemas, "required": required}
    if kind in ("string", "binary", "datetime"):
        return {"type": "string"}
    return {"type": _JSON_TYPES[kind]} if kind in _JSON_TYPES else {}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor of the signature, or an output column."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    encoding: str = ""
    """For BYTES: `text`, `file` or `json`."""
    dtype: str = ""
    """As the signature spells it."""

    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.datatype, self.shape)

    def read(self, tensor: Array) -> Array:
        if self.datatype != "BYTES":
            return tensor.copy()  # The model may write to it.
        if self.encoding == "text":
            tensor = Column(self.name, "text", nullable=False).values(tensor).reshape(tensor.shape)
        return tensor.astype(self.dtype)

    def write(self, result: Any) -> Array:
        if self.encoding == "json":
            rows = result.to_dict("records") if isinstance(result, pd.DataFrame) else list(result)
            values = objects([json.dumps(_as_json(row)).encode() for row in rows])
        else:
            values = self._cast(np.asarray(result.toarray() if hasattr(result, "toarray") else result))
        # A Series and a DataFrame of one column are the same to a signature.
        if values.ndim != len(self.shape) and set(self.shape[1:]) <= {1} and values.size == len(values):
            return values.reshape(len(values), *self.shape[1:])
        return values

    def _cast(self, values: Array) -> Array:
        if self.datatype == "BYTES":
            return objects([self._encode(value) for value in values.flat]).reshape(values.shape)
        cast = values.astype(numpy_dtype(self.datatype))
        if cast.dtype.kind != "f" and not np.array_equal(cast, values):
            raise Error(f"its output '{self.name}' has values that the signature's {self.dtype} does not hold")
        return cast

    def _encode(self, value: Any) -> bytes:
        if isinstance(value, bytes | bytearray):
            return bytes(value)
        if not isinstance(text := _as_json(value), str):
            raise Error(f"its output '{self.name}' has a {type(value).__name__} where the signature has text")
        return text.encode()


def tensor_of(name: str, entry: Mapping[str, Any]) -> Tensor:
    if entry["type"] != "tensor":
        kind = entry["type"]
        if entry.get("required", True) or kind in ("float", "double"):
            if kind in _NUMBERS:
                return Tensor(name, datatype_of(np.dtype(_NUMBERS[kind])), (-1, 1), dtype=kind)
            if kind in ("string", "datetime", "binary"):
                return Tensor(name, "BYTES", (-1, 1), "file" if kind == "binary" else "text")
        return Tensor(name, "BYTES", (-1, 1), "json")
    spelt, shape = entry["tensor-spec"]["dtype"], tuple(entry["tensor-spec"]["shape"])
    dtype = np.dtype(spelt)
    if dtype.kind in "biuf":
        return Tensor(name, datatype_of(dtype), shape, dtype=spelt)
    if dtype.kind not in "OUSM":
        raise InvalidArgument(f"its tensor '{name}' has the type {spelt}, which cannot be served")
    return Tensor(name, "BYTES", shape, "file" if dtype.kind == "S" else "text", spelt)


def _as_json(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if value is pd.NA or value is pd.NaT or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date) else value
