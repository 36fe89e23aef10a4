"""An input's values in the typed fields of `contents`, which clients may use in place of raw bytes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from despina.builtin.grpc.wire import SIZED, Walker
from despina.plugins.errors import InvalidArgument, quote, refusal
from despina.plugins.gateway import Request
from despina.plugins.inference import LIGHT, MAX_FIELDS, MAX_STRINGS
from despina.plugins.schema import message_class
from despina.plugins.tasks import reserve
from despina.plugins.tensors import NAME_OF, STRING_COST, Array, bytes_array, copy_bytes, show_shape

MAX_INTEGERS = 1 << 25
"""In all the `contents` of one request. An integer of one byte there may take eight in its tensor."""

_Contents = message_class("InferTensorContents")
_FIELD_OF = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_FLOATS: dict[int, np.dtype[Any]] = {6: np.dtype("<f4"), 7: np.dtype("<f8")}
_BYTES = 8
_PIECE = LIGHT
_FLOATS_AT_ONCE = 1 << 20

Filled = list[tuple[Any, Any]]
"""What `ListFields` gives: the descriptor and the values of each field that has any."""


class LongContents(list[memoryview]):
    """The `contents` of a long input, not yet parsed. A message may give that field several times."""


def from_contents(
    request: Request, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], contents: Filled | LongContents
) -> Array:
    if isinstance(contents, LongContents):
        return _from_pieces(request, name, dtype, shape, contents)
    values = _values(name, dtype, contents)
    if len(values) != math.prod(shape):
        raise _mismatch(request, name, dtype, shape, len(values))
    if len(values) > 1024:
        reserve(len(values) * (STRING_COST if dtype.hasobject else dtype.itemsize))
    return _array(request, name, dtype, values).reshape(shape)


def _from_pieces(
    request: Request, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], contents: LongContents
) -> Array:
    count, size = math.prod(shape), sum(map(len, contents))
    if count > size:  # Each value takes a byte at least, so a shape alone cannot claim much memory.
        raise _mismatch(request, name, dtype, shape, "fewer")
    reserve(count * STRING_COST + size if dtype.hasobject else count * dtype.itemsize)
    array, filled = np.empty(count, dtype), 0
    walker = Walker(min(count, MAX_STRINGS) + MAX_FIELDS, f"fields in the contents of input {quote(name)}")
    for part in contents:
        for piece in _pieces(part, walker):
            values = _values(name, dtype, piece)
            if filled + len(values) > count:
                raise _mismatch(request, name, dtype, shape, "more")
            array[filled : filled + len(values)] = _array(request, name, dtype, values)
            filled += len(values)
    if filled != count:
        raise _mismatch(request, name, dtype, shape, filled)
    return array.reshape(shape)


def _pieces(contents: memoryview, walker: Walker) -> Iterator[Filled]:
    """Runs of short fields are parsed together, and a long field in several parts."""
    run = 0
    for number, _, first, start, end in walker.fields(contents):
        if end - start > _PIECE:
            yield _parsed(contents[run:first])
            run = end
            if number in _Contents.DESCRIPTOR.fields_by_number:
                yield from _long_field(number, contents[start:end])
        elif end - run > _PIECE:
            yield _parsed(contents[run:end])
            run = end
    yield _parsed(contents[run:])


def _long_field(number: int, value: memoryview) -> Iterator[Filled]:
    field = _Contents.DESCRIPTOR.fields_by_number[number]
    if number == _BYTES:
        yield [(field, [copy_bytes(value)])]
    elif number in _FLOATS and not len(value) % _FLOATS[number].itemsize:
        floats = np.frombuffer(value, _FLOATS[number])
        for start in range(0, len(floats), _FLOATS_AT_ONCE):
            yield [(field, floats[start : start + _FLOATS_AT_ONCE])]
    else:
        start = 0
        while start < len(value):
            end = min(start + _PIECE, len(value))
            # An integer's last byte is below 128, and it has ten at most.
            last = min(end + 10, len(value))
            while number not in _FLOATS and end < last and value[end - 1] > 127:
                end += 1
            size = end - start
            head = bytes((number << 3 | SIZED, size & 127 | 128, size >> 7 & 127 | 128, size >> 14))
            yield _parsed(head + value[start:end])
            start = end


def _parsed(piece: bytes | memoryview) -> Filled:
    filled: Filled = _Contents.FromString(bytes(piece)).ListFields()
    return filled


def _values(name: str, dtype: np.dtype[Any], contents: Filled) -> Any:
    datatype = NAME_OF[dtype]
    field = _FIELD_OF.get(datatype)
    for filled, _ in contents:
        if filled.name != field:
            raise InvalidArgument(
                f"unexpected explicit tensor data for input {quote(name)}: {datatype} goes in "
                f"{field or 'raw_input_contents'}, not in {filled.name}"
            )
    return contents[0][1][:] if contents else []


def _array(request: Request, name: str, dtype: np.dtype[Any], values: Any) -> Array:
    if dtype.hasobject:
        return bytes_array(values, (len(values),))
    if dtype.kind in "iu" and dtype.itemsize < 4 and values:  # Wider ones have a field of their own width.
        limits = np.iinfo(dtype)
        for value in (min(values), max(values)):
            if not limits.min <= value <= limits.max:
                rule = f"{NAME_OF[dtype]} goes from {limits.min} to {limits.max}"
                raise refusal(request, f"input {quote(name)} holds {value}, but {rule}")
    return np.asarray(values, dtype)


def _mismatch(
    request: Request, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], found: int | str
) -> InvalidArgument:
    return refusal(
        request,
        f"input byte size mismatch for input {quote(name)}: shape {show_shape(shape)} needs {math.prod(shape)} "
        f"values, but {_FIELD_OF.get(NAME_OF[dtype], 'raw_input_contents')} has {found}",
    )
