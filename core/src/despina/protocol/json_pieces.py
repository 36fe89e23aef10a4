"""Counts the values of a long JSON text before any is built, and parses it in pieces, so that the loop gets turns.

A text is cut at commas. Each piece becomes a document of its own, by opening the lists and objects that it starts in
and closing those that it ends in. A stand-in takes the place of what was cut off on either side, so the text is valid
exactly if every piece is.
"""

import codecs
import json
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from despina.base.errors import InvalidArgument
from despina.base.offload import expect_work, reserve
from despina.protocol.limits import MAX_CONTAINERS, MAX_KEYS, MAX_VALUES, TooMany

MAX_DEPTH = 100
UNPARSABLE = "failed to parse the request JSON buffer"
TOO_DEEP = f"{UNPARSABLE}: it is nested more than {MAX_DEPTH} deep"

PIECE = 128 << 10

# What Python spends on each, with its place in a list or a dict.
_VALUE_COST, _STRING_COST, _CONTAINER_COST, _KEY_COST = 32, 32, 64, 32
_QUOTE, _COMMA, _LIST = b'",['
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[]{},:"))
_FIRST, _LAST = secrets.token_hex(8), secrets.token_hex(8)
_POSITION = re.compile(r": line \d+ column \d+ \(char (\d+)\)$")


class Census(NamedTuple):
    """What a text holds. An empty list or object counts as two values."""

    values: int
    containers: int
    keys: int
    cost: int
    """Roughly the bytes that it takes as Python objects."""
    cuts: list[tuple[int, bytes]]
    """The places of some commas, each with the brackets since the last."""


def as_utf8(text: bytes) -> bytes:
    """JSON may come in UTF-16 or UTF-32 too, whose bytes cannot be counted. A byte-order mark is dropped."""
    encoding = json.detect_encoding(text[:4])
    if encoding == "utf-8":
        return text
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        parts = [decoder.decode(text[start : start + PIECE]).encode() for start in range(0, len(text), PIECE)]
        decoder.decode(b"", final=True)
    except UnicodeError:
        raise InvalidArgument(f"{UNPARSABLE}: it is not valid Unicode text") from None
    if json.detect_encoding((text := b"".join(parts))[:4]) != "utf-8":
        raise InvalidArgument(f"{UNPARSABLE}: it is encoded twice")
    return text


def count_values(text: bytes, max_values: int = MAX_VALUES, max_containers: int = MAX_CONTAINERS) -> Census:
    """Raises as soon as a limit is passed. The text is UTF-8, and need not be valid."""
    values, containers, keys, quotes = 1, 0, 0, 0
    in_strings = len(text)
    cuts, brackets = [], []
    for start, outside, own_quotes, own_outside in _outside_strings(text):
        punctuation = outside.translate(None, _ALL_BUT_PUNCTUATION)
        opened = punctuation.count(b"[") + punctuation.count(b"{")
        containers += opened
        values += punctuation.count(b",") + opened
        keys += punctuation.count(b":")
        quotes += own_quotes
        in_strings -= own_outside
        if containers > max_containers:
            raise TooMany(max_containers, "JSON lists and objects")
        if max(values, keys, quotes // 4) > max_values:
            raise TooMany(max_values, "JSON values")
        before, comma, after = punctuation.rpartition(b",")
        if comma:
            brackets.append(before.translate(None, _ALL_BUT_BRACKETS))
            cuts.append((start + outside.rfind(b","), b"".join(brackets)))
            brackets = []
        brackets.append(after.translate(None, _ALL_BUT_BRACKETS))
    cost = values * _VALUE_COST + quotes // 2 * _STRING_COST + containers * _CONTAINER_COST + keys * _KEY_COST
    return Census(values, containers, keys, cost + in_strings, cuts)


def count_keys(text: bytes) -> int:
    """Those of all the objects in a valid text, with every repetition."""
    return count_values(as_utf8(text)).keys


def _outside_strings(text: bytes) -> Iterator[tuple[int, bytes, int, int]]:
    """Each window's start, its bytes with zeros for the strings, and how many are quotes and outside strings."""
    in_string = escaped = False
    for start in range(0, len(text), PIECE):
        expect_work(0)  # It gives up if nobody waits any more.
        window = text[start : start + PIECE]
        if escaped:
            window = b"_" + window[1:]
        if b"\\" in window:
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = window.endswith(b"\\")
        if b'"' in window:
            array = np.frombuffer(window, np.uint8)
            quotes = array == _QUOTE
            outside = np.logical_xor.accumulate(quotes) == in_string
            in_string = not outside[-1]
            yield start, (array * outside).tobytes(), int(np.count_nonzero(quotes)), int(np.count_nonzero(outside))
        elif not in_string:
            yield start, window, 0, len(window)


def parse_in_pieces(text: bytes, census: Census, parse: Callable[[bytes], Any]) -> Any:
    """The document of a UTF-8 text. `parse` reads one piece, or raises `InvalidArgument`."""
    reserve(census.cost)
    if not census.cuts:
        return parse(text)
    view = memoryview(text)
    document = None
    opened: list[Any] = []  # The lists and objects that the last piece ended in, the outermost first.
    start, before = 0, b""
    for end, brackets in [*census.cuts, (len(text), None)]:
        after = b"" if brackets is None else _still_open(before + brackets)
        head, tail = _opening(before), _closing(after)
        try:
            piece = parse(b"".join((head, view[start:end], tail)))
        except InvalidArgument as error:
            raise _placed(error, start - len(head)) from None
        ends_in = _unmark_end(piece, len(after))
        if opened:
            _merge(opened, piece, ends_in)
        else:
            document = piece
        opened = ends_in
        start, before = end + 1, after
    return document


def _still_open(brackets: bytes) -> bytes:
    """Those that nothing closes. If they do not match, the parser will say where."""
    for _ in range(MAX_DEPTH + 2):
        shorter = brackets.replace(b"[]", b"").replace(b"{}", b"")
        if len(shorter) == len(brackets):
            if len(brackets) <= MAX_DEPTH + 4 or b"]" in brackets or b"}" in brackets:
                # A comma outside every list and object is a fault too, which one closing bracket shows.
                return brackets[: MAX_DEPTH * 2] or b"["
            break
        brackets = shorter
    raise InvalidArgument(TOO_DEEP)


def _opening(brackets: bytes) -> bytes:
    """Such as `{FIRST:[[0,`. The first member of each is the next, and that of the innermost is a stand-in."""
    opening = "".join("[" if kind == _LIST else f'{{"{_FIRST}":' for kind in brackets)
    return f"{opening}0,".encode() if opening else b""


def _closing(brackets: bytes) -> bytes:
    """Such as `,LAST],LAST:0}`, which marks each as unfinished."""
    return "".join(f',"{_LAST}"]' if kind == _LIST else f',"{_LAST}":0}}' for kind in reversed(brackets)).encode()


def _unmark_end(piece: Any, depth: int) -> list[Any]:
    """The lists and objects that a piece ends in, the outermost first."""
    found, members = [], [piece]
    for _ in range(depth):
        # In an object that repeats a key, the unfinished member need not come last.
        found.append(container := next(filter(_is_unfinished, reversed(members))))
        if type(container) is list:
            container.pop()
            members = container
        else:
            del container[_LAST]
            members = list(container.values())
    return found


def _is_unfinished(value: Any) -> bool:
    return value[-1:] == [_LAST] if type(value) is list else type(value) is dict and _LAST in value


def _merge(opened: list[Any], piece: Any, ends_in: list[Any]) -> None:
    """Add a piece's members to the lists and objects that it continues, which also take their places in `ends_in`."""
    for depth, container in enumerate(opened):
        if depth < len(ends_in) and ends_in[depth] is piece:
            ends_in[depth] = container
        if type(container) is list:
            container += piece[1:]
            piece = piece[0]
        else:
            first = piece.pop(_FIRST)
            container.update(piece)
            if len(container) > MAX_KEYS:
                raise TooMany(MAX_KEYS, "keys in one JSON object")
            piece = first


def _placed(error: InvalidArgument, offset: int) -> InvalidArgument:
    """The error with its place in the whole text."""
    return InvalidArgument(_POSITION.sub(lambda found: f" near byte {offset + int(found[1])}", error.message))
