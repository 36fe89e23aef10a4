"""Finds one field in an XGBoost file without decoding its trees, which may take gigabytes as Python objects."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

# UBJSON's markers for numbers.
_NUMBERS = {b"i": "i1", b"U": "u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


class Field(NamedTuple):
    value: Any
    start: int
    end: int


def find_field(content: str | bytes, key: str, kind: type) -> Field | None:
    """The first value of that type under that key, at any depth. Text is JSON, and bytes are UBJSON."""
    fields = _in_json(content, key) if isinstance(content, str) else _in_ubjson(content, key)
    return next((field for field in fields if isinstance(field.value, kind)), None)


def _in_json(text: str, key: str) -> Iterator[Field]:
    for match in re.finditer(rf'"{key}"\s*:\s*', text):
        value, end = json.JSONDecoder().raw_decode(text, match.end())
        yield Field(value, match.end(), end)


def _in_ubjson(content: bytes, key: str) -> Iterator[Field]:
    for match in re.finditer(re.escape(b"L" + len(key).to_bytes(8) + key.encode()), content):
        # A string, such as a feature's name, is written as a key is, after an S.
        if content[match.start() - 1] != ord("S"):
            reader = _Reader(content, match.end())
            yield Field(reader.value(), match.end(), reader.position)


class _Reader:
    """The part of UBJSON that XGBoost writes."""

    def __init__(self, content: bytes, position: int) -> None:
        self._content = content
        self.position = position

    def value(self) -> Any:
        marker = self._take(1)
        if marker in _NUMBERS:
            return self._numbers(marker, 1)[0]
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == b"S":
            return self._string()
        if marker == b"{":
            members = {}
            while not self._skip(b"}"):
                key = self._string()
                members[key] = self.value()
            return members
        if marker == b"[":
            element = self._take(1) if self._skip(b"$") else None
            if self._skip(b"#"):
                count = self.value()
                return self._numbers(element, count) if element else [self.value() for _ in range(count)]
        raise ValueError(f"it is damaged at byte {self.position}")

    def _string(self) -> str:
        return self._take(self.value()).decode(errors="replace")

    def _numbers(self, marker: bytes, count: int) -> list[Any]:
        dtype = np.dtype(_NUMBERS[marker])
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _skip(self, marker: bytes) -> bool:
        found = self._content.startswith(marker, self.position)
        self.position += found
        return found

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if not start <= self.position <= len(self._content):
            raise ValueError("the file is cut short")
        return self._content[start : self.position]
