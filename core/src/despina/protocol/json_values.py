"""Tensors as JSON values. Bare `NaN` and `Infinity` pass both ways, as Triton's clients expect."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from despina.base.datatypes import BY_NAME, Array, from_bfloat16, to_bfloat16
from despina.base.errors import InvalidArgument, beginning, quote
from despina.base.offload import reserve
from despina.base.tensors import bytes_array, show_shape
from despina.protocol.json_pieces import MAX_DEPTH as MAX_DEPTH
from despina.protocol.json_pieces import TOO_DEEP as TOO_DEEP
from despina.protocol.json_pieces import UNPARSABLE as UNPARSABLE
from despina.protocol.json_pieces import as_utf8, count_values, parse_in_pieces
from despina.protocol.limits import LIGHT, MAX_CONTAINERS, MAX_VALUES

_INTEGERS = {f"{'U' * code.isupper()}INT{struct.calcsize('<' + code) * 8}": code for code in "bBhHiIqQ"}
STRUCT_CODES = {"BOOL": "?", "FP16": "e", "BF16": "f", "FP32": "f", "FP64": "d", **_INTEGERS}
VALUE_TYPES: dict[str, set[type]] = {"BOOL": {bool}, "BYTES": {str}, **{name: {int} for name in _INTEGERS}}
_NUMBERS: set[type] = {int, float}
_WANTED = {"BOOL": "true or false", "BYTES": "strings", **dict.fromkeys(_INTEGERS, "whole numbers")}

_NULL = ord("n")  # orjson writes null for NaN and infinities, and no number or boolean has this letter.
_SHORT = 256  # Elements up to which a Python list is the faster way out.
_PIECE = 8192  # Elements that are written before other threads get a turn.


def loads(text: bytes) -> Any:
    """Parse what the strict parsers refuse: bare tokens, a byte-order mark, UTF-16. Or say what is wrong."""
    try:
        # Given bytes, `json` would let half a surrogate pair through.
        document = json.loads(decoded := text.decode(json.detect_encoding(text)), parse_float=_finite)
        if "\\ud" in decoded or "\\uD" in decoded:
            # An escaped half of a pair would fail too, wherever the text is next written.
            json.dumps(document, ensure_ascii=False).encode()
    except RecursionError:
        raise InvalidArgument(TOO_DEEP) from None
    except UnicodeError:
        hint = "; binary tensors need the header Inference-Header-Content-Length" if b"binary_data_size" in text else ""
        raise InvalidArgument(f"{UNPARSABLE}: it is not valid Unicode text{hint}") from None
    except ValueError as error:
        raise InvalidArgument(f"{UNPARSABLE}: {error}") from None
    return document


def parse(text: bytes, *, max_values: int = MAX_VALUES) -> Any:
    """Parse a request's JSON, or raise `InvalidArgument`. A long text is counted first, and read in pieces."""
    if len(text) <= LIGHT and len(text) <= max_values:
        return _parse_whole(text)
    text = as_utf8(text)
    return parse_in_pieces(text, count_values(text, max_values, min(max_values, MAX_CONTAINERS)), _parse_whole)


def _parse_whole(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return loads(text)


def check_depth(document: Any) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nested = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        if not (level := [member for members in nested for member in members]):
            return
    raise InvalidArgument(TOO_DEEP)


def _finite(token: str) -> float:
    if math.isinf(value := float(token)):
        raise ValueError(f"{quote(token)} is too large for any datatype")
    return value


def flatten(items: list[Any]) -> list[Any]:
    """The values of nested lists, in order, as a new list."""
    values: list[Any] = []
    _gather(items, values, MAX_DEPTH)
    return values


def _gather(items: list[Any], values: list[Any], depth: int) -> None:
    if not depth:
        raise InvalidArgument(TOO_DEEP)
    if len(items) > _PIECE:
        for start in range(0, len(items), _PIECE):
            _gather(items[start : start + _PIECE], values, depth)
    elif list not in map(type, items):
        values += items
    else:
        for item in items:
            if type(item) is list:
                _gather(item, values, depth - 1)
            else:
                values.append(item)


def discard(items: list[Any]) -> None:
    """Empty a list in pieces. Freeing millions of values in one go would hold the GIL."""
    while items:
        del items[-_PIECE:]


def count_mismatch(name: str, shape: Sequence[int], found: int) -> InvalidArgument:
    return InvalidArgument(
        f"Unable to parse 'data': Shape does not match true shape of 'data' field: input {quote(name)} has shape "
        f"{show_shape(shape)}, which is {math.prod(shape)} values, but holds {found}"
    )


def misfit(name: str, datatype: str, value: Any) -> InvalidArgument:
    """The error for a value that the input's datatype cannot hold."""
    if type(value) not in VALUE_TYPES.get(datatype, _NUMBERS):
        rule = f"takes {_WANTED.get(datatype, 'numbers')}"
    elif datatype in _INTEGERS:
        limits = np.iinfo(BY_NAME[datatype].dtype)
        rule = f"goes from {limits.min} to {limits.max}"
    else:
        rule = "cannot hold so large a number"
    shown = quote(value) if isinstance(value, str) else json.dumps(beginning(value, 80))[:80]
    return InvalidArgument(f"Unable to parse 'data': input {quote(name)} holds {shown}, but {datatype} {rule}")


def read_values(name: str, datatype: str, shape: tuple[int, ...], items: list[Any]) -> Array:
    """An input's array, from its values, flat or nested. The datatype and the shape must be valid."""
    if len(items) > _PIECE or (items and type(items[0]) is list):
        items = flatten(items)
        if len(items) > _PIECE:
            return take_values(name, datatype, shape, items)
    types = VALUE_TYPES.get(datatype, _NUMBERS)
    if not types.issuperset(map(type, items)) and not types.issuperset(map(type, items := flatten(items))):
        raise misfit(name, datatype, next(item for item in items if type(item) not in types))
    if len(items) != math.prod(shape):
        raise count_mismatch(name, shape, len(items))
    if datatype == "BYTES":
        return bytes_array([item.encode() for item in items], shape)
    code = STRUCT_CODES[datatype]
    try:
        # Unlike numpy, struct refuses every value that does not fit.
        raw = struct.pack(f"<{len(items)}{code}", *items)
    except (struct.error, OverflowError):
        raise misfit(name, datatype, next(item for item in items if not _fits(code, item))) from None
    if datatype == "BF16":
        return narrow_to_bfloat16(name, np.ndarray(shape, np.float32, raw))
    return np.ndarray(shape, BY_NAME[datatype].dtype, raw)


def take_values(name: str, datatype: str, shape: tuple[int, ...], items: list[Any]) -> Array:
    """The same for a flat list, in pieces. It empties the list, so that the values are never held twice."""
    if len(items) != math.prod(shape):
        raise count_mismatch(name, shape, len(items))
    dtype = BY_NAME[datatype].dtype
    reserve(len(items) * dtype.itemsize)
    array = np.empty(len(items), dtype)
    for start in range(0, len(items), _PIECE):
        piece = items[start : start + _PIECE]
        items[start : start + _PIECE] = [None] * len(piece)
        array[start : start + _PIECE] = read_values(name, datatype, (len(piece),), piece)
    items.clear()
    return array.reshape(shape)


def _fits(code: str, value: Any) -> bool:
    try:
        struct.pack(f"<{code}", value)
    except (struct.error, OverflowError):
        return False
    return True


def narrow_to_bfloat16(name: str, values: Array) -> Array:
    narrow = to_bfloat16(values)
    if (overflowed := np.isinf(from_bfloat16(narrow)) & np.isfinite(values)).any():
        raise misfit(name, "BF16", values[overflowed][0].item())
    return narrow


def write_values(name: str, tensor: Array, errors: str = "strict") -> bytes:
    """An output as a flat JSON list. Floats are widened, so that any parser reads them back exactly."""
    flat = tensor.ravel()
    if flat.dtype.kind in "OV":
        if flat.dtype.kind == "O":
            return _write_texts(name, flat, errors)
        flat = from_bfloat16(flat)
    if len(flat) <= _SHORT:
        text = orjson.dumps(values := flat.tolist())
        return _with_bare_tokens(values) if _NULL in text else text
    return _joined([_write_piece(flat[start : start + _PIECE]) for start in range(0, len(flat), _PIECE)])


def _joined(lists: list[bytes]) -> bytes:
    """Several JSON lists as one, with a single long copy, which `join` makes without the GIL."""
    for index in range(len(lists)):
        lists[index] = lists[index][index > 0 : -1 if index + 1 < len(lists) else None]
    return b",".join(lists)


def _write_texts(name: str, flat: Array, errors: str) -> bytes:
    if len(flat) > _PIECE:
        return _joined([_write_texts(name, flat[at : at + _PIECE], errors) for at in range(0, len(flat), _PIECE)])
    try:
        return orjson.dumps([item.decode(errors=errors) for item in flat.tolist()])
    except UnicodeDecodeError:
        message = f"output '{name}' holds bytes that are not UTF-8, which JSON cannot carry; ask for binary_data"
        raise InvalidArgument(message) from None


def _write_piece(values: Array) -> bytes:
    wide = np.ascontiguousarray(values, np.float64 if values.dtype.kind == "f" else None)
    text = orjson.dumps(wide, option=orjson.OPT_SERIALIZE_NUMPY)
    return _with_bare_tokens(values.tolist()) if _NULL in text else text


def dumps(document: Any) -> bytes:
    """JSON, in which a number that is not finite is a bare `NaN` or `Infinity`."""
    text = orjson.dumps(document)
    return _with_bare_tokens(document) if b"null" in text else text


def _with_bare_tokens(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
