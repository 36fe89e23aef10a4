"""Parses the JSON of an inference request into its envelope: everything but the conversion of values to arrays.

A parser that knows a type for each datatype checks shapes and values as it reads them, at no cost. It explains
nothing, so whatever it refuses is read again by a lenient one, whose inputs the codec then has to check itself.
"""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from despina.base.datatypes import DATATYPES, DataType
from despina.base.errors import InvalidArgument
from despina.protocol import json_arrays, json_values
from despina.protocol.json_pieces import as_utf8, count_values, parse_in_pieces
from despina.protocol.json_values import STRUCT_CODES, TOO_DEEP, UNPARSABLE
from despina.protocol.limits import LIGHT, MAX_FIELDS, TooMany, check_fields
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
        return _convert(json_values.loads(text))
    except RecursionError:
        raise InvalidArgument(TOO_DEEP) from None


def _convert(document: Any) -> InferenceRequest:
    try:
        return msgspec.convert(document, InferenceRequest)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{UNPARSABLE}: {error}") from None


def parse_around_arrays(text: bytes) -> tuple[Any, Mapping[str, json_arrays.Span]]:
    """The same for a long text. In place of each long array, `data` is a key of the spans that are also returned."""
    rest, spans = json_arrays.cut_arrays(text)
    fault = None
    if spans:
        try:
            envelope = _parse_leniently(rest) if len(rest) <= LIGHT else _parse_long(rest)
        except TooMany:
            raise
        except InvalidArgument as error:
            fault = error.message  # Its position is wrong, and cutting out the arrays may have caused it.
        else:
            if spans.keys() <= {entry.data for entry in envelope.inputs if type(entry.data) is str}:
                return envelope, spans
            del envelope
    try:
        return parse(text) if len(text) <= LIGHT else _parse_long(text), {}
    except TooMany:
        if fault is None:
            raise
        raise InvalidArgument(f"{fault}, if the long arrays are not counted") from None


def _parse_long(text: bytes) -> InferenceRequest:
    text = as_utf8(text)
    document = parse_in_pieces(text, count_values(text), _parse_piece)
    if type(document) is dict:
        _check_counts(document)
    return _convert(document)


def _parse_piece(piece: bytes) -> Any:
    try:
        return msgspec.json.decode(piece)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return json_values.loads(piece)


def _check_counts(document: dict[str, Any]) -> None:
    """Before the document's form has been checked. A text that is not long cannot pass these limits."""
    lists = [entries for key in ("inputs", "outputs") if type(entries := document.get(key)) is list]
    check_fields(count := sum(map(len, lists)))
    for entry in itertools.chain([document], *lists):
        if type(entry) is dict:
            if type(parameters := entry.get("parameters")) is dict:
                check_fields(count := count + len(parameters))
            if entry is not document and type(shape := entry.get("shape")) is list and len(shape) > MAX_FIELDS:
                raise TooMany(MAX_RANK, "dimensions in one tensor")
