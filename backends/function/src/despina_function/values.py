"""Nested values as JSON, and pictures as files.

The libraries are imported only for the hints that need them, since a model's own environment may have only numpy.
"""

import base64
import dataclasses
import enum
import functools
import importlib.util
import io
import json
import sys
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from despina.backend import IMAGE_FORMATS, open_image

Schema = dict[str, Any]

MAX_PIXELS = 40_000_000


class JsonType(NamedTuple):
    """What a library makes of one type hint. The first two raise if the value does not fit."""

    parse: Callable[[bytes], Any]
    check: Callable[[Any], Any]
    dump: Callable[[Any], bytes]
    schema: Schema


def json_type(hint: Any, *, output: bool) -> JsonType:
    """Raises `TypeError` if JSON cannot hold the type."""
    has_msgspec = importlib.util.find_spec("msgspec") is not None
    if any(map(_is_for_pydantic, _types_in(hint))) or (not has_msgspec and importlib.util.find_spec("pydantic")):
        return _by_pydantic(hint, output)
    if has_msgspec:
        return _written_by_msgspec(hint) if output else _by_msgspec(hint)
    if output or hint is Any:
        return JsonType(json.loads, lambda value: value, dump_json, {})
    raise TypeError("checking it needs msgspec or pydantic; add one to the model's environment")


def _types_in(hint: Any) -> list[Any]:
    """The hint, and every type and annotation inside it."""
    found = [hint]
    for each in found:
        parts = list(typing.get_args(each))
        has_fields = dataclasses.is_dataclass(each) or hasattr(each, "__required_keys__") or hasattr(each, "_fields")
        if has_fields and isinstance(each, type) and not parts:
            parts = list(typing.get_type_hints(each, include_extras=True).values())
        found += [part for part in parts if part not in found]
    return found


def _is_for_pydantic(hint: Any) -> bool:
    module = getattr(hint, "__module__", None) or ""
    return hasattr(hint, "__pydantic_validator__") or module.startswith(("pydantic", "annotated_types"))


def _by_msgspec(hint: Any) -> JsonType:
    import msgspec

    decode = msgspec.json.Decoder(hint, dec_hook=_from_plain).decode
    classes = filter(dataclasses.is_dataclass, _types_in(hint))
    defaults = any(field.default is not dataclasses.MISSING for each in classes for field in dataclasses.fields(each))
    return JsonType(
        (lambda data: _with_defaults(decode(data))) if defaults else decode,
        functools.partial(msgspec.convert, type=hint),
        msgspec.json.Encoder(enc_hook=_to_plain).encode,
        _inlined(msgspec.json.schema(hint, schema_hook=_custom_schema)),
    )


def _with_defaults(value: Any) -> Any:
    """msgspec leaves an absent field's default on the dataclass, and would leave it out if the value were returned."""
    parts: Iterable[Any] = ()
    if isinstance(value, (list, tuple, set, frozenset)):
        parts = value
    elif isinstance(value, dict):
        parts = value.values()
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        for name, part in fields.items():
            object.__setattr__(value, name, part)  # It may be frozen.
        parts = fields.values()
    for part in parts:
        if not isinstance(part, (str, int, float)):
            _with_defaults(part)
    return value


def _written_by_msgspec(hint: Any) -> JsonType:
    import msgspec

    try:
        return _by_msgspec(hint)
    except TypeError:
        # It writes more than it reads or describes, such as a union of two dataclasses.
        return JsonType(json.loads, lambda value: value, msgspec.json.Encoder(enc_hook=_to_plain).encode, {})


def _by_pydantic(hint: Any, output: bool) -> JsonType:
    import pydantic

    def naming_the_field(validate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def validated(value: Any) -> Any:
            try:
                return validate(value)
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
                raise ValueError(f"{first['msg']} - at `${path}`" if path else first["msg"]) from None

        return validated

    adapter = pydantic.TypeAdapter(hint)
    return JsonType(
        naming_the_field(adapter.validate_json),
        naming_the_field(adapter.validate_python),
        functools.partial(adapter.dump_json, by_alias=True, fallback=_to_plain),
        _inlined(adapter.json_schema(mode="serialization" if output else "validation")),
    )


def dump_json(value: Any) -> bytes:
    """Write a value of any type, with the standard library alone."""
    return json.dumps(value, default=_to_plain, allow_nan=False, separators=(",", ":")).encode()


def _to_plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if is_image_type(type(value)):
        return f"data:image/png;base64,{base64.b64encode(write_image(value)).decode()}"
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _from_plain(hint: Any, value: Any) -> Any:
    if is_array_type(hint):
        return cast(value, dtype_of(hint))
    if is_image_type(hint) and isinstance(value, str):
        return read_image(base64.b64decode(value.rpartition(",")[2], validate=True))
    raise TypeError(f"expected a data: URL, got {type(value).__name__}")


def _custom_schema(hint: Any) -> Schema:
    if is_array_type(hint):
        return {"type": "array"}
    if is_image_type(hint):
        return {"type": "string", "contentMediaType": "image/*"}
    raise TypeError(f"JSON cannot hold a {getattr(hint, '__name__', hint)}")


def _inlined(schema: Schema) -> Schema:
    """Without references, so that it can be put inside another document. Where a type holds itself, anything goes."""
    definitions = schema.pop("$defs", {})

    def expand(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("$ref"), str):
            name = node["$ref"].rpartition("/")[2]
            rest = {key: value for key, value in node.items() if key != "$ref"}
            return {} if name in inside else expand(definitions[name] | rest, (*inside, name))
        # A discriminator's mapping is made of references.
        has_mapping = "mapping" in node.get("discriminator", ())
        return {key: expand(value, inside) for key, value in node.items() if key != "discriminator" or not has_mapping}

    expanded: Schema = expand(schema, ())
    return expanded


def example_of(schema: Schema) -> Any:
    """A value of the right form, for the API's documentation."""
    if "default" in schema or "const" in schema:
        return schema.get("default", schema.get("const"))
    if choices := schema.get("examples") or schema.get("enum"):
        return choices[0]
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return example_of(choices[0])
    kind = schema.get("type")
    if kind == "object":
        return {name: example_of(part) for name, part in schema.get("properties", {}).items()}
    if kind == "array":
        items = schema.get("prefixItems") or [schema.get("items") or {}] * schema.get("minItems", 1)
        return list(map(example_of, items))
    if kind in ("integer", "number"):
        return schema.get("minimum", schema.get("maximum", schema.get("exclusiveMinimum", 0) + 1))
    return {"boolean": True, "null": None}.get(str(kind), "text")


# Arrays.


def is_array_type(hint: Any) -> bool:
    origin = typing.get_origin(hint) or hint
    # In later releases of numpy, `NDArray` is an alias that is not expanded.
    return origin is np.ndarray or getattr(origin, "__name__", "") == "NDArray"


def dtype_of(hint: Any) -> np.dtype[Any]:
    """The dtype of an array's hint or a numpy scalar's. It is float64 where the hint leaves it open."""
    scalar: Any = (typing.get_args(hint) or (Any,))[-1] if is_array_type(hint) else hint
    if typing.get_origin(scalar) is np.dtype:
        scalar = typing.get_args(scalar)[0]
    scalar = typing.get_origin(scalar) or scalar
    if scalar in (np.integer, np.signedinteger):
        return np.dtype(np.int64)
    if scalar is Any or not isinstance(scalar, type) or scalar in (np.floating, np.number, np.generic):
        return np.dtype(np.float64)
    return np.dtype(scalar)


def cast(values: Any, dtype: np.dtype[Any]) -> Any:
    """A new array of that type. Floats may be rounded, but nothing else may change."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in {"b": "b", "f": "biuf"}.get(dtype.kind, "biu"):
        found = {"U": "text", "S": "bytes", "O": "None, or another object"}.get(array.dtype.kind, array.dtype.name)
        raise TypeError(f"expected {dtype.name}, got {found}")
    result = array.astype(dtype)
    if dtype.kind in "iu" and array.dtype != dtype and not np.array_equal(result, array):
        raise ValueError(f"a value is outside the range of {dtype.name}")
    return result


# Pictures.


def is_image_type(hint: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    # `from PIL import Image` gives the module, which is often written where its class is meant.
    return module is not None and (hint is module or module.Image in getattr(hint, "__mro__", ()))


def read_image(data: bytes) -> Any:
    """Decode a picture, and turn it upright."""
    from PIL import ImageOps, UnidentifiedImageError

    try:
        image = open_image(data)
    except UnidentifiedImageError:
        raise ValueError(f"it is not a picture in one of {', '.join(IMAGE_FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"the picture has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def write_image(image: Any) -> bytes:
    if not is_image_type(type(image)):
        raise TypeError(f"expected a PIL image, got {type(image).__name__}")
    if image.mode in ("CMYK", "YCbCr", "HSV"):
        image = image.convert("RGB")
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
