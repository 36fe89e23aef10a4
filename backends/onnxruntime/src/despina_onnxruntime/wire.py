"""Finds and replaces fields in protobuf's wire format, without decoding the rest."""

import mmap
from collections.abc import Callable, Iterator

Data = bytes | mmap.mmap
Span = tuple[int, int]

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def find(data: Data, message: Span, number: int, *deeper: int) -> Iterator[Span]:
    """Where the values at a path of field numbers lie."""
    for found, _, value in _fields(data, message):
        if found == number:
            yield from find(data, value, *deeper) if deeper else [value]


def texts(data: Data, message: Span, *path: int) -> list[str]:
    return [data[start:end].decode(errors="replace") for start, end in find(data, message, *path)]


def integers(data: Data, message: Span, *path: int) -> list[int]:
    """Signed 64-bit values, whether or not they are packed."""
    values = []
    for position, end in find(data, message, *path):
        while position < end:
            value, position = _varint(data, position)
            values.append(value - (1 << 64) if value >> 63 else value)
    return values


def field(number: int, content: bytes) -> bytes:
    """A string or a message, encoded as a field."""
    return _encoded(number << 3 | _LENGTH_DELIMITED) + _encoded(len(content)) + content


def integer_field(number: int, value: int) -> bytes:
    return _encoded(number << 3 | _VARINT) + _encoded(value)


def replaced(message: bytes, number: int, change: Callable[[bytes], bytes | None]) -> bytes:
    """The message with `change` applied to each string or message of that number. None drops it."""
    parts = []
    for found, start, value in _fields(message, (0, len(message))):
        if found != number:
            parts.append(message[start : value[1]])
        elif (content := change(message[slice(*value)])) is not None:
            parts.append(field(number, content))
    return b"".join(parts)


def _fields(data: Data, message: Span) -> Iterator[tuple[int, int, Span]]:
    """Each field's number, where its tag starts, and where its value lies."""
    position, end = message
    while position < end:
        first = position
        tag, start = _varint(data, position)
        if tag & 7 == _LENGTH_DELIMITED:
            size, start = _varint(data, start)
            position = start + size
        elif tag & 7 == _VARINT:
            _, position = _varint(data, start)
        else:
            position = start + _FIXED_SIZES[tag & 7]
        yield tag >> 3, first, (start, position)


def _varint(data: Data, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position
        if shift > 63:
            raise ValueError("a number has more than 64 bits")


def _encoded(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
