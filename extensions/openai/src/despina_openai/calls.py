"""Separates a choice's text into content and tool calls, as the deltas of a chat stream."""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from despina_openai.markers import Scanner
from despina_openai.schema import Object


@dataclass(frozen=True)
class Format:
    marker: str
    """What opens the calls. With none, they are the whole answer."""
    filler: re.Pattern[str]
    """What stands around and between their JSON objects."""


FORMATS = {
    "hermes": Format("<tool_call>", re.compile(r"(?:\s|</?tool_call>)*")),
    "mistral": Format("[TOOL_CALLS]", re.compile(r"(?:\[TOOL_CALLS\]|[\s\[\],])*")),
    "llama": Format("", re.compile(r"(?:<\|python_tag\|>|[\s;])*")),
}
REQUIRED = Format("[", re.compile(r"[\s\[\],]*"))

_LLAMA_STARTS = ("{", "<|python_tag|>")
_DECODER = json.JSONDecoder()


class ContentParser:
    """For an answer that is all content."""

    called = False

    def feed(self, text: str, last: bool) -> Object:
        return {"content": text} if text else {}


class NamedCallParser(ContentParser):
    """For an answer that is all arguments."""

    def __init__(self, name: str) -> None:
        self._name = name

    def feed(self, text: str, last: bool) -> Object:
        call = {"index": 0, "function": {"arguments": text}} if self.called else _call(0, self._name, text)
        self.called = True
        return {"tool_calls": [call]}


class ToolCallParser(ContentParser):
    """Content passes at once. Calls wait for the end, since text that proves not to be one must still be content."""

    def __init__(self, style: Format, names: Collection[str], most: int | None) -> None:
        self._style = style
        self._names = names
        self._most = most
        self._scanner = Scanner([style.marker] if style.marker else _LLAMA_STARTS)
        self._plain = False

    def feed(self, text: str, last: bool) -> Object:
        if self._plain:
            return super().feed(text, last)
        content = self._scanner.feed(text)
        if content.strip() and not self._style.marker:
            self._plain = True
            return {"content": content + self._scanner.held}
        if not last:
            return super().feed(content, last)
        calls, rest = self._parse(self._scanner.held) if self._scanner.found else ([], self._scanner.held)
        self.called = bool(calls)
        return super().feed(content + rest, last) | ({"tool_calls": calls[: self._most]} if calls else {})

    def _parse(self, text: str) -> tuple[list[Object], str]:
        """The calls at the start of `text`, and what follows them."""
        calls: list[Object] = []
        end = 0
        while (start := self._skip(text, end)) < len(text):
            try:
                found, after = _DECODER.raw_decode(text, start)
                arguments = found.get("arguments", found.get("parameters", {}))
                if isinstance(arguments, str):
                    arguments = msgspec.json.decode(arguments)
                if found["name"] not in self._names or not isinstance(arguments, dict):
                    break
                calls.append(_call(len(calls), found["name"], msgspec.json.encode(arguments).decode()))
            except (ValueError, AttributeError, KeyError, TypeError, RecursionError, msgspec.MsgspecError):
                break
            end = after
        return calls, text[start:] if calls else text

    def _skip(self, text: str, position: int) -> int:
        filler = self._style.filler.match(text, position)
        return filler.end() if filler else position


def _call(index: int, name: str, arguments: str) -> Object:
    # Mistral's templates insist on nine letters or digits.
    identifier = secrets.token_hex(5)[:9]
    return {"index": index, "id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}
