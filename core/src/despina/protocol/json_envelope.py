"""Parses the JSON of an inference request into its envelope: everything but the conversion of values to arrays.

A parser that knows a type for each datatype checks shapes and values as it reads them, at no cost. It explains
nothing, so whatever it refuses is read again by a lenient one, whose inputs the codec then has to check itself.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from despina.base.datatypes import DATATYPES, DataType
from despina.base.errors import InvalidArgument
from despina.protocol import json_arrays, json_values
from despina.protocol.json_values import STRUCT_CODES, TOO_DEEP, UNPARSABLE
from despina.protocol.plan import MAX_ELEMENTS, MAX_RANK


class Input(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: dict[str, Any] | None = None


class Output(msgspec.Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class InferenceRequest(msgspec.Struct, gc=False):
    inputs: list[Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[Output] | None = None


_Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_ELEMENTS)]
_Shape = Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]


def _checked_input(datatype: DataType) -> Any:
    """An `Input` of one datatype. Its class also has the `dtype` and, for plain numbers, a `struct_format`."""
    value: Any = {"f": float | list[Any], "i": int | list[Any], "u": int | list[Any]}.get(datatype.dtype.kind, Any)
    fields = [
        ("name", str),
        ("shape", _Shape),
        ("data", list[value] | None, None),
        ("parameters", dict[str, Any] | None, None),
    ]
    struct_format = "" if value is Any else f"<%d{STRUCT_CODES[datatype.name]}"
    namespace = {"datatype": datatype.name, "dtype": datatype.dtype, "struct_format": struct_format}
    return msgspec.defstruct(datatype.name, fields, namespace=namespace, tag_field="datatype", gc=False)  # type: ignore[arg-type]


_CheckedInput: Any = functools.reduce(operator.or_, map(_checked_input, DATATYPES))
_CheckedRequest = msgspec.defstruct("CheckedRequest", [("inputs", list[_CheckedInput])], bases=(InferenceRequest,))
_decode_checked = msgspec.json.Decoder(_CheckedRequest).decode
_decode_lenient = msgspec.json.Decoder(InferenceRequest).decode


def parse(text: bytes) -> Any:
    """An `InferenceRequest`. Its inputs are all of the class `Input` or, if they have been checked, none is."""
    try:
        return _decode_checked(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _parse_leniently(text)


def _parse_leniently(text: bytes) -> InferenceRequest:
    try:
        return _decode_lenient(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        document = json_values.loads(text)
    except RecursionError:
        raise InvalidArgument(TOO_DEEP) from None
    try:
        return msgspec.convert(document, InferenceRequest)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{UNPARSABLE}: {error}") from None


def parse_around_arrays(text: bytes) -> tuple[Any, Mapping[str, json_arrays.Span]]:
    """The same for a long text. In place of each long array, `data` is a key of the spans that are also returned."""
    rest, spans = json_arrays.cut_arrays(text)
    if spans:
        try:
            envelope = _parse_leniently(rest)
        except InvalidArgument:
            pass  # The error's position would be wrong, and cutting out the arrays may have caused it.
        else:
            if spans.keys() <= {entry.data for entry in envelope.inputs if type(entry.data) is str}:
                return envelope, spans
    return parse(text), {}
