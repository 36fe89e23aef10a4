"""Says in plain words why a config was refused, whether it is protobuf text or JSON."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from despina.base.errors import quote, suggest
from despina.base.text import LFS_POINTER
from despina.config.outline import Node, SyntaxFault, Token, outline, tokens
from despina.schema import POOL

CONFIG: Descriptor = POOL.FindMessageTypeByName("inference.ModelConfig")


def is_map(field: FieldDescriptor) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def is_repeated(field: Any) -> bool:
    # protobuf 6 deprecates `label`, and protobuf 5 has nothing else.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def unknown_field(name: str, block: Descriptor) -> str:
    message = f"unknown field {quote(name)}"
    if block.name in ("InputMapEntry", "OutputMapEntry"):
        side = block.name.removesuffix("MapEntry").lower()
        form = f'{side}_map {{ key: "NAME_IN_THE_STEP" value: "NAME_IN_THE_ENSEMBLE" }}'
        return f"{message}; a step's maps take only 'key' and 'value', once for each tensor: {form}"
    if block.name == "ParametersEntry" and block.containing_type is CONFIG:
        return f'{message}; write each parameter as parameters {{ key: "NAME" value {{ string_value: "TEXT" }} }}'
    if name == "shape" and "dims" in block.fields_by_name:
        return f"{message}; did you mean 'dims'?"
    # A block that has such a field is the likelier to be meant if it lies inside this one.
    places = list(_blocks_with(name, block, "")) or list(_blocks_with(name, CONFIG, ""))
    if places and not difflib.get_close_matches(name, list(block.fields_by_name), cutoff=0.85):
        if "" in places:
            return f"{message} here; it belongs at the top level (is a '}}' missing above?)"
        return f"{message} here; it belongs inside {' or '.join(map(repr, sorted(places, key=len)[:2]))}"
    names = [field.name for field in block.fields]
    return message + (suggest(name, names) or f"; the fields here are {', '.join(names) or 'none'}")


def _blocks_with(name: str, block: Descriptor, path: str) -> Iterator[str]:
    for field in block.fields:
        if field.name == name:
            yield path
        if field.message_type is not None:
            yield from _blocks_with(name, field.message_type, f"{path}.{field.name}".lstrip("."))


def unknown_enum(value: object, field: FieldDescriptor) -> str:
    assert field.enum_type is not None
    names = [choice.name for choice in field.enum_type.values if choice.name != "TYPE_INVALID"]
    word = str(value).upper()
    # Spellings from the wire protocol and from numpy.
    word = re.sub(r"(?<!B)FLOAT$", "FP32", word).replace("DOUBLE", "FP64").replace("HALF", "FP16")
    word = word.replace("BYTES", "STRING").replace("BFLOAT", "BF").replace("FLOAT", "FP")
    exact = [name for name in names if name == word or name.endswith(f"_{word}")]
    hint = suggest(exact[0] if exact else word, names) or f"; it must be one of {', '.join(names)}"
    return f"{quote(value)} is not a value of '{field.name}'{hint}"


def clash(first: str, second: str) -> str:
    return f"'{second}' cannot be set together with '{first}'; keep one of them"


def wanted_value(field: FieldDescriptor) -> str:
    if field.name in ("dims", "shape"):
        return "whole numbers (-1 for any size)"
    return {
        field.TYPE_BOOL: "true or false",
        field.TYPE_STRING: "text in quotes",
        field.TYPE_FLOAT: "a number",
        field.TYPE_DOUBLE: "a number",
        field.TYPE_UINT32: "a whole number from 0 to 2^32 - 1",
        field.TYPE_UINT64: "a whole number from 0 to 2^64 - 1",
        field.TYPE_INT32: "a whole number that fits in 32 bits",
        field.TYPE_ENUM: "a bare name",
        field.TYPE_MESSAGE: "a block in braces",
    }.get(field.type, "a whole number")


Fault = tuple[int, str]

_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"


def diagnose(text: str) -> Fault | None:
    """The line and the cause of the first fault."""
    if text.startswith(LFS_POINTER):
        return 1, "this is a Git LFS pointer, not the config; run `git lfs pull`"
    if re.match(r'\s*\{\s*"', text):
        return 1, 'this is JSON, but config.pbtxt is protobuf text, such as: name: "x" max_batch_size: 8'
    found = outline(text)
    fault = next(field_faults(found.root, CONFIG), None)
    if fault is None and found.stop is not None:
        return found.stop.token.line, syntax_fault(found.stop, text)
    return fault


def syntax_fault(stop: SyntaxFault, text: str) -> str:
    token = stop.token
    if token.kind == "placeholder":
        names = list(dict.fromkeys(each.text for each in tokens(text) if each.kind == "placeholder"))
        more = ", ..." if len(names) > 9 else ""
        others = f" (also unfilled: {', '.join(names[1:9])}{more})" if names[1:] else ""
        return _unfilled(token) + others
    if token.kind == "stray":
        if token.text in _CURLY_QUOTES:
            return f'{token.text} is a typographic quote, as word processors and web pages write them; use a plain "'
        if token.text[0] in "\"'":
            return f"the text {quote(token.text)} has no closing quote on its line"
        if token.text in ("//", "/*"):
            return f"comments start with '#', not '{token.text}'"
        if not token.text.isascii() or not token.text.isprintable():
            name = unicodedata.name(token.text, "a control character")
            return f"expected {stop.expected} but found the character U+{ord(token.text):04X} ({name})"
    return f"expected {stop.expected} but found {quote(token.text) if token.text else 'the end of the file'}"


def _unfilled(token: Token) -> str:
    return f"{quote(token.text)} looks like a template's placeholder that was never filled in"


def field_faults(parent: Node, block: Descriptor) -> Iterator[Fault]:
    seen: dict[str, Node] = {}
    for node in parent.children or ():
        field = block.fields_by_name.get(node.name)
        if field is None:
            yield node.line, unknown_field(node.name, block)
            continue
        if not is_repeated(field):
            if node.listed:
                yield node.line, f"'{node.name}' takes one value, not a list"
            first = seen.setdefault(field.containing_oneof.name if field.containing_oneof else node.name, node)
            if first.name != node.name:
                yield node.line, f"{clash(first.name, node.name)} ('{first.name}' is on line {first.line})"
            elif first is not node:
                hint = f"; give each entry its own '{parent.name}' block" if block.GetOptions().map_entry else ""
                yield node.line, f"'{node.name}' is set twice, here and on line {first.line}{hint}"
        if node.children is not None:
            if field.message_type is None:
                yield node.line, f"'{node.name}' takes {wanted_value(field)}, not a block"
            else:
                yield from field_faults(node, field.message_type)
        elif node.value is not None and (message := _bad_value(node.value, field, block)):
            yield node.value.line, message


def _bad_value(token: Token, field: FieldDescriptor, block: Descriptor) -> str:
    if field.enum_type is not None and token.kind == "word":
        numbers = map(str, field.enum_type.values_by_number)
        if token.text in field.enum_type.values_by_name or token.text in numbers:
            return ""
        return unknown_enum(token.text, field)
    try:
        text_format.Parse(f"{field.name}: {token.text}", message_factory.GetMessageClass(block)())
    except (text_format.ParseError, ValueError):
        wanted = f"'{field.name}' takes {wanted_value(field)}"
        if field.message_type is not None and field.message_type.name == "ModelParameter":
            return f"{wanted}: value {{ string_value: {token.text[:80]} }}"
        if is_map(field):
            return f"{wanted}: {field.name} {{ key: ... value: ... }}"
        if field.type == field.TYPE_STRING and token.kind == "string":
            return f"{quote(token.text)} has a bad escape; write a backslash as \\\\"
        if field.type != field.TYPE_STRING and re.fullmatch(r"(?!TRUE$|FALSE$)_*[A-Z][A-Z0-9_]*", token.text):
            return f"{_unfilled(token)}; {wanted}"
        return f"{wanted}, not {token.text[:80]}"
    return ""
