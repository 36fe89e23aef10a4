"""The generate extension: one flat JSON object in, and one for each response out."""

import collections
import itertools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.gateway import Request, Response
from despina.plugins.inference import LIGHT, Buffer, TooMany, check_fields
from despina.plugins.json_values import (
    TOO_DEEP,
    UNPARSABLE,
    apply_parameters,
    check_options,
    count_keys,
    dumps,
    flatten,
    parse,
    read_values,
    write_values,
)
from despina.plugins.tensors import copy_bytes, fits, show_shape

MAX_LISTED = 65_536

_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")


def decode(model: str, version: str, body: Buffer, tensors: Sequence[Mapping[str, Any]]) -> Request:
    """`tensors` are the inputs in the model's metadata."""
    document = parse(body := copy_bytes(body))
    if not isinstance(document, dict):
        raise InvalidArgument(f"{UNPARSABLE}: it must be an object whose keys name the model's inputs")
    check_fields(len(document) + (len(given) if isinstance(given := document.get("parameters"), dict) else 0))
    request = Request(model, version, {})
    request.streaming = True
    declared = {tensor["name"]: tensor for tensor in tensors}
    _refuse_repeated_keys(body, document, declared)
    inputs, own, loose = {}, {}, {}
    for key, value in document.items():
        if key in declared:
            inputs[key] = value
        elif key == "id":
            if not isinstance(value, str):
                raise InvalidArgument(f"'id' is {quote(value)} but must be a string")
            request.id = value
        elif key == "parameters":
            if not isinstance(value, dict):
                raise InvalidArgument(f"'parameters' is {quote(value)} but must be an object")
            own = value
        elif isinstance(value, dict):
            hint = suggest(key, [*declared, "parameters"])
            raise InvalidArgument(f"parameter {quote(key)} has invalid type: it is an object, and names no input{hint}")
        elif value is not None:
            loose[key] = value
    # Only a sequence, and only in `parameters`, is the server's business. Every other key is the model's.
    apply_parameters(request, {key: own.pop(key) for key in _SEQUENCE if key in own})
    for key, value in own.items():
        if value is None:
            continue
        if key in inputs:
            raise _repeated(key, declared)
        if key in declared:
            inputs[key] = value
        elif key in loose and loose[key] != value:
            raise _repeated(key, declared)
        else:
            loose[key] = value
    if sum(len(value) for value in loose.values() if isinstance(value, list)) > MAX_LISTED:
        raise TooMany(MAX_LISTED, "values in parameters that are lists")
    for name, value in inputs.items():
        items = flatten([value])
        pattern = declared[name]["shape"]
        shape = _nested_shape(value, pattern, len(items)) or _shape(name, pattern, len(items))
        request.inputs[name] = read_values(name, declared[name]["datatype"], shape, items)
    request.parameters = loose
    check_options(request)
    return request


def _refuse_repeated_keys(body: bytes, document: Mapping[str, Any], inputs: Collection[str]) -> None:
    """The fast parser keeps a key's last value and says nothing, so a body that could repeat one is parsed again."""
    keys = len(document) + sum(len(value) for value in document.values() if isinstance(value, dict))
    if len(body) > LIGHT:
        # That parser would hold the GIL for too long.
        if count_keys(body) > keys:
            raise InvalidArgument("a key already exists in request, or an object lies where none may; give each once")
        return
    if body.count(b":") <= keys:
        return

    def check(members: list[tuple[str, Any]]) -> None:
        for key, count in collections.Counter(key for key, _ in members).items():
            if count > 1:
                raise _repeated(key, inputs)

    try:
        json.loads(body, object_pairs_hook=check)
    except RecursionError:
        raise InvalidArgument(TOO_DEEP) from None


def _repeated(key: str, inputs: Collection[str]) -> InvalidArgument:
    kind = "input" if key in inputs else "key"
    return InvalidArgument(f"[request id: <id_unknown>] {kind} {quote(key)} already exists in request; give it once")


def _nested_shape(value: Any, pattern: Sequence[int], count: int) -> tuple[int, ...]:
    """The shape of `count` values in equally long lists, if the input may have it. Otherwise nothing."""
    shape, level = [], [value]
    while level and type(level[0]) is list:
        if any(type(each) is not list or len(each) != len(level[0]) for each in level):
            return ()
        shape.append(len(level[0]))
        level = list(itertools.chain.from_iterable(level)) if level[0] and type(level[0][0]) is list else []
    padded = (1,) * (len(pattern) - len(shape)) + tuple(shape)
    return padded if len(shape) > 1 and math.prod(shape) == count and fits(padded, pattern) else ()


def _shape(name: str, pattern: Sequence[int], count: int) -> tuple[int, ...]:
    """Fixed dimensions are filled first, and the innermost variable one takes the rest."""
    shape = [abs(size) for size in pattern]
    if -1 in pattern:
        shape[len(pattern) - 1 - pattern[::-1].index(-1)] = count // math.prod(shape)
    if math.prod(shape) != count:
        raise InvalidArgument(
            f"The schema can not convert input '{name}' to tensor with proper shape: "
            f"{count} values do not fill {show_shape(pattern)}"
        )
    return tuple(shape)


def encode(response: Response) -> bytes:
    document: dict[str, Any] = {"id": response.id} if response.id else {}
    document |= {"model_name": response.model, "model_version": response.version, **response.parameters}
    document = {key: value for key, value in document.items() if key not in response.outputs}
    members = [dumps(document)[:-1]]
    for name, tensor in response.outputs.items():
        # A stream may cut a character in two, which must not end it.
        values = write_values(name, tensor, errors="replace")
        members += (b",%b:" % dumps(name), values[1:-1] if tensor.size == 1 else values)
    return b"".join((*members, b"}"))
