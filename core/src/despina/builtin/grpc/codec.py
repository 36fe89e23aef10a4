"""gRPC's inference messages.

Their top-level fields are cut apart and put together here, so that protobuf never copies a raw tensor. Reading a field
of a protobuf object from Python also costs more than finding it in the bytes. The small messages within, such as an
input's name, type and shape, are left to protobuf, and the most recent ones are cached one by one.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from despina.builtin.grpc.contents import MAX_INTEGERS, Filled, LongContents, from_contents
from despina.builtin.grpc.wire import SIZED, Walker, varint
from despina.plugins.endpoints import parameter_values
from despina.plugins.errors import InvalidArgument, quote, refusal
from despina.plugins.gateway import Request, Response
from despina.plugins.inference import (
    HEAVY,
    LIGHT,
    MAX_FIELDS,
    PLAIN,
    SMALL,
    Buffer,
    ResponsePlan,
    TooMany,
    check_fields,
    check_strings,
    check_tensor,
    place_input,
    read_raw,
    repeated_input,
)
from despina.plugins.schema import message_class
from despina.plugins.tasks import reserve
from despina.plugins.tensors import NAME_OF, copy_bytes, packing_work, to_raw

T = TypeVar("T")

_Request = message_class("ModelInferRequest")
_Response = message_class("ModelInferResponse")
_StreamResponse = message_class("ModelStreamInferResponse")

# A field's first byte: its number, then 2 for "has a length".
_MODEL, _VERSION, _ID, _PARAMETER, _INPUT, _OUTPUT, _RAW_INPUT = (number << 3 | 2 for number in range(1, 8))
_RAW_OUTPUT, _INFER_RESPONSE = 6 << 3 | 2, 2 << 3 | 2

MAX_DESCRIPTION = 16 << 20
"""Bytes of a request that are not a tensor's values: names, shapes and parameters."""

# Bounds the loop over a message's fields. The model, version and id are fields too, and one step finds the end.
_ENOUGH_STEPS = range(MAX_FIELDS + 4)
_CONTENTS = 5  # The number of that field of an input.
_CACHE_SIZE = 4096  # How many fields of each kind are cached.
_LONGEST_CACHED = 512
_JOINED = 32 << 10  # Below this many bytes, copying beats sending in parts.


class _Unusual(Exception):
    """The message is damaged, or has a field that `_decode` does not know."""


_Input = tuple[str, str, np.dtype[Any], tuple[int, ...], int, Mapping[str, Any], Filled | LongContents]
"""A name, datatype, dtype and shape; the size as raw bytes, or -1 for text; parameters; the fields of `contents`."""


def decode(message: Buffer) -> tuple[Request, ResponsePlan]:
    """A `ModelInferRequest`. Its large raw tensors stay views of `message`."""
    try:
        try:
            return _decode(message)
        except _Unusual:
            return _decode(_usual_form(message))
    except (DecodeError, UnicodeDecodeError, _Unusual):
        raise InvalidArgument("the message is not a ModelInferRequest: it cannot be parsed") from None


def _usual_form(message: Buffer) -> bytes:
    """The message without unknown fields, and with the others in their shortest encoding."""
    view = memoryview(message)
    parts: list[bytes] = []
    for number, kind, _, start, end in Walker(len(_ENOUGH_STEPS), "fields").fields(view):
        if kind == SIZED and _MODEL <= (tag := number << 3 | SIZED) <= _RAW_INPUT:
            reserve(end - start)
            parts += (_prefix(tag, end - start), copy_bytes(view[start:end]))
    return b"".join(parts)


def _decode(message: Any) -> tuple[Request, ResponsePlan]:
    size = len(message)
    if size >= SMALL:
        message = memoryview(message)
    elif type(message) is not bytes:
        message = bytes(message)
    inputs: dict[str, Any] = {}
    request = Request("", "", inputs)
    entries, outputs, raws = [], [], []
    parameters: dict[str, Any] = {}
    position = described = 0
    try:
        for _ in _ENOUGH_STEPS:
            if position >= size:
                break
            tag, length, start = message[position], message[position + 1], position + 2
            if length > 127:
                length, start = varint(message, position + 1)
            field, position = position, start + length
            if tag == _RAW_INPUT:
                raws.append(message[start:position])
                continue
            if size < SMALL:
                value = message[start:position]
            elif tag == _INPUT:
                value = bytes(message[start:position]) if length <= LIGHT else message[start:position]
            elif position > size or tag & 0x87 != SIZED or not _MODEL <= tag <= _OUTPUT:
                raise _Unusual
            else:
                _check_description(described := described + length)
                value = bytes(message[start:position])
            if tag == _INPUT:
                entries.append(value)
            elif tag == _MODEL:
                request.model = value.decode()
            elif tag == _ID:
                request.id = value.decode()
            elif tag == _OUTPUT:
                outputs.append(value)
            elif tag == _PARAMETER:
                read = _cached_parameter if length <= _LONGEST_CACHED else _read_parameter
                parameters.update(read(bytes(message[field:position])))
            elif tag == _VERSION:
                request.version = value.decode()
            else:
                raise _Unusual
        else:
            raise InvalidArgument(f"the request has more than {MAX_FIELDS} inputs, raw tensors, outputs and parameters")
    except IndexError:
        raise _Unusual from None
    if position > size:
        raise _Unusual

    # A short message cannot pass a limit, and a long one is judged whole before any tensor is built.
    long_inputs = _read_long(entries, outputs, len(parameters), described, not raws) if size > LIGHT else None
    plan = ResponsePlan() if parameters or outputs else PLAIN
    if parameters:
        plan.read_parameters(request, parameters)
    names: list[str] = []
    used = 0
    for entry in entries:
        # Without raw tensors an entry holds its own values, so it will not come again, and caching it would be waste.
        read_input = _cached_input if raws and len(entry) <= _LONGEST_CACHED else _read_input
        name, datatype, dtype, shape, raw_size, own, contents = (
            long_inputs[len(names)] if long_inputs else read_input(entry)
        )
        names.append(name)
        if own and place_input(request, name, datatype, shape, own):
            if contents:
                raise InvalidArgument(f"unexpected 'content' provided when using shared memory for {quote(name)}")
        elif not raws:
            inputs[name] = from_contents(request, name, dtype, shape, contents)
        elif contents:
            raise InvalidArgument(
                f"contents field must not be specified when using raw_input_contents for {quote(name)}"
            )
        else:
            if used < len(raws):
                raw = raws[used]
                if size < SMALL and len(raw) == raw_size:
                    inputs[name] = np.ndarray(shape, dtype, raw)
                else:
                    inputs[name] = read_raw(request, name, dtype, shape, raw)
            used += 1
    if len(names) > 1 and len(set(names)) < len(names):
        raise repeated_input(request, names)
    if used != len(raws):
        raise refusal(request, f"raw_input_contents has {len(raws)} entries, but {used} inputs each need one")

    if outputs:
        names = []
        for entry in outputs:
            name, own = _cached_output(entry) if len(entry) <= _LONGEST_CACHED else _read_output(entry)
            names.append(name)
            if own:
                plan.read_output(request, name, own)
        request.outputs = tuple(names)
    return request, plan


def _check_description(size: int) -> None:
    if size > MAX_DESCRIPTION:
        raise TooMany(MAX_DESCRIPTION, "bytes of names, shapes and parameters")


def _read_long(entries: list[Any], outputs: list[bytes], fields: int, described: int, inline: bool) -> list[_Input]:
    """The inputs of a long message, with their values left unparsed. `fields` and `described` are the counts so far."""
    inputs: list[_Input] = []
    walker = Walker(16 * MAX_FIELDS, "fields in its inputs")
    fields += len(entries) + len(outputs)
    for entry in entries:
        contents = LongContents()
        if len(entry) > _LONGEST_CACHED or inline:
            entry, others = memoryview(entry), []
            for number, kind, first, start, end in walker.fields(entry):
                if (number, kind) != (_CONTENTS, SIZED):
                    others.append(entry[first:end])
                elif end > start:
                    contents.append(entry[start:end])
            _check_entry(sum(map(len, others)))
            entry = b"".join(others)
        read = _cached_input(entry) if len(entry) <= _LONGEST_CACHED else _read_input(entry)
        inputs.append((*read[:6], contents or read[6]))
        check_fields(fields := fields + len(read[5]))
        _check_description(described := described + len(entry))
    for entry in outputs:
        _check_entry(len(entry))
        check_fields(
            fields := fields + len((_cached_output if len(entry) <= _LONGEST_CACHED else _read_output)(entry)[1])
        )
    check_strings(sum(math.prod(shape) for _, _, dtype, shape, *_ in inputs if dtype.hasobject))
    if (
        sum(math.prod(shape) for _, _, dtype, shape, *_, given in inputs if given and dtype.kind in "iub")
        > MAX_INTEGERS
    ):
        raise TooMany(MAX_INTEGERS, "integers and booleans in 'contents'", "send them in raw_input_contents")
    return inputs


def _check_entry(size: int) -> None:
    if size > LIGHT:
        raise TooMany(LIGHT, "bytes in the name, shape and parameters of one tensor")


def _read_input(entry: bytes) -> _Input:
    parsed = _Request.InferInputTensor.FromString(entry)
    name, datatype, shape = parsed.name, parsed.datatype, tuple(parsed.shape)
    contents = parsed.contents.ListFields() if parsed.HasField("contents") else []
    dtype = check_tensor(name, datatype, shape)
    raw_size = -1 if dtype.hasobject else math.prod(shape) * dtype.itemsize
    return name, datatype, dtype, shape, raw_size, parameter_values(parsed.parameters), contents


def _read_output(entry: bytes) -> tuple[str, Mapping[str, Any]]:
    parsed = _Request.InferRequestedOutputTensor.FromString(entry)
    return parsed.name, parameter_values(parsed.parameters)


def _read_parameter(field: bytes) -> Mapping[str, Any]:
    """A whole field is a request of its own, with one parameter and nothing else."""
    return parameter_values(_Request.FromString(field).parameters)


def _cached(function: Callable[..., T]) -> Callable[..., T]:
    return functools.lru_cache(_CACHE_SIZE)(function)


_cached_input = _cached(_read_input)
_cached_output = _cached(_read_output)
_cached_parameter = _cached(_read_parameter)


def _fields(message: Buffer) -> Iterator[tuple[int, memoryview]]:
    """The first byte and the value of the first few hundred fields. What is left after those comes last, under 0."""
    view, position = memoryview(message), 0
    for _ in range(256):
        try:
            tag = view[position]
            length, start = varint(view, position + 1)
        except IndexError:
            break
        if tag & 0x87 != 2 or start + length > len(view):
            break
        position = start + length
        yield tag, view[start:position]
    yield 0, view[position:]


def identify(message: Buffer) -> tuple[str, str, str]:
    """The model, version and id of a request that may be faulty."""
    found = {tag: value for tag, value in _fields(message) if tag in (_MODEL, _VERSION, _ID, 0)}
    found = {tag: value for tag, value in found.items() if len(value) <= (LIGHT if tag else SMALL)}
    try:
        rest = _Request.FromString(bytes(found.get(0, b"")))
        model, version, id = (str(found.get(tag, b""), "utf-8") for tag in (_MODEL, _VERSION, _ID))
    except (DecodeError, UnicodeDecodeError):
        return "", "", ""
    return rest.model_name or model, rest.model_version or version, rest.id or id


def is_heavy(message: Buffer) -> bool:
    """Whether a message of more than `LIGHT` bytes takes long to decode. Raw numbers take no time at all."""
    others = [value for tag, value in _fields(message) if tag != _RAW_INPUT]
    return sum(map(len, others)) > LIGHT // 2 or (len(message) > HEAVY and b"BYTES" in b"".join(others))


class TakesLong(Exception):
    """A response has too much text to be encoded on the loop. Only a `patient` caller gets it encoded."""


def encode(response: Response, plan: ResponsePlan, patient: bool = False, last: bytes = b"") -> bytes | list[Buffer]:
    """`last` is a parameter that follows the response's own, encoded already."""
    head = _model_fields(response.model, response.version)
    if response.id:
        id = response.id.encode()
        head += _prefix(_ID, len(id)) + id
    if response.parameters:
        head += _parameter_fields(response.parameters)
    parts: list[Buffer] = [b""]
    size = 0
    for name, tensor in response.outputs.items():
        if name in plan.placed:
            raw: Buffer = b""
        elif tensor.dtype.hasobject and not patient and packing_work(tensor):
            raise TakesLong
        else:
            raw = to_raw(tensor)
        head += _output_field(name, tensor.dtype, tensor.shape)
        parts += (_prefix(_RAW_OUTPUT, len(raw)), raw)
        size += len(raw)
    parts[0] = head + last
    return b"".join(parts) if size < _JOINED else parts


def encode_for_stream(response: Response, plan: ResponsePlan, patient: bool = False) -> bytes | list[Buffer]:
    message = encode(response, plan, patient, _FINAL if response.final else _NOT_FINAL)
    if isinstance(message, bytes):
        return _prefix(_INFER_RESPONSE, len(message)) + message
    return [_prefix(_INFER_RESPONSE, sum(map(len, message))), *message]


def encode_stream_error(message: str, id: str, final: bool, model: str = "") -> bytes:
    """`model` is the one that failed, if the request got that far."""
    answer = _StreamResponse(error_message=message or "the request failed")
    answer.infer_response.id, answer.infer_response.model_name = id, model
    answer.infer_response.parameters["triton_final_response"].bool_param = final
    encoded: bytes = answer.SerializeToString()
    return encoded


# In protobuf, two messages joined are one with the fields of both. So each field can be encoded, and cached, alone.


@_cached
def _model_fields(model: str, version: str) -> bytes:
    encoded: bytes = _Response(model_name=model, model_version=version).SerializeToString()
    return encoded


@_cached
def _output_field(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    message = _Response()
    message.outputs.add(name=name, datatype=NAME_OF[dtype], shape=shape)
    encoded: bytes = message.SerializeToString()
    return encoded


def _parameter_fields(parameters: Mapping[str, Any]) -> bytes:
    message = _Response()
    for key, value in parameters.items():
        if isinstance(value, bool):
            message.parameters[key].bool_param = value
        elif isinstance(value, str):
            message.parameters[key].string_param = value
        elif isinstance(value, float):
            message.parameters[key].double_param = value
        elif value < 2**63:
            message.parameters[key].int64_param = value
        else:
            message.parameters[key].uint64_param = value
    encoded: bytes = message.SerializeToString()
    return encoded


@_cached
def _prefix(tag: int, length: int) -> bytes:
    prefix = [tag]
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)


_FINAL, _NOT_FINAL = (_parameter_fields({"triton_final_response": final}) for final in (True, False))
