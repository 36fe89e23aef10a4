"""Requests from JSON: a KServe request, perf_analyzer's input data, or plain values."""

import base64
import binascii
import collections
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from despina.backend import Array
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.tensors import bytes_array, from_raw, show_shape
from despina_predict.features import with_codes
from despina_predict.model import Model, Slot, Tensors
from despina_predict.values import typed
from despina_tools.inputs.records import Records, as_records
from despina_tools.inputs.values import Reading, one_row, shaped

_ENVELOPE = {"inputs", "outputs", "id", "parameters", "model_name", "model_version"}


def read_json(text: str, model: Model, slots: Sequence[Slot], reading: Reading) -> list[list[Tensors]]:
    """Streams of requests. Only perf_analyzer's form can hold more than one stream."""
    documents = list(_documents(text))
    if not documents:
        raise InvalidArgument("it is empty")
    if len(documents) == 1:
        documents = [as_records(documents[0], model)]
    if len(documents) == 1 and isinstance(documents[0], dict) and _is_analyzer_data(documents[0], model):
        steps = documents[0]["data"]
        streams = steps if all(isinstance(step, list) for step in steps) else [steps]
    else:
        listed = len(documents) == 1 and isinstance(documents[0], list) and _all_objects(documents[0])
        streams = [documents[0] if listed else documents]
    if not all(streams):
        raise InvalidArgument("it holds an empty list where requests should be")
    needed = [slot for slot in slots if not slot.optional] or slots
    records = Records(needed[0], reading) if len(needed) == 1 else None

    def request(number: int, item: Any, several: bool) -> Tensors:
        try:
            names_no_input = isinstance(item, dict) and item and not item.keys() & {*model.inputs, "inputs"}
            if records is not None and names_no_input and records.fits(item):
                return {needed[0].name: one_row(typed(records.row(item), needed[0]), needed[0], reading)}
            return _request(item, model, slots, reading)
        except InvalidArgument as error:
            raise InvalidArgument(f"request {number}: {error.message}" if several else error.message) from None

    return [[request(n, item, len(stream) > 1) for n, item in enumerate(stream, 1)] for stream in streams]


def _documents(text: str) -> Iterator[Any]:
    """One value, or several as in JSON Lines."""
    decoder, position = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_finite), 0
    try:
        while (position := _skip_space(text, position)) < len(text):
            document, position = decoder.raw_decode(text, position)
            yield document
    except json.JSONDecodeError as error:
        found = quote(text[error.pos : error.pos + 20].partition("\n")[0]) if text[error.pos :].strip() else "the end"
        raise InvalidArgument(f"line {error.lineno} is not JSON: {error.msg} at {found}") from None
    except (RecursionError, ValueError):
        raise InvalidArgument("it is nested too deeply, or holds too long a number") from None


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        repeated = collections.Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InvalidArgument(f"the key {quote(repeated)} appears twice in one object")
    return result


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise InvalidArgument(f"{quote(text)} is too large a number")
    return value


def _all_objects(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, dict) for item in items)


def _is_analyzer_data(document: dict[str, Any], model: Model) -> bool:
    steps = document.get("data")
    return isinstance(steps, list) and (
        "data" not in model.inputs or _all_objects(steps) or any(map(_all_objects, steps))
    )


def _request(item: Any, model: Model, slots: Sequence[Slot], reading: Reading) -> Tensors:
    if not isinstance(item, dict):
        slot = only_slot(slots)
        return {slot.name: shaped(typed(with_codes(item, slot), slot), slot, reading)}
    if item.keys() <= _ENVELOPE and _all_objects(item.get("inputs")):
        if item.get("parameters"):
            raise InvalidArgument("a file gives only inputs; give the request's 'parameters' with --request-parameter")
        item = _unique([(str(entry.get("name")), entry) for entry in item["inputs"]])
    elif item.keys() & model.inputs.keys():
        # Other keys, such as an id, are passed over, unless one looks like a misspelling of an input that is absent.
        absent = model.inputs.keys() - item.keys()
        item = {name: value for name, value in item.items() if name in model.inputs or suggest(name, absent)}
    return {name: _tensor(value, model.input(name), reading) for name, value in item.items()}


def only_slot(slots: Sequence[Slot]) -> Slot:
    """The input that a value with no name is meant for."""
    needed = [slot for slot in slots if not slot.optional] or slots
    if len(needed) != 1:
        raise InvalidArgument(f"say which input it is for, as NAME=VALUE; there are {', '.join(map(str, needed))}")
    return needed[0]


def _tensor(value: Any, slot: Slot, reading: Reading) -> Array:
    if isinstance(value, list) and _all_objects(value):
        value = [_decoded(item, slot) for item in value]
    if not isinstance(value, dict):
        return shaped(typed(value, slot), slot, reading)
    if value.get("datatype", slot.datatype) != slot.datatype:
        raise InvalidArgument(f"input {slot} is given as {quote(value['datatype'])}")
    shape = value.get("shape")
    content: Any = value.get("data", value.get("content", value))
    if isinstance(content, dict):
        raw = _decoded(content, slot)
        array = bytes_array([raw], [1]) if slot.datatype == "BYTES" else from_bytes(raw, slot)
    else:
        array = typed([_decoded(item, slot) for item in content] if _all_objects(content) else content, slot)
    if shape is None:
        return shaped(array, slot, reading) if array.ndim > 1 else one_row(array, slot, reading)
    if not isinstance(shape, list) or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise InvalidArgument(f"the shape of input {slot} is {quote(shape)}, which is not a list of sizes")
    if math.prod(shape) != array.size or len(shape) > 32:
        raise InvalidArgument(f"input {slot} has {array.size} values for its shape {show_shape(shape[:32])}")
    return shaped(array.reshape(shape), slot, Reading())


def _decoded(value: dict[str, Any], slot: Slot) -> bytes:
    try:
        return base64.b64decode(value["b64"], validate=True)
    except KeyError:
        keys = ", ".join(map(quote, list(value)[:5])) or "nothing"
        raise InvalidArgument(f"input {slot} needs 'data', 'content' or 'b64', and has {keys}") from None
    except (binascii.Error, TypeError, ValueError):
        raise InvalidArgument(f"the 'b64' of input {slot} is not base64") from None


def from_bytes(raw: bytes, slot: Slot) -> Array:
    """Raw little-endian numbers, flat."""
    if len(raw) % slot.dtype.itemsize:
        raise InvalidArgument(f"{len(raw)} bytes are not a whole number of values for input {slot}")
    return from_raw(raw, slot.dtype, [len(raw) // slot.dtype.itemsize])
