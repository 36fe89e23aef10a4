"""Between the `ModelConfig` message and its JSON form."""

import contextlib
import functools
import struct
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from despina.base.errors import ConfigError, quote
from despina.config.diagnose import clash, is_map, is_repeated, unknown_enum, unknown_field, wanted_value
from despina.schema import message_class

Config = dict[str, Any]

# For these kinds of field, the Python type that can be assigned as it is.
_EXACT: dict[int, type] = {FieldDescriptor.TYPE_STRING: str, FieldDescriptor.TYPE_BOOL: bool} | dict.fromkeys(
    (FieldDescriptor.TYPE_INT32, FieldDescriptor.TYPE_INT64, FieldDescriptor.TYPE_UINT32, FieldDescriptor.TYPE_UINT64),
    int,
)


def normalise(config: Mapping[str, Any]) -> Config:
    """The full JSON form of a partial config. It shares nothing with its argument."""
    return to_dict(to_message(config))


def to_message(config: Mapping[str, Any]) -> Any:
    message = message_class("ModelConfig")()
    _fill(message, config, "")
    return message


def to_dict(message: Any, path: str = "") -> Config:
    # protobuf's own conversion quotes 64-bit integers, which Triton's does not.
    result: Config = {}
    for field in message.DESCRIPTOR.fields:
        value, where = getattr(message, field.name), _join(path, field.name)
        if is_map(field):
            inner = field.message_type.fields_by_name["value"]
            result[field.name] = {str(key): _plain(value[key], inner, f"{where}[{key}]") for key in sorted(value)}
        elif is_repeated(field):
            result[field.name] = [_plain(item, field, f"{where}[{index}]") for index, item in enumerate(value)]
        elif not field.has_presence or message.HasField(field.name):
            result[field.name] = _plain(value, field, where)
    return result


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _plain(value: Any, field: FieldDescriptor, path: str) -> Any:
    if field.message_type is not None:
        return to_dict(value, path)
    if field.enum_type is not None:
        if value not in field.enum_type.values_by_number:
            raise ConfigError(unknown_enum(value, field), path)
        return field.enum_type.values_by_number[value].name
    if field.type == field.TYPE_FLOAT:
        # 0.1 should read 0.1, not 0.10000000149011612.
        shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10))
        return next((each for each in shorter if struct.pack("f", each) == struct.pack("f", value)), value)
    return value


@functools.cache
def _fields_by_spelling(block: Descriptor) -> dict[str, FieldDescriptor]:
    return {name: field for field in block.fields for name in (field.name, field.camelcase_name)}


def _fill(message: Any, values: object, path: str) -> None:
    if not isinstance(values, Mapping):
        raise ConfigError(f"{quote(path) if path else 'a config'} must be an object, not {quote(values)}", path)
    message.SetInParent()
    block = message.DESCRIPTOR
    fields = _fields_by_spelling(block)
    for name, value in values.items():
        field = fields.get(name)
        where = _join(path, field.name if field else str(name))
        if field is None:
            raise ConfigError(unknown_field(str(name), block) + (f" (in {quote(path)})" if path else ""), where)
        if value is None or (type(value) is list and not value and is_repeated(field)):
            continue
        if field.containing_oneof and (rival := message.WhichOneof(field.containing_oneof.name)):
            raise ConfigError(clash(rival, field.name), where)
        if is_repeated(field) and not is_map(field) and not isinstance(value, (list, tuple)):
            value = [value]
        _set(message, field, value, where)


def _set(message: Any, field: FieldDescriptor, value: Any, path: str) -> None:
    target = getattr(message, field.name)
    if field.message_type is None:
        _set_scalars(message, field, value, path)
    elif not is_repeated(field):
        _fill(target, value, path)
    elif not is_map(field):
        for index, item in enumerate(value):
            _fill(target.add(), item, f"{path}[{index}]")
    elif not isinstance(value, Mapping):
        raise ConfigError(f"{quote(path)} must be an object, not {quote(value)}", path)
    else:
        parts = field.message_type.fields_by_name
        for key, item in value.items():
            entry, where = target.GetEntryClass()(), f"{path}[{key}]"
            _set(entry, parts["key"], key, where)
            _set(entry, parts["value"], item, where)
            if parts["value"].message_type is None:
                target[entry.key] = entry.value
            else:
                target[entry.key].CopyFrom(entry.value)


def _set_scalars(message: Any, field: FieldDescriptor, value: Any, path: str) -> None:
    if type(value) is _EXACT.get(field.type) and not is_repeated(field):
        # A load normalises its config several times on the event loop, and ParseDict is far slower than this.
        with contextlib.suppress(ValueError):
            setattr(message, field.name, value)
            return
    items = list(value) if is_repeated(field) else [value]
    if field.enum_type is not None and type(value) is not int:
        if str(value).upper() not in [choice.name for choice in field.enum_type.values]:
            raise ConfigError(f"{unknown_enum(value, field)} (in {quote(path)})", path)
        items = [str(value).upper()]
    elif field.type == field.TYPE_BOOL:
        items = [item == "true" if item in ("true", "false") else item for item in items]
    try:
        if not is_repeated(field) and isinstance(value, (list, tuple, Mapping)):
            raise TypeError
        json_format.ParseDict({field.name: items if is_repeated(field) else items[0]}, message)
    except (json_format.ParseError, TypeError, ValueError, OverflowError):
        raise ConfigError(f"{quote(path, 200)} takes {wanted_value(field)}, not {quote(value)}", path) from None
