"""The body of an HTTP inference request and of its response: JSON, then any binary tensors."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from despina.base.datatypes import BY_NAME, NAME_OF
from despina.base.errors import InvalidArgument, quote
from despina.base.parameters import count
from despina.base.records import Request, Response
from despina.base.tensors import bytes_array, copy_bytes, show_shape, to_raw
from despina.protocol import json_arrays
from despina.protocol.json_envelope import Input, parse, parse_around_arrays
from despina.protocol.json_values import discard, dumps, flatten, read_values, take_values, write_values
from despina.protocol.limits import HEAVY, LIGHT, MAX_STRINGS, check_strings
from despina.protocol.plan import (
    PLAIN,
    SMALL,
    Buffer,
    ResponsePlan,
    check_tensor,
    place_input,
    read_raw,
    refusal,
    repeated_input,
)

_BINARY_SIZE = "binary_data_size"
_MANY_MARKS = 8192  # Quotes, or opening brackets.
_NO_SPANS: Mapping[str, json_arrays.Span] = {}


def decode(model: str, version: str, body: Buffer, header_size: int | None) -> tuple[Request, ResponsePlan]:
    """`header_size` is how much of the body is JSON, if the client said."""
    if header_size is None:
        header_size = len(body)
    elif header_size > len(body):
        raise InvalidArgument(
            f"inference header size should be in range (0, {len(body)}), got: {header_size}; "
            "Inference-Header-Content-Length is past the body's end"
        )
    text = body[:header_size]
    if type(text) is not bytes:
        text = bytes(text) if header_size <= LIGHT else copy_bytes(text)
    if header_size > json_arrays.LONG:
        envelope, spans = parse_around_arrays(text)
    else:
        envelope, spans = parse(text), _NO_SPANS

    inputs: dict[str, Any] = {}
    request, plan = Request(model, version, inputs), PLAIN
    if envelope.id:
        request.id = envelope.id
    if envelope.parameters or envelope.outputs:
        plan = ResponsePlan()
    if envelope.parameters:
        plan.read_parameters(request, envelope.parameters)
    entries = envelope.inputs
    if len(entries) > 1 and len(set(names := [entry.name for entry in entries])) < len(names):
        raise repeated_input(request, names)

    binary = []
    for entry in entries:
        data, parameters = entry.data, entry.parameters
        if type(entry) is not Input:
            # The parser has checked this input, so only its size can be wrong, or a value too large or nested.
            if data is None:
                if parameters and len(parameters) == 1 and _BINARY_SIZE in parameters:
                    binary.append(entry)
                    continue
            elif not parameters and entry.struct_format and math.prod(entry.shape) == len(data):
                try:
                    # Unlike numpy, struct refuses every value that does not fit.
                    raw = struct.pack(entry.struct_format % len(data), *data)
                except (struct.error, OverflowError):
                    pass
                else:
                    inputs[entry.name] = np.ndarray(entry.shape, entry.dtype, raw)
                    continue
        if not _read_input(request, entry, text, spans):
            binary.append(entry)

    if envelope.outputs:
        names = []
        for output in envelope.outputs:
            names.append(output.name)
            if output.parameters:
                plan.read_output(request, output.name, output.parameters)
        request.outputs = tuple(names)
    if binary or header_size != len(body):
        _read_binary(request, binary, body, header_size)
    return request, plan


def is_heavy(body: Buffer, header_size: int | None) -> bool:
    """Whether a body of more than `LIGHT` bytes takes long to decode. Binary numbers take no time at all."""
    size = len(body) if header_size is None else header_size
    if size > HEAVY:
        return True
    text = bytes(body[:size])
    # An escape or UTF-16 can spell the datatype too.
    if len(body) > HEAVY and (b"BYTES" in text or b"\\u00" in text or b"\0" in text):
        return True
    # A flat list of numbers is quick. Counting is not, so first see whether the middle holds anything else.
    return size > LIGHT and any(
        text.find(mark, SMALL, -SMALL) >= 0 and text.count(mark) > _MANY_MARKS for mark in (b'"', b"[", b"{")
    )


def _read_input(request: Request, entry: Input, text: bytes, spans: Mapping[str, json_arrays.Span]) -> bool:
    """Check everything, and say what is wrong. Returns False if the input's values follow the JSON."""
    name, datatype, shape, data = entry.name, entry.datatype, entry.shape, entry.data
    check_tensor(name, datatype, shape)
    parameters = entry.parameters or {}
    placed = bool(parameters) and place_input(request, name, datatype, shape, parameters)
    if placed + (data is not None) + (_BINARY_SIZE in parameters) != 1:
        raise InvalidArgument(
            f"Input must set only one of the following fields: 'data', 'binary_data_size' in 'parameters', "
            f"'shared_memory_region' in 'parameters'; input {quote(name)} does not"
        )
    if type(data) is list and len(text) > LIGHT:
        values = flatten(data)
        discard(data)
        request.inputs[name] = take_values(name, datatype, shape, values)
    elif type(data) is list:
        request.inputs[name] = read_values(name, datatype, shape, data)
    elif type(data) is str and data in spans:
        request.inputs[name] = json_arrays.read_array(text, spans[data], name, datatype, shape)
    elif data is not None:
        raise InvalidArgument(f"Unable to parse 'data': that of input {quote(name)} must be a list, even of one value")
    return placed or data is not None


def _read_binary(request: Request, entries: list[Any], body: Buffer, start: int) -> None:
    end = start
    for entry in entries:
        end += count(_BINARY_SIZE, entry.parameters[_BINARY_SIZE])
    if end != len(body):
        sizes = ", ".join(f"{entry.parameters[_BINARY_SIZE]} for {quote(entry.name)}" for entry in entries)
        what = "unexpected size for input" if end > len(body) else "unexpected additional input data"
        raise InvalidArgument(
            f"{what}: {len(body) - start} bytes follow the JSON, but binary_data_size says {sizes[:1000] or 'none do'}"
        )
    if end > MAX_STRINGS:
        check_strings(sum(math.prod(entry.shape) for entry in entries if entry.datatype == "BYTES"))
    source = body if end < SMALL else memoryview(body)
    for entry in entries:
        end = start + entry.parameters[_BINARY_SIZE]
        dtype = BY_NAME[entry.datatype].dtype
        request.inputs[entry.name] = read_raw(request, entry.name, dtype, entry.shape, source[start:end])
        start = end


def decode_raw(model: str, version: str, body: Buffer, config: Mapping[str, Any]) -> tuple[Request, ResponsePlan]:
    """A body that is nothing but the model's only input."""
    request, plan = Request(model, version, {}), ResponsePlan()
    plan.all_binary = True
    if len(config["input"]) != 1:
        raise refusal(
            request,
            f"Raw request must only have 1 input (found {len(config['input'])}) to be deduced; "
            "send JSON that names the inputs",
        )
    [entry] = config["input"]
    name, dims = entry["name"], entry["dims"]
    lead = (1,) if config["max_batch_size"] > 0 else ()
    if entry["data_type"] == "TYPE_STRING":
        if dims != [1]:
            raise refusal(request, f"For BYTES datatype raw input '{name}', the model must have input shape [1]")
        request.inputs[name] = bytes_array([copy_bytes(body)], (*lead, 1))
        return request, plan
    if dims.count(-1) > 1:
        raise refusal(request, f"The shape of the raw input '{name}' can not be deduced: it is {show_shape(dims)}")
    dtype = BY_NAME[entry["data_type"].removeprefix("TYPE_")].dtype
    rest = len(body) // (dtype.itemsize * abs(math.prod(dims)))
    shape = (*lead, *(rest if size == -1 else size for size in dims))
    request.inputs[name] = read_raw(request, name, dtype, shape, body)
    return request, plan


class _Output(msgspec.Struct, gc=False, omit_defaults=True):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: Any = None


class _Response(msgspec.Struct, gc=False):
    """A field that is `UNSET` is left out."""

    id: Any
    model_name: str
    model_version: str
    parameters: Any
    outputs: list[_Output]


# A model may name its outputs with a subclass of `str`.
_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode


def encode(response: Response, plan: ResponsePlan) -> tuple[bytes, Sequence[Buffer]]:
    """The JSON, and the binary tensors that follow it."""
    outputs, parts = [], []
    for name, tensor in response.outputs.items():
        output = _Output(name, NAME_OF[tensor.dtype], tensor.shape)
        outputs.append(output)
        if name in plan.placed:
            continue
        if plan.binary.get(name, plan.all_binary):
            parts.append(raw := to_raw(tensor))
            output.parameters = {_BINARY_SIZE: len(raw)}
        else:
            output.data = msgspec.Raw(write_values(name, tensor))
    parameters = msgspec.Raw(dumps(dict(response.parameters))) if response.parameters else msgspec.UNSET
    text = _encode(_Response(response.id or msgspec.UNSET, response.model, response.version, parameters, outputs))
    return text, parts
