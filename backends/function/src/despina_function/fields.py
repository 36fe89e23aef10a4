"""From one type hint to a tensor, with the conversions between the two. All choices are made here, at load."""

import collections.abc
import enum
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np

from despina.backend import Array, datatype_of
from despina_function import values

Convert = Callable[[Any], Any]

_OBJECT = np.dtype(object)
_NUMBERS: dict[Any, np.dtype[Any]] = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}
_CONSTRAINT_MODULES = ("msgspec", "pydantic", "annotated_types")
LISTS = (list, collections.abc.Sequence)

# A tensor's rows, by the field's form and whether there is a batch axis. An array is copied, so that the function may
# write to it and keep it.
_ROWS: dict[tuple[str, bool], Callable[[Array], list[Any]]] = {
    ("value", False): lambda tensor: tensor.tolist(),
    ("value", True): lambda tensor: tensor.ravel().tolist(),
    ("list", False): lambda tensor: [tensor.tolist()],
    ("list", True): lambda tensor: tensor.tolist(),
    ("array", False): lambda tensor: [tensor.copy()],
    ("array", True): lambda tensor: list(tensor.copy()),
}


@dataclass(frozen=True)
class Field:
    """How the values of one argument or result travel as a tensor."""

    dtype: np.dtype[Any]
    form: Literal["value", "list", "array"] = "value"
    dims: tuple[int, ...] = (1,)
    decode: Convert | None = None
    """From one row, as plain Python or an array, to the argument. It raises if the row is not valid."""
    encode: Convert | None = None
    """From one result to its row."""
    plain: dict[str, Any] = field(default_factory=dict)
    """Its entry in the metadata's `properties.plain`."""

    @property
    def datatype(self) -> str:
        return datatype_of(self.dtype)

    def reader(self, batch_axis: bool) -> Callable[[Array], list[Any]]:
        """A function from a request's tensor to the value of each of its rows."""
        rows = _ROWS[self.form, batch_axis]
        if (decode := self.decode) is None:
            return rows
        return lambda tensor: list(map(decode, rows(tensor)))

    def write(self, results: Sequence[Any]) -> Array:
        """A tensor with a row for each result."""
        if self.encode is not None:
            results = list(map(self.encode, results))
        tensor: Array = np.array(results, object) if self.dtype.hasobject else values.cast(results, self.dtype)
        shape = tensor.shape[1:]
        if self.form == "value":
            if shape:
                raise TypeError(f"expected one value, got shape {list(shape)}")
            return tensor[:, None]
        if len(shape) != len(self.dims) or any(
            want not in (-1, size) for want, size in zip(self.dims, shape, strict=True)
        ):
            advice = "; give the shape as in Annotated[NDArray[np.float32], (-1, 3)]" if self.form == "array" else ""
            raise TypeError(f"expected shape {list(self.dims)}, got {list(shape)}{advice}")
        return tensor


def unwrap(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type behind aliases and `Annotated`, and the annotations."""
    if typing.get_origin(hint) is Annotated:
        inner, annotations = unwrap(hint.__origin__)
        return inner, (*annotations, *hint.__metadata__)
    if hasattr(hint, "__supertype__"):
        return unwrap(hint.__supertype__)
    if type(hint).__name__ == "TypeAliasType":
        return unwrap(hint.__value__)
    return hint, ()


def without(hint: Any, unwanted: type) -> tuple[Any, bool]:
    """A union without its members of that class, and whether it had any."""
    inner, annotations = unwrap(hint)
    if typing.get_origin(inner) not in (typing.Union, types.UnionType):
        return hint, False
    members = typing.get_args(inner)
    kept = tuple(each for each in members if unwanted not in getattr(each, "__mro__", ()))
    if len(kept) in (0, len(members)):
        return hint, False
    rest: Any = typing.Union[kept]  # noqa: UP007
    return (Annotated[(rest, *annotations)] if annotations else rest), True


def field_for(hint: Any, *, output: bool, ragged: bool = True) -> Field:
    """Without `ragged`, all rows of a tensor must have one length, so a list goes as JSON."""
    inner, annotations = unwrap(hint)
    found = _value(inner)
    if found is None and values.is_array_type(inner):
        found = _array(inner, annotations)
    if found is None and ragged and typing.get_origin(inner) in LISTS:
        found = _list(inner)
    if found is None:
        found = _json(hint, output)
    elif not output and found.form != "array" and _has_constraints(hint):
        found = _constrained(found, hint)
    plain = dict(found.plain)
    if output and "media_type" in plain:
        plain["media_type"] = "image/png"
    for annotation in annotations:
        if isinstance(annotation, str) and "schema" in plain:
            plain["schema"] = plain["schema"] | {"description": annotation}
    return replace(found, plain=plain)


def _value(hint: Any) -> Field | None:
    """For a type whose values are single elements of a tensor."""
    if hint in (bool, int, float):
        kind = {bool: "boolean", int: "integer", float: "number"}[hint]
        return Field(_NUMBERS[hint], plain={"schema": {"type": kind}})
    if np.number in getattr(hint, "__mro__", ()) and (dtype := values.dtype_of(hint)).kind in "iuf":
        return Field(dtype, decode=dtype.type)
    if hint is str:
        return Field(_OBJECT, decode=_read_text, encode=_write_text, plain=_text({"type": "string"}))
    if hint is bytes:
        return Field(_OBJECT, encode=_write_bytes, plain={"encoding": "file"})
    if values.is_image_type(hint):
        plain = {"encoding": "file", "media_type": "image/*"}
        return Field(_OBJECT, decode=values.read_image, encode=values.write_image, plain=plain)
    if typing.get_origin(hint) is Literal:
        return _choice({choice: choice for choice in typing.get_args(hint)})
    is_enum = isinstance(hint, enum.EnumMeta) and enum.Flag not in hint.__mro__
    if is_enum and all(type(member.value) in (str, int) for member in hint):
        return _choice({member.value: member for member in hint})
    return None


def _text(schema: values.Schema) -> dict[str, Any]:
    return {"encoding": "text", "schema": schema}


def _read_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text, at byte {error.start}") from None


def _write_text(text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"expected str, got {type(text).__name__}")
    return text.encode()


def _write_bytes(data: object) -> bytes:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise TypeError(f"expected bytes, got {type(data).__name__}")
    return bytes(data)


def _choice(choices: dict[Any, Any]) -> Field | None:
    """`choices` maps what a client sends to what the function gets."""
    kinds = set(map(type, choices))
    if kinds not in ({str}, {int}):
        return None
    is_text = kinds == {str}
    elements = {choice: key.encode() if is_text else key for key, choice in choices.items()}
    arguments = {element: choice for choice, element in elements.items()}

    def look_up(table: dict[Any, Any], key: Any) -> Any:
        if key not in table:
            shown = key[:80].decode(errors="replace") if isinstance(key, bytes) else key
            raise ValueError(f"{shown!r} is not one of {', '.join(map(repr, choices))}")
        return table[key]

    schema = {"type": "string" if is_text else "integer", "enum": list(choices)}
    return Field(
        _OBJECT if is_text else _NUMBERS[int],
        decode=lambda element: look_up(arguments, element),
        encode=lambda choice: look_up(elements, choice),
        plain=_text(schema) if is_text else {"schema": schema},
    )


def _list(hint: Any) -> Field | None:
    item = _value(unwrap(typing.get_args(hint)[0])[0]) if typing.get_args(hint) else None
    if item is None:
        return None
    plain = dict(item.plain)
    if "schema" in plain:
        plain["schema"] = {"type": "array", "items": plain["schema"]}
    return Field(item.dtype, "list", (-1,), _for_each(item.decode), _for_each(item.encode), plain)


def _for_each(convert: Convert | None) -> Convert | None:
    if convert is None:
        return None

    def convert_all(items: Any) -> list[Any]:
        if isinstance(items, (str, bytes)):
            raise TypeError(f"expected a list, got {type(items).__name__}")
        return list(map(convert, items))

    return convert_all


def _array(hint: Any, annotations: tuple[Any, ...]) -> Field:
    dims = next((each for each in annotations if isinstance(each, tuple)), None)
    if dims is None:
        # As in `np.ndarray[tuple[int, Literal[3]], ...]`.
        axes = typing.get_args(typing.get_args(hint)[0]) if len(typing.get_args(hint)) == 2 else ()
        dims = (-1,) if not axes or ... in axes else tuple((typing.get_args(axis) or (-1,))[0] for axis in axes)
    if not dims or not all(type(size) is int and (size == -1 or size > 0) for size in dims):
        raise TypeError(f"its shape is {dims}, but must list sizes, with -1 for any")
    dtype = values.dtype_of(hint)
    if dtype.kind not in "biuf":
        raise TypeError(f"an array must hold numbers, not {dtype.name}; for text, use list[str]")
    return Field(dtype, "array", dims)


def _json(hint: Any, output: bool) -> Field:
    kind = values.json_type(hint, output=output)
    plain: dict[str, Any] = {"encoding": "json", "schema": kind.schema}
    return Field(_OBJECT, decode=kind.parse, encode=kind.dump, plain=plain)


def _has_constraints(hint: Any) -> bool:
    inner, annotations = unwrap(hint)
    own = any(type(each).__module__.startswith(_CONSTRAINT_MODULES) for each in annotations)
    return own or any(map(_has_constraints, typing.get_args(inner)))


def _constrained(found: Field, hint: Any) -> Field:
    """Have a library check such bounds as `Annotated[int, msgspec.Meta(ge=1)]`."""
    kind, decode = values.json_type(hint, output=False), found.decode
    checked = kind.check if decode is None else lambda row: kind.check(decode(row))
    plain = found.plain | {"schema": kind.schema} if "schema" in found.plain else found.plain
    return replace(found, decode=checked, plain=plain)
