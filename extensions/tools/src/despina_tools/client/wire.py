"""Requests to bytes and bytes to answers, from the client's side."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, as_tensor, from_bfloat16, numpy_dtype, on_host, to_bfloat16
from despina.plugins.errors import InvalidArgument
from despina.plugins.schema import message_class
from despina.plugins.tensors import NAME_OF, from_raw, to_raw
from despina_predict.model import Model, Tensors

Parameters = Mapping[str, bool | int | float | str]

HEADER_LENGTH = "inference-header-content-length"
WANT_FINAL = {"triton_enable_empty_final_response": True}

_KINDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_CONTENTS = {"b": "bool", "i": "int", "u": "uint", "O": "bytes", "INT64": "int64", "UINT64": "uint64"}
_NOT_OUTPUTS = ("model_name", "model_version", "id", "sequence_id", "sequence_start", "sequence_end")


@dataclass(frozen=True)
class Query:
    """One inference request, before it is encoded for either protocol."""

    inputs: Tensors
    outputs: Mapping[str, int] = field(default_factory=dict)
    """The outputs to ask for, each with a number of top classes or 0 for the tensor. Empty means all."""
    parameters: Parameters = field(default_factory=dict)


def sequence_step(identifier: int | str, start: bool, end: bool) -> Parameters:
    return {"sequence_id": identifier, "sequence_start": start, "sequence_end": end}


def as_list(array: Array, errors: str = "strict") -> Any:
    """Nested lists of JSON's own types."""
    if array.dtype.hasobject:
        return np.array([item.decode(errors=errors) for item in array.ravel()], object).reshape(array.shape).tolist()
    return widened(array).tolist()


def widened(array: Array) -> Array:
    """An array that numpy can compute with."""
    return from_bfloat16(array) if array.dtype == BFLOAT16 else array


def http_request(query: Query, binary: bool = True) -> tuple[dict[str, Any], list[bytes | memoryview]]:
    """The JSON part, and the raw tensors that follow it."""
    inputs, raws = [], []
    for name, array in query.inputs.items():
        entry: dict[str, Any] = {"name": name, "datatype": NAME_OF[array.dtype], "shape": array.shape}
        if binary:
            raws.append(to_raw(array))
            entry["parameters"] = {"binary_data_size": len(raws[-1])}
        else:
            entry["data"] = _json_data(name, array)
        inputs.append(entry)
    parameters = {**query.parameters, **({"binary_data_output": True} if binary else {})}
    outputs = [
        {"name": name, "parameters": {"binary_data": binary, **({"classification": top} if top else {})}}
        for name, top in query.outputs.items()
    ]
    return {"inputs": inputs, "parameters": parameters, **({"outputs": outputs} if outputs else {})}, raws


def generate_request(query: Query) -> dict[str, Any]:
    return {**{name: _json_data(name, array) for name, array in query.inputs.items()}, "parameters": query.parameters}


def http_body(document: Mapping[str, Any], raws: Sequence[bytes | memoryview] = ()) -> tuple[bytes, dict[str, str]]:
    """A body and the headers that describe it."""
    head = json.dumps(document, separators=(",", ":")).encode()
    if not raws:
        return head, {"content-type": "application/json"}
    return b"".join([head, *raws]), {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(head))}


def _json_data(name: str, array: Array) -> Any:
    try:
        return as_list(array.ravel())
    except UnicodeDecodeError:
        raise InvalidArgument(f"input '{name}' holds bytes that are not text, which JSON cannot carry") from None


def http_answer(body: bytes, header_length: int | None) -> Tensors:
    position = len(body) if header_length is None else header_length
    outputs = {}
    for entry in json.loads(body[:position]).get("outputs", ()):
        dtype, size = numpy_dtype(entry["datatype"]), (entry.get("parameters") or {}).get("binary_data_size")
        if size is None:
            outputs[entry["name"]] = _typed(entry["data"], dtype).reshape(entry["shape"])
        else:
            outputs[entry["name"]] = from_raw(body[position : (position := position + size)], dtype, entry["shape"])
    return outputs


def generate_answer(model: Model, event: Mapping[str, Any]) -> Tensors:
    """This route sends flat lists, so the shapes are lost."""
    return {
        name: _typed(value, model.outputs[name].dtype).reshape(-1)
        for name, value in event.items()
        if name in model.outputs and name not in _NOT_OUTPUTS
    }


def _typed(values: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject:
        return on_host(as_tensor(np.array(values, object)))
    return to_bfloat16(values) if dtype == BFLOAT16 else np.array(values, dtype)


def grpc_request(model: Model, query: Query) -> Any:
    request = message_class("ModelInferRequest")(model_name=model.name, model_version=model.version)
    for name, array in query.inputs.items():
        request.inputs.add(name=name, datatype=NAME_OF[array.dtype], shape=array.shape)
        request.raw_input_contents.append(bytes(to_raw(array)))
    for name, top in query.outputs.items():
        set_parameters(request.outputs.add(name=name), {"classification": top} if top else {})
    return set_parameters(request, query.parameters)


def set_parameters(message: Any, parameters: Parameters) -> Any:
    for key, value in parameters.items():
        setattr(message.parameters[key], _KINDS[type(value)], value)
    return message


def grpc_answer(response: Any) -> Tensors:
    outputs = {}
    for index, entry in enumerate(response.outputs):
        dtype, shape = numpy_dtype(entry.datatype), tuple(entry.shape)
        if response.raw_output_contents:
            outputs[entry.name] = from_raw(response.raw_output_contents[index], dtype, shape)
        else:
            kind = _CONTENTS.get(entry.datatype) or _CONTENTS.get(dtype.kind) or entry.datatype.lower()
            outputs[entry.name] = _typed(list(getattr(entry.contents, f"{kind}_contents", ())), dtype).reshape(shape)
    return outputs


def is_final(response: Any) -> bool:
    """A server that knows nothing of streams of responses sends one, unmarked."""
    return "triton_final_response" not in response.parameters or response.parameters["triton_final_response"].bool_param


def http_error(status: int, body: bytes) -> str:
    try:
        document = json.loads(body)
        return str(document.get("error") or document["detail"])
    except (ValueError, AttributeError, KeyError):
        return f"HTTP {status} {body[:200].decode(errors='replace')}".strip()
