"""Parses the message of any method but inference, once it has been found to be within the limits."""

import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from despina.builtin.grpc.wire import SIZED, Field, Walker
from despina.plugins.gateway import ControlCall, LoadModel
from despina.plugins.inference import LIGHT, MAX_FIELDS, Buffer, TooMany
from despina.plugins.schema import message_class
from despina.plugins.tasks import reserve
from despina.plugins.tensors import copy_bytes

MAX_CONTROL = 2 << 20
"""Bytes of a message, apart from the long files that it uploads."""

_Load = message_class("RepositoryModelLoadRequest")
_PARAMETER, _KEY, _VALUE, _FILE = 3, 1, 2, 4  # Field numbers, from the message down to a file's bytes.


class Parsed(NamedTuple):
    message: Any
    files: dict[bytes, bytes]
    """Long files, by the marks in their places. protobuf would hold the GIL while it copied each twice."""

    def with_files(self, call: ControlCall[Any]) -> ControlCall[Any]:
        """The call that was read from `message`, with the files in place of their marks."""
        if not (self.files and isinstance(call, LoadModel)):
            return call
        return replace(call, files={name: self.files.get(content, content) for name, content in call.files.items()})


def parse_control(kind: Any, data: Buffer) -> Parsed:
    """`kind` is the message's class."""
    if len(data) <= 2 * MAX_FIELDS:  # It cannot have too many.
        return Parsed(kind.FromString(bytes(data)), {})
    view, walker = memoryview(data), Walker(MAX_FIELDS, "fields")
    _count_fields(view, kind.DESCRIPTOR, walker)
    parts: list[Buffer] = []
    files: dict[bytes, memoryview] = {}
    for number, wire_type, first, start, end in _fields(view):
        is_long_parameter = kind is _Load and (number, wire_type) == (_PARAMETER, SIZED) and end - start > LIGHT
        if is_long_parameter and (found := _file_in(view[start:end])) is not None:
            files[mark := secrets.token_bytes(16)] = found[1]
            parts.append(_Load(parameters={found[0]: {"bytes_param": mark}}).SerializeToString())
        else:
            parts.append(view[first:end])
    if sum(map(len, parts)) > MAX_CONTROL:
        raise TooMany(MAX_CONTROL, "bytes that are not those of a long file")
    reserve(sum(map(len, files.values())))
    return Parsed(kind.FromString(b"".join(parts)), {mark: copy_bytes(content) for mark, content in files.items()})


def _count_fields(message: memoryview, descriptor: Any, walker: Walker) -> None:
    for number, wire_type, _, start, end in walker.fields(message):
        field = descriptor.fields_by_number.get(number)
        if wire_type == SIZED and field is not None and field.message_type is not None:
            _count_fields(message[start:end], field.message_type, walker)


def _fields(message: memoryview) -> list[Field]:
    return list(Walker(MAX_FIELDS, "fields").fields(message))


def _file_in(parameter: memoryview) -> tuple[str, memoryview] | None:
    """The key and the bytes of a parameter that has exactly those."""

    def values(message: memoryview, *numbers: int) -> list[memoryview]:
        fields = sorted(_fields(message))
        as_expected = [field[:2] for field in fields] == [(number, SIZED) for number in numbers]
        return [message[start:end] for *_, start, end in fields] if as_expected else []

    if (entry := values(parameter, _KEY, _VALUE)) and len(entry[0]) <= LIGHT and (file := values(entry[1], _FILE)):
        try:
            return str(entry[0], "utf-8"), file[0]
        except UnicodeDecodeError:
            pass  # protobuf refuses it too.
    return None
