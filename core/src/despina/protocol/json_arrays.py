"""Reads long JSON arrays without a Python object for each number, and in pieces, so that other threads get turns."""

import math
import re
import secrets
import threading
from collections.abc import Iterator

import numpy as np
import simdjson

from despina.base.datatypes import BY_NAME, Array
from despina.base.errors import InvalidArgument, quote
from despina.base.offload import reserve
from despina.protocol import json_values
from despina.protocol.json_values import MAX_DEPTH, TOO_DEEP, UNPARSABLE, count_mismatch, misfit
from despina.protocol.limits import MAX_FIELDS, TooMany, check_strings

LONG = 8 << 10
"""An array of this many bytes or more is read here, and not by the parser of the rest of the request."""

_PIECE = 128 << 10
_LONGEST_VALUE = 256 << 10  # With the spaces and brackets around it.
_SEARCHED_AT_ONCE = 128 << 10
_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
_MARK = secrets.token_hex(8)
_UNNEST = bytes.maketrans(b"[]", b"  ")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]"))
# The faults that removing the brackets would hide from the parser. Each starts with a literal, which `re` finds fast.
_NO_FIRST_VALUE = re.compile(rb"\[\s*(?:[,\]]|\Z)")
_NO_COMMA = re.compile(rb"\]\s*[^\s,\]]")
_EMPTY_LIST = re.compile(rb"[ \t\r\n]*\[[ \t\r\n\[]*\][ \t\r\n\]]*")
_parsers = threading.local()

Span = tuple[int, int]


def cut_arrays(text: bytes) -> tuple[bytes, dict[str, Span]]:
    """The text with each long `data` array of numbers replaced by a unique string, and where each one was."""
    parts = []
    spans: dict[str, Span] = {}
    copied = position = 0
    # A request with more arrays than that is about to be refused.
    for _ in range(MAX_FIELDS + len(text) // _SEARCHED_AT_ONCE * 2 + 1):
        if (match := _DATA.search(text, position, position + _SEARCHED_AT_ONCE)) is None:
            position += _SEARCHED_AT_ONCE - 1024  # A match may lie across the end.
            if position >= len(text):
                break
            continue
        start = match.end()
        # An array of numbers holds no quote or brace, so it ends at the last bracket before the next of those.
        position = quote_at if (quote_at := text.find(b'"', start)) >= 0 else len(text)
        position = brace_at if (brace_at := text.find(b"}", start, position)) >= 0 else position
        end = text.rfind(b"]", start, position) + 1
        if end - start >= LONG:
            spans[mark := f"{_MARK}{len(spans)}"] = (start, end)
            parts += [text[copied:start], b'"%b"' % mark.encode()]
            copied = end
    return b"".join([*parts, text[copied:]]) if spans else text, spans


def read_array(text: bytes, span: Span, name: str, datatype: str, shape: tuple[int, ...]) -> Array:
    """An input's array, from one of the spans that `cut_arrays` found."""
    start, end = span
    count = math.prod(shape)
    # Each value takes two bytes at least, so a declared shape cannot claim more memory than that allows.
    if count * 2 > end - start:
        raise count_mismatch(name, shape, _count_commas(text, start, end) + 1)
    if datatype == "BYTES":
        check_strings(count)
    reserve(count * BY_NAME[datatype].dtype.itemsize)
    array = np.empty(count, BY_NAME[datatype].dtype)
    filled = 0
    for piece in _pieces(text, start, end, name):
        values = _read_piece(piece, name, datatype)
        if not len(values) and text.find(b",", start, end) >= 0:
            raise InvalidArgument(f"{UNPARSABLE}: the data of input {quote(name)} has a comma with no value")
        if filled + len(values) > count:
            raise count_mismatch(name, shape, _count_commas(text, start, end) + 1)
        array[filled : filled + len(values)] = values
        filled += len(values)
    if filled != count:
        raise count_mismatch(name, shape, filled)
    return array.reshape(shape)


def _count_commas(text: bytes, start: int, end: int) -> int:
    return sum(text.count(b",", at, min(at + _SEARCHED_AT_ONCE, end)) for at in range(start, end, _SEARCHED_AT_ONCE))


def _pieces(text: bytes, start: int, end: int, name: str) -> Iterator[bytes]:
    """Flat arrays that together hold the values."""
    view = memoryview(text)
    position, depth = start + 1, 1
    while position < end:
        stop = comma if (comma := text.find(b",", position + _PIECE, end)) >= 0 else end - 1
        if stop - position > _PIECE + _LONGEST_VALUE:
            if text.count(b"[", stop - _LONGEST_VALUE, stop) > MAX_DEPTH:
                raise InvalidArgument(TOO_DEEP)
            raise TooMany(_LONGEST_VALUE, f"bytes between two commas in the data of input {quote(name)}")
        if text.find(b"[", position, stop) < 0 and text.find(b"]", position, stop) < 0:
            yield b"".join((b"[", view[position:stop], b"]"))
        else:
            piece = text[position:stop]
            opening = np.frombuffer(piece.translate(None, _ALL_BUT_BRACKETS), np.uint8) == ord("[")
            depths = depth + np.cumsum(opening * 2 - 1)
            if depths.max() > MAX_DEPTH:
                raise InvalidArgument(TOO_DEEP)
            if depths.min() < 1:
                break
            depth = int(depths[-1])
            yield from _unnested(piece, name)
        position = stop + 1
    if depth != 1 or position < end:
        raise InvalidArgument(f"{UNPARSABLE}: the brackets in the data of input {quote(name)} do not match")


def _unnested(piece: bytes, name: str) -> Iterator[bytes]:
    """The piece as a flat array, or nothing if it holds only empty lists."""
    if faulty := _NO_FIRST_VALUE.search(piece):
        if not (items := [item for item in piece.split(b",") if not _EMPTY_LIST.fullmatch(item)]):
            return
        faulty = _NO_FIRST_VALUE.search(piece := b",".join(items))
    if faulty or _NO_COMMA.search(piece):
        raise InvalidArgument(f"{UNPARSABLE}: the data of input {quote(name)} has a bracket or a comma out of place")
    yield b"[%b]" % piece.translate(_UNNEST)


def _read_piece(piece: bytes, name: str, datatype: str) -> Array:
    dtype = BY_NAME[datatype].dtype
    if dtype.kind in "iufV" and (wide := _parse_numbers(piece, dtype.kind)) is not None:
        with np.errstate(over="ignore"):
            values = wide.astype(np.float32 if dtype.kind == "V" else dtype)
        if (lost := np.isinf(values) if wide.dtype.kind == "f" else values != wide).any():
            raise misfit(name, datatype, wide[lost][0].item())
        return json_values.narrow_to_bfloat16(name, values) if dtype.kind == "V" else values
    # Booleans, bare tokens and faults.
    try:
        items = json_values.parse(piece)
    except InvalidArgument:
        raise InvalidArgument(f"{UNPARSABLE}: the data of input {quote(name)} is not a list of values") from None
    return json_values.read_values(name, datatype, (len(items),), items)


def _parse_numbers(piece: bytes, kind: str) -> Array | None:
    code, dtype = {"i": ("i", np.int64), "u": ("u", np.uint64)}.get(kind, ("d", np.float64))
    if not hasattr(_parsers, "parser"):
        _parsers.parser = simdjson.Parser()
    try:
        return np.frombuffer(_parsers.parser.parse(piece).as_buffer(of_type=code), dtype)
    except (ValueError, TypeError, RuntimeError):
        return None
