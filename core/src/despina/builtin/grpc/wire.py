"""Walks protobuf's wire format without building anything, so that a long message can be judged before it is parsed."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from despina.plugins.inference import MAX_FIELDS, Buffer, TooMany
from despina.plugins.tensors import copy_bytes

VARINT, FIXED64, SIZED, GROUP_START, GROUP_END, FIXED32 = range(6)

MAX_CONTROL = 2 << 20
"""Bytes of a control call's message, apart from the files that it uploads."""

Field = tuple[int, int, int, int, int]
"""A number and a wire type; where the field starts, where its value starts, and where both end."""


def varint(message: Buffer, position: int) -> tuple[int, int]:
    """The value, and the position after it. Raises `IndexError` if there is none."""
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
    raise IndexError("no number is that long")


class Walker:
    """Finds fields, and raises once it has been through `limit` of them, in however many messages."""

    def __init__(self, limit: int, things: str) -> None:
        self._limit = self._left = limit
        self._things = things

    def fields(self, message: Buffer) -> Iterator[Field]:
        """Groups are left out: no message of ours has one, so they are unknown fields."""
        position, size = 0, len(message)
        groups: list[int] = []
        while position < size:
            self._left -= 1
            if self._left < 0:
                raise TooMany(self._limit, self._things)
            first = position
            try:
                tag, start = message[first], first + 1
                if tag > 127:
                    tag, start = varint(message, first)
                number, kind = tag >> 3, tag & 7
                if not 0 < number < 1 << 29 or kind > FIXED32 or start - first > 5:
                    raise IndexError("no such tag")
                if kind == SIZED:
                    length, start = (message[start], start + 1) if message[start] < 128 else varint(message, start)
                    position = start + length
                elif kind == VARINT:
                    position = varint(message, start)[1]
                else:
                    position = start + (8 if kind == FIXED64 else 4 if kind == FIXED32 else 0)
                if position > size or (kind == GROUP_END and groups.pop() != number):
                    raise IndexError("it ends in the wrong place")
            except IndexError:
                raise DecodeError("the message is damaged") from None
            if kind == GROUP_START:
                groups.append(number)
            elif kind != GROUP_END and not groups:
                yield number, kind, first, start, position
        if groups:
            raise DecodeError("the message is damaged")


def parse_control(kind: Any, message: Buffer) -> Any:
    """A message of the class `kind`, for any method but inference."""
    if len(message) > 2 * MAX_FIELDS:  # A shorter one cannot have too many.
        uploaded = _uploaded(memoryview(message), kind.DESCRIPTOR, Walker(MAX_FIELDS, "fields"))
        if len(message) - uploaded > MAX_CONTROL:
            raise TooMany(MAX_CONTROL, "bytes that are not those of a file")
    return kind.FromString(copy_bytes(message))


def _uploaded(message: memoryview, descriptor: Any, walker: Walker) -> int:
    """The size of the fields of type `bytes`, at any depth."""
    total = 0
    for number, kind, _, start, end in walker.fields(message):
        if kind == SIZED and (field := descriptor.fields_by_number.get(number)) is not None:
            if field.message_type is not None:
                total += _uploaded(message[start:end], field.message_type, walker)
            elif field.type == field.TYPE_BYTES:
                total += end - start
    return total
