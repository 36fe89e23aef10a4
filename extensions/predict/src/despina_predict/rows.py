"""From rows of plain values to a model's input tensors."""

import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np

from despina.backend import Array, Feature
from despina.plugins.endpoints import from_base64
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.inference import TooMany
from despina.plugins.json_values import dumps, parse
from despina.plugins.tensors import bytes_array, fits, show_shape
from despina_predict import images
from despina_predict.features import category_code, find_names, some
from despina_predict.model import Model, Slot, Tensors
from despina_predict.numbers import read_number
from despina_predict.values import PIECE, typed

_DATA_URL = re.compile(r"data:[^,]{0,200}?(;base64)?,", re.IGNORECASE)
_STRUCT_CODES = {"FP16": "e", "FP32": "f", "FP64": "d"} | {
    f"{'U' if code.isupper() else ''}INT{struct.calcsize('<' + code) * 8}": code for code in "bBhHiIqQ"
}
_BOOLEANS = {"true": True, "false": False}

MAX_ESCAPES = 1 << 19

ARRAY_OVERHEAD = 128
"""The bytes of an array besides its values."""


class Cell(str):
    """Text from a form or a table, which has no type until its field is known."""


@dataclass(frozen=True)
class Decoding:
    limit: int
    """The most bytes that the tensors of one request may have."""
    pixels: str = ""
    budget: images.PixelBudget | None = None


class InputReader:
    """Makes one input of one row. In a value, `bytes` are a file."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.name = slot.name
        self._lead = (1,) if slot.batched else ()
        self._dtype = slot.dtype
        self._scalar = slot.is_scalar
        self._has_categories = any(feature.categories for feature in slot.features)
        self._codes = [{value: code for code, value in enumerate(each.categories)} for each in slot.features]
        self.takes_images = slot.datatype != "BYTES" and images.layout(slot.dims) is not None
        self._takes_octets = (slot.datatype, slot.dims) == ("UINT8", (-1,))
        self.takes_files = self.takes_images or self._takes_octets or slot.datatype == "BYTES"
        # The usual value is a number or a flat list of them, which `struct` checks and converts in one call.
        self._code = _STRUCT_CODES.get(slot.datatype, "")
        self._pack = None
        if self._code and len(slot.dims) <= 1 and -1 not in slot.dims and math.prod(slot.dims) <= PIECE:
            self._pack = struct.Struct(f"<{math.prod(slot.dims)}{self._code}").pack
        self._shape = self._lead + slot.dims
        self._is_one_text = self._scalar and slot.encoding == "text"

    def read(self, value: Any, decoding: Decoding) -> Array:
        if self._is_one_text and type(value) is str:
            array = np.empty(self._shape, object)
            array.fill(value.encode())
            return array
        if not self._has_categories:
            try:
                if type(value) is not list:
                    if self._scalar and self._pack is not None:
                        return np.ndarray(self._shape, self._dtype, self._pack(value))
                elif self._pack is not None:
                    return np.ndarray(self._shape, self._dtype, self._pack(*value))
                elif self._code and self.slot.dims == (-1,) and len(value) <= PIECE:
                    raw = struct.pack(f"<{len(value)}{self._code}", *value)
                    return np.ndarray((*self._lead, len(value)), self._dtype, raw)
            except (struct.error, OverflowError, TypeError):
                pass  # What follows reads the value, or says what is wrong with it.
        try:
            if self._dtype.hasobject:
                return self._shaped(self._texts(value))
            return self._numbers(value, decoding)
        except InvalidArgument as error:
            if quote(self.name) in error.message:
                raise
            raise InvalidArgument(f"field {quote(self.name)}: {error.message}") from None

    def read_features(self, values: list[Any]) -> Array:
        """From a value for each feature, in order."""
        if self._pack is not None:
            try:
                coded = values
                if self._has_categories:
                    coded = [codes[value] if codes else value for value, codes in zip(values, self._codes, strict=True)]
                return np.ndarray(self._shape, self._dtype, self._pack(*coded))
            except (struct.error, OverflowError, TypeError, KeyError):
                pass
        pairs = zip(values, self.slot.features, strict=True)
        items = [self._feature(value, feature) for value, feature in pairs]
        try:
            return self._shaped(typed(items, self.slot))
        except InvalidArgument:
            for item, feature in zip(items, self.slot.features, strict=True):
                typed([item], replace(self.slot, name=feature.name or self.name, dims=(), batched=False))
            raise

    def _feature(self, value: Any, feature: Feature) -> Any:
        if feature.categories:
            return category_code(value, feature)
        try:
            if self._dtype.hasobject:
                return self.element(value)
            if isinstance(value, list):
                raise InvalidArgument("it takes one value, not a list")
            return read_number(value) if type(value) is Cell and "," not in value else value
        except InvalidArgument as error:
            raise InvalidArgument(f"field {quote(feature.name or self.name)}: {error.message}") from None

    def _numbers(self, value: Any, decoding: Decoding) -> Array:
        if (data := _file(value, only_base64=False)) is not None:
            if self._takes_octets:
                return np.frombuffer(data, np.uint8).reshape(*self._lead, len(data))
            return images.read_image(data, self.slot, self.slot.dims, decoding.pixels, decoding.limit, decoding.budget)
        if type(value) is Cell:
            if value.lstrip().startswith("["):
                value = parse(value.encode())
            elif not self._has_categories and "," not in value:
                value = read_number(value)
        if self._has_categories:
            value = self._with_codes(value if isinstance(value, list) else [value], len(self.slot.dims))
        return self._shaped(typed(value, self.slot))

    def _with_codes(self, values: list[Any], depth: int) -> list[Any]:
        if depth > 1 and values and all(isinstance(each, list) for each in values):
            return [self._with_codes(each, depth - 1) for each in values]
        if len(values) != len(self.slot.features):
            raise InvalidArgument(f"it takes {len(self.slot.features)} values, not {len(values)}")
        return [self._feature(value, feature) for value, feature in zip(values, self.slot.features, strict=True)]

    def _texts(self, value: Any) -> Array:
        is_json = self.slot.encoding == "json"
        if self._scalar and (is_json or type(value) is not list):
            return bytes_array([self.element(value)], self.slot.dims)

        def convert(value: Any, depth: int) -> Any:
            if depth and type(value) is list:
                return [convert(each, depth - 1) for each in value]
            return self.element(value)

        return typed(convert(value, len(self.slot.dims)), self.slot)

    def element(self, value: Any) -> bytes:
        """One element of a BYTES input."""
        encoding = self.slot.encoding
        if encoding == "json":
            return self._document(value)
        if value is None and "missing" in self.slot.plain:
            value = self.slot.plain["missing"]
        elif encoding == "text" and type(value) is bytes:
            value = as_text(value)
        elif encoding != "text" and (data := _file(value, only_base64=not encoding)) is not None:
            return data
        if encoding == "file":
            raise InvalidArgument(f"it takes a file, such as a data: URL, not {_shown(value)}")
        if not isinstance(value, str):
            raise InvalidArgument(f"it takes text, not {_shown(value)}")
        return value.encode()

    def _document(self, value: Any) -> bytes:
        if type(value) is bytes:
            value = Cell(as_text(value))
        if type(value) is Cell:
            value = str(value)
            if not _allows_text(self.slot.plain.get("schema", {})):
                value = _cell_value(value)
        try:
            return dumps(value)
        except TypeError as error:
            raise InvalidArgument(f"its value cannot be passed on as JSON: {error}") from None

    def _shaped(self, array: Array) -> Array:
        """With the batch axis. Leading axes that may have size 1 can be left out."""
        dims = self.slot.dims
        shape = (1,) * (len(dims) - array.ndim) + array.shape
        if not fits(shape, dims):
            wanted = "one value" if self._scalar else f"shape {show_shape(dims)}"
            given = f"shape {show_shape(array.shape)}" if array.ndim else "one value"
            raise InvalidArgument(f"it takes {wanted}, not {given}")
        return array.reshape(self._lead + shape)


def _cell_value(text: str) -> Any:
    """What a cell stands for in a field that takes JSON. pandas writes `True`, and a spreadsheet `TRUE`."""
    if not text:
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    try:
        return parse(text.encode())
    except InvalidArgument:
        return text  # The model may take it or refuse it.


def _allows_text(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") == "string" or any(map(_allows_text, schema.get("anyOf", ())))


def _shown(value: Any) -> str:
    return "null" if value is None else quote(value)


def as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise InvalidArgument("it takes text, and these bytes are not UTF-8") from None


def _file(value: Any, *, only_base64: bool) -> bytes | None:
    """The content of a file, a data: URL or TensorFlow Serving's `{"b64": ...}`. None for any other value."""
    if type(value) is bytes:
        return value
    if type(value) is dict and value.keys() == {"b64"} and isinstance(value["b64"], str):
        encoded = value["b64"]
    elif isinstance(value, str) and (url := _DATA_URL.match(value)) and (url[1] or not only_base64):
        encoded = value[url.end() :]
        if not url[1]:
            check_escapes(encoded)
            return unquote_to_bytes(encoded)
    else:
        return None
    try:
        return from_base64("file", encoded)
    except InvalidArgument:
        raise InvalidArgument("its file is not valid base64") from None


def check_escapes(text: str) -> None:
    """Undoing each `%` escape takes an object."""
    if text.count("%") > MAX_ESCAPES:
        raise TooMany(MAX_ESCAPES, "% escapes", "send multipart/form-data, JSON or base64")


class RowReader:
    """Makes the inputs of one row. A field is an input or, where an input's features have names, one of those."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.inputs = [InputReader(slot) for slot in model.inputs.values()]
        features = [name for slot in model.inputs.values() for name in slot.feature_names]
        self._features = frozenset(features)
        self._has_features = bool(features)
        self.fields = list(dict.fromkeys([*features, *model.inputs]))
        self._known = frozenset(self.fields)
        needed = [each for each in self.inputs if not each.slot.optional] or self.inputs
        self.only_input = needed[0] if len(needed) == 1 else None
        """The one that a value with no name is meant for."""
        self.takes_images = any(each.takes_images for each in self.inputs)

    def read(self, row: Any, decoding: Decoding) -> Tensors:
        if type(row) is not dict or not self._known.issuperset(row):
            if type(row) is not dict or row.keys() == {"b64"}:
                if self.only_input is None:
                    raise InvalidArgument(f"it must be an object with the fields {some(self.fields)}")
                return {self.only_input.name: self.only_input.read(row, decoding)}
            row = self._renamed(row)
        tensors = {}
        for reader in self.inputs:
            name = reader.name
            if self._has_features and (features := reader.slot.feature_names):
                if name not in row or name in self._features:
                    if not reader.slot.optional or not row.keys().isdisjoint(features):
                        tensors[name] = reader.read_features(_values(row, features))
                    continue
                if both := [feature for feature in features if feature in row]:
                    raise InvalidArgument(f"field {quote(both[0])} is part of field {quote(name)}; give only one")
            value = row.get(name)
            if value is None:
                if reader.slot.optional:
                    continue
                if name not in row:
                    raise InvalidArgument(f"field {quote(name)} is absent")
            tensors[name] = reader.read(value, decoding)
        return tensors

    def _renamed(self, row: dict[str, Any]) -> dict[str, Any]:
        """A feature's name may differ in case and spaces, since training libraries change those."""
        keys, features = list(row), [name for name in self.fields if name in self._features]
        places = find_names(features, keys, "field")
        names = {keys[place]: name for name, place in zip(features, places, strict=True) if place is not None}
        for key in keys:
            if key not in self._known and key not in names:
                hint = suggest(key, self.fields) or f"; the model takes {some(self.fields) or 'none'}"
                raise InvalidArgument(f"unknown field {quote(key)}{hint}")
        return {key if key in self._known else names[key]: value for key, value in row.items()}


def _values(row: dict[str, Any], features: list[str]) -> list[Any]:
    try:
        return [row[feature] for feature in features]
    except KeyError as absent:
        raise InvalidArgument(f"field {quote(absent.args[0])} is absent; send null for a missing value") from None


def size_of(tensors: Tensors) -> int:
    """The bytes that they hold."""
    size = 0
    for array in tensors.values():
        size += ARRAY_OVERHEAD + array.nbytes
        if array.dtype.hasobject:
            for start in range(0, array.size, PIECE):
                size += sum(map(len, array.flat[start : start + PIECE] if array.size > PIECE else array.flat))
    return size


def form_of(row: Tensors) -> list[tuple[str, tuple[int, ...]]]:
    """Rows can share a batch if this is the same for them."""
    return [(name, array.shape) for name, array in row.items()]


def batches(rows: Iterable[Tensors], limit: int) -> Iterator[tuple[int, Tensors]]:
    """Joins neighbours that have the same inputs and shapes. Each batch comes with its number of rows."""
    waiting: list[Tensors] = []
    form = None
    for row in rows:
        own = form_of(row)
        # With no input, nothing could tell the model how many rows there are.
        if waiting and (own != form or len(waiting) >= limit or not row):
            yield len(waiting), _joined(waiting)
            waiting = []
        waiting.append(row)
        form = own
    if waiting:
        yield len(waiting), _joined(waiting)


def _joined(rows: list[Tensors]) -> Tensors:
    return rows[0] if len(rows) == 1 else {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
