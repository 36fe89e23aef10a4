"""Walks protobuf's wire format without building anything, so that a long message can be judged before it is parsed."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from despina.plugins.inference import Buffer, TooMany

VARINT, FIXED64, SIZED, GROUP_START, GROUP_END, FIXED32 = range(6)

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
