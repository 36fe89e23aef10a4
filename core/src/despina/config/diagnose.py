"""Says in plain words why protobuf refused a config's text."""

import re
import unicodedata
from collections.abc import Iterator

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from despina.base.errors import quote
from despina.base.text import LFS_POINTER
from despina.config.outline import Node, Stop, Token, outline, tokens
from despina.config.vocabulary import CONFIG, clash, is_map, is_repeated, unknown_enum, unknown_field, wanted_value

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


def syntax_fault(stop: Stop, text: str) -> str:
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
