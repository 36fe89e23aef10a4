"""Fits values to an input's datatype. Nothing is changed silently."""

from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, to_bfloat16
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.tensors import bytes_array, from_bfloat16
from despina_predict.model import Slot

PIECE = 16_384
"""Values that are converted before other threads get a turn."""

_MAX_RANK = 32
_FLOAT = frozenset((float,))
_NOT_FINITE = (None, "NaN", "Infinity", "-Infinity")


def typed(values: Any, slot: Slot) -> Array:
    """An array, or nested lists, in the slot's datatype."""
    dtype = slot.dtype
    if isinstance(values, np.ndarray) and values.dtype == dtype and not dtype.hasobject:
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and (dtype.kind == "f" or dtype == BFLOAT16):
        return _floats(values, slot)
    if type(values) is list and values and (step := _rows_at_once(values)):
        return _typed_in_pieces(values, slot, step)
    try:
        array = np.array(values, object)
        items = array.ravel().tolist()
    except (ValueError, RuntimeError):
        raise InvalidArgument(f"the values of input {slot} are not a rectangular array") from None
    if dtype.kind == "f" or dtype == BFLOAT16:
        if _FLOAT.issuperset(map(type, items)):
            return _floats(array.astype(np.float64), slot)
        # JSON has no NaN, so its writers put null or a word.
        items = [float(item or "nan") if item in _NOT_FINITE else item for item in items]
    for item in items:
        if isinstance(item, list):
            raise InvalidArgument(f"the lists of input {slot} have different lengths")
        if not _suits(item, dtype):
            raise InvalidArgument(f"input {slot} cannot hold {'null' if item is None else quote(item)}")
    if dtype.hasobject:
        return bytes_array([_encoded(item, slot) for item in items], array.shape)
    if dtype.kind in "iub":
        return array.astype(dtype)
    return _floats(np.array(items, np.float64).reshape(array.shape), slot)


def _rows_at_once(values: list[Any]) -> int:
    """How many of its members make a piece, going by the first. 0 if all of them do."""
    size, first = 1, values[0]
    while type(first) is list and first:
        size, first = size * len(first), first[0]
    return max(PIECE // size, 1) if size * len(values) > PIECE else 0


def _typed_in_pieces(values: list[Any], slot: Slot, step: int) -> Array:
    """So that other threads get turns."""
    pieces = []
    for start in range(0, len(values), step):
        piece = typed(values[start] if step == 1 else values[start : start + step], slot)
        if piece.ndim > _MAX_RANK:
            raise InvalidArgument(f"the values of input {slot} are nested too deeply")
        pieces.append(piece[np.newaxis] if step == 1 else piece)
        if pieces[-1].shape[1:] != pieces[0].shape[1:]:
            raise InvalidArgument(f"the lists of input {slot} have different lengths")
    return np.concatenate(pieces)


def _suits(item: object, dtype: np.dtype[Any]) -> bool:
    if dtype.hasobject:
        return isinstance(item, (str, bytes))
    if not isinstance(item, (int, float)):
        return False
    if dtype.kind == "b":
        return item in (0, 1)
    if dtype.kind in "iu":
        if isinstance(item, float) and abs(item) > 2**53:
            return False  # Its last digits have been lost.
        return bool(np.iinfo(dtype).min <= item <= np.iinfo(dtype).max and item == int(item))
    return isinstance(item, float) or item.bit_length() < 1024


def _encoded(item: str | bytes, slot: Slot) -> bytes:
    try:
        return item if isinstance(item, bytes) else item.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidArgument(f"the text for input {slot} holds half of a surrogate pair") from None


def _floats(values: Array, slot: Slot) -> Array:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32 if slot.dtype == BFLOAT16 else slot.dtype)
    if slot.dtype == BFLOAT16:
        narrow = from_bfloat16(to_bfloat16(narrow))  # Rounding can overflow too.
    if (lost := np.isinf(narrow) & np.isfinite(values)).any():
        raise InvalidArgument(f"input {slot} cannot hold {values[lost][0]}")
    return to_bfloat16(narrow) if slot.dtype == BFLOAT16 else narrow
