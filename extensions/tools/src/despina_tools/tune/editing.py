"""Changes fields in a config's text, and leaves its comments and layout alone."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from despina.plugins.config import parse_text

_TOKEN = re.compile(r""" \#[^\n]* | "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' | [\w.+-]+ | \S """, re.VERBOSE)
_CLOSERS = {"{": "}", "<": ">"}


@dataclass
class _Field:
    """`value` to `end` spans its value, a list's brackets included."""

    name: str
    start: int
    value: int
    end: int
    blocks: list["_Block"]


@dataclass
class _Block:
    start: int
    end: int = 0
    """Where its closing brace is."""
    fields: list[_Field] = field(default_factory=list)

    def named(self, name: str) -> list[_Field]:
        return [each for each in self.fields if each.name == name]

    def inner(self, name: str) -> list["_Block"]:
        return [block for each in self.named(name) for block in each.blocks]


def parse(text: str) -> dict[str, Any]:
    return parse_text(text, "config.pbtxt").config


def set_field(text: str, path: Sequence[str], value: str | None) -> str:
    """Set a field, or with None remove it. The blocks on its path are made if need be. The text must be valid."""
    block, depth = _outline(text), 0
    while depth < len(path) - 1 and (inner := block.inner(path[depth])):
        block, depth = inner[0], depth + 1
    if depth == len(path) - 1 and (found := block.named(path[-1])):
        for each in reversed(found if value is None else found[1:]):
            text = _remove(text, each)
        return text if value is None else text[: found[0].value] + value + text[found[0].end :]
    if value is None:
        return text
    addition = f"{path[-1]}: {value}" if value != "{ }" else f"{path[-1]} {value}"
    for name in reversed(path[depth:-1]):
        addition = f"{name} {{ {addition} }}"
    return _insert(text, block, addition)


def set_parameter(text: str, key: str, value: str) -> str:
    root = _outline(text)
    for entry in root.inner("parameters"):
        if any(text[each.value : each.end].strip("\"'") == key for each in entry.named("key")):
            old = [found for block in entry.inner("value") for found in block.named("string_value")]
            if old:
                return text[: old[0].value] + json.dumps(value) + text[old[0].end :]
    return _insert(text, root, f"parameters {{ key: {json.dumps(key)} value {{ string_value: {json.dumps(value)} }} }}")


def _remove(text: str, found: _Field) -> str:
    before, after = text[: found.start].rstrip(" \t"), re.sub(r"^[ \t]*[,;]?", "", text[found.end :])
    alone = before[-1:] in ("", "\n") and after.lstrip(" \t")[:1] == "\n"
    return before + after.partition("\n")[2] if alone else before + after


def _insert(text: str, block: _Block, addition: str) -> str:
    before, after = text[: block.end], text[block.end :]
    if not after:
        if before and not before.endswith("\n"):
            before += "\n"
        return f"{before}{addition}\n"
    line = before.rpartition("\n")[2]
    if line.strip():
        return f"{before.rstrip(' ')} {addition} {after}"
    return f"{before}  {addition}\n{line}{after}"


def _outline(text: str) -> _Block:
    tokens = [match for match in _TOKEN.finditer(text) if not match[0].startswith("#")]
    root = _block(tokens[::-1], 0, "")
    root.end = len(text)
    return root


def _block(stack: list[re.Match[str]], start: int, closer: str) -> _Block:
    block = _Block(start)
    while stack:
        name = stack.pop()
        if name[0] == closer:
            block.end = name.start()
            break
        if name[0] in ",;":
            continue
        if stack[-1][0] == ":":
            stack.pop()
        begins, blocks = stack[-1].start(), list[_Block]()
        block.fields.append(_Field(name[0], name.start(), begins, max(_value(stack, blocks)), blocks))
    return block


def _value(stack: list[re.Match[str]], blocks: list[_Block]) -> Iterator[int]:
    """Consume a value, and yield where each of its parts ends."""
    token = stack.pop()
    yield token.end()
    if token[0] in _CLOSERS:
        blocks.append(_block(stack, token.start(), _CLOSERS[token[0]]))
        yield blocks[-1].end + 1
    elif token[0] == "[":
        while stack[-1][0] != "]":
            yield from _value(stack, blocks)
        yield stack.pop().end()
    elif token[0][0] in "\"'":
        while stack and stack[-1][0][0] in "\"'":
            yield stack.pop().end()
