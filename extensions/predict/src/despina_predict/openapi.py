"""OpenAPI operations for the predict routes: one for any model, and one with each loaded model's own schema."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.backend import Feature
from despina_predict.answers import has_labels, labels_span_row
from despina_predict.model import Model, Slot
from despina_predict.query import OPTIONS
from despina_predict.rows import InputReader, RowReader

Schema = dict[str, Any]

_JSON = "application/json"
_URL = {"type": "string", "pattern": "^data:"}
_UPLOAD = {"type": "string", "format": "binary"}
_LONGEST_EXAMPLE = 4096
_GREY_PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)


def _operation(description: str, request: Schema, answer: Schema, path: str = "") -> Schema:
    segments = {"model": {"type": "string"}, "version": {"type": "string", "pattern": "^[0-9]+$"}}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": segments[name]} for name in re.findall("{(.+?)}", path)
    ]
    parameters += [
        {"name": name, "in": "query", "schema": schema, "description": text} for name, (schema, text) in OPTIONS.items()
    ]
    failure = {_JSON: {"schema": _object({"error": {"type": "string"}})}}
    return {
        "tags": ["inference"],
        "description": description,
        "parameters": parameters,
        "requestBody": {"required": True, "content": request},
        "responses": {
            "200": {"description": "The answer", "content": answer},
            "default": {"description": "What went wrong", "content": failure},
        },
    }


def any_model(path: str, *, v1: bool) -> Schema:
    if v1:
        text = "Run a model on `instances` or `inputs`, as TensorFlow Serving and KServe v1 do."
        schema: Schema = {"type": "object", "properties": {"instances": {"type": "array"}, "inputs": {}}}
    else:
        text = "Run a model on an object whose keys name its inputs or features, or on a list of those."
        schema = {"type": ["object", "array"]}
    return _operation(text, {_JSON: {"schema": schema}}, {_JSON: {"schema": {}}}, path)


def one_model(model: Model) -> Schema:
    reader = RowReader(model)
    fields: Schema = {}
    uploads: Schema = {}
    example: dict[str, Any] = {}
    required: list[str] = []
    for each in reader.inputs:
        slot = each.slot
        if slot.feature_names:
            own = {feature.name: _feature(feature, slot) for feature in slot.features}
            values = {feature.name: _example_element(slot, feature) for feature in slot.features}
        else:
            own, values = {slot.name: _input(each)}, {slot.name: _example(each)}
            if each.takes_files and slot.encoding not in ("text", "json"):
                uploads[slot.name] = _UPLOAD
        fields |= own
        if not slot.optional:
            required += own
            example |= values
    row = _object(fields, list(dict.fromkeys(required))) | {"additionalProperties": False}
    outputs = {name: _output(slot) for name, slot in model.outputs.items()}
    answer = outputs.get(model.plain.get("answer", ""), _object(outputs))
    if model.decoupled:
        request: Schema = {_JSON: {"schema": row}}
        response = {"text/event-stream": {"schema": answer}}
    else:
        request = {_JSON: {"schema": {"anyOf": [row, {"type": "array", "items": row}]}}}
        response = {_JSON: {"schema": {"anyOf": [answer, {"type": "array", "items": answer}]}}}
    if not any(value is ... for value in example.values()):
        request[_JSON]["example"] = example
    if uploads:
        request["multipart/form-data"] = {"schema": row | {"properties": fields | uploads}}
    if (only := reader.only_input) is not None and only.name in uploads:
        usual = "image/*" if only.takes_images else "application/octet-stream"
        request[only.slot.plain.get("media_type", usual)] = {"schema": _UPLOAD}
    return _operation(model.plain.get("description") or f"Run model `{model.name}`.", request, response)


def _object(properties: Schema, required: list[str] | None = None) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def _element(slot: Slot) -> Schema:
    if slot.datatype == "BYTES":
        if slot.encoding == "json":
            return {}
        if slot.encoding == "file":
            return _URL
        return {"type": ["string", "null"] if "missing" in slot.plain else "string"}
    if slot.datatype == "BOOL":
        return {"type": "boolean"}
    if slot.dtype.kind in "iu":
        return {"type": "integer", "minimum": int(np.iinfo(slot.dtype).min), "maximum": int(np.iinfo(slot.dtype).max)}
    return {"type": ["number", "null"]}


def _nested(schema: Schema, dims: Sequence[int]) -> Schema:
    for size in reversed(dims):
        schema = {"type": "array", "items": schema} | ({} if size == -1 else {"minItems": size, "maxItems": size})
    return schema


def _feature(feature: Feature, slot: Slot) -> Schema:
    return {"enum": [*feature.categories, None]} if feature.categories else _element(slot)


def _input(reader: InputReader) -> Schema:
    slot = reader.slot
    if "schema" in slot.plain:
        return dict(slot.plain["schema"])
    schema = _nested(_element(slot), () if slot.is_scalar else slot.dims)
    if any(feature.categories for feature in slot.features):
        columns = [_feature(feature, slot) for feature in slot.features]
        schema = _nested({"type": "array", "prefixItems": columns}, slot.dims[:-1])
    return {"anyOf": [schema, _URL]} if reader.takes_files and slot.datatype != "BYTES" else schema


def _output(slot: Slot) -> Schema:
    if "schema" in slot.plain:
        return dict(slot.plain["schema"])
    if has_labels(slot):
        ranked = {"type": "array", "items": _object({"label": {"type": "string"}, "score": _element(slot)})}
        return ranked if labels_span_row(slot) else _nested(ranked, slot.dims[:-1])
    return _nested(_element(slot), () if slot.is_scalar else slot.dims)


def _example_element(slot: Slot, feature: Feature | None = None) -> Any:
    if feature is not None and feature.categories:
        return feature.categories[0]
    if slot.encoding == "file":
        return _GREY_PIXEL if slot.plain.get("media_type", "").startswith("image/") else "data:;base64,SGVsbG8="
    return {"BYTES": "Hello", "BOOL": True}.get(slot.datatype, 1)


def _example(reader: InputReader) -> Any:
    """An ellipsis if it would be too long."""
    slot = reader.slot
    if "example" in slot.plain:
        return slot.plain["example"]
    dims = [] if slot.is_scalar else [abs(size) for size in slot.dims]
    if reader.takes_images and (len(dims) > 2 or math.prod(dims) > _LONGEST_EXAMPLE):
        return _GREY_PIXEL
    if math.prod(dims) > _LONGEST_EXAMPLE:
        return ...
    example = _example_element(slot)
    if slot.features:
        example, dims = [_example_element(slot, feature) for feature in slot.features], dims[:-1]
    for size in reversed(dims):
        example = [example] * size
    return example
