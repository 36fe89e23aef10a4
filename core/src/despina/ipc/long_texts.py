"""Long BYTES tensors, which an event loop has no time to pack or unpack.

`Codec` leaves a `LongText` in the place of each. The channel packs those just before their frame leaves, and lists them
in a message at the frame's start. The other end unpacks that list before it handles any other message of the frame.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from despina.base.datatypes import Array
from despina.base.tensors import from_raw, to_raw
from despina.ipc.arena import ArenaReader, ArenaWriter

KIND = "long_texts"
"""That of the first message, and also what such a tensor has in place of a datatype."""


class LongText(NamedTuple):
    """`marshal` refuses it, so a frame that has one cannot be sent by mistake."""

    name: str
    tensor: Array


class NotPacked(Exception):
    """A frame cannot be made before these tensors have been packed."""

    def __init__(self, tensors: list[Array]) -> None:
        self.tensors = tensors


class Body(bytearray):
    """The body of a frame, with its long tensors unpacked."""

    texts: list[Array]


def find(messages: Any) -> Iterator[tuple[list[Any], int]]:
    """The list and the index of each `LongText`."""
    for index, item in enumerate(messages):
        if type(item) is LongText:
            yield messages, index
        elif type(item) in (list, tuple):
            yield from find(item)


def pack(tensors: list[Array]) -> list[bytes | memoryview]:
    return list(map(to_raw, tensors))


def complete(messages: list[Any], body: bytearray, raws: list[bytes | memoryview], arena: ArenaWriter) -> list[Any]:
    """The messages as they are sent. `raws` are the packed tensors, in the order of `find`."""
    places: list[Any] = []
    for (entries, index), raw in zip(find(messages), raws, strict=True):
        name, tensor = entries[index]
        entries[index] = (name, KIND, (), False, len(places), 0)
        if (offset := arena.put(np.frombuffer(raw, np.uint8))) is None:
            places.append((tensor.shape, False, len(body), len(raw)))
            body += raw
        else:
            places.append((tensor.shape, True, offset, len(raw)))
    return [(KIND, places), *messages]


def locate(places: list[Any], body: bytearray, arena: ArenaReader) -> list[tuple[memoryview, tuple[int, ...]]]:
    """The bytes and the shape of each tensor that a frame's first message lists."""
    return [
        (arena.view(offset, size) if shared else memoryview(body)[offset : offset + size], shape)
        for shape, shared, offset, size in places
    ]


def unpack(located: list[tuple[memoryview, tuple[int, ...]]], body: bytearray) -> Body:
    unpacked = Body(body)
    unpacked.texts = [from_raw(raw, np.dtype(object), shape) for raw, shape in located]
    return unpacked
