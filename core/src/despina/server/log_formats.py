"""Turns a log record into text that no message can break out of.

Besides its message, a record may carry `request_id`, `fields` (plain data by name) and `block` (lines, such as a
table, to show as they are).
"""

import json
import logging
import re
import time
from typing import Any

FORMATS = ("default", "ISO8601", "JSON")

_INDENT = "    "
# Controls, line separators, overrides of the writing direction, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WORD = re.compile(r"[\w./:@+\-\[\]]+", re.ASCII)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


def _defused(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _json(value: Any) -> str:
    return _defused(_encode(value))


def _word(value: Any) -> str:
    return value if isinstance(value, str) and _WORD.fullmatch(value) else _json(value)


class Formatter(logging.Formatter):
    def __init__(self, style: str) -> None:
        super().__init__()
        self._chosen = style

    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info and not record.exc_text:
            record.exc_text = self.formatException(record.exc_info)
        return self._object(record) if self._chosen == "JSON" else self._lines(record)

    def _object(self, record: logging.LogRecord) -> str:
        block = getattr(record, "block", "")
        entry = {
            "time": f"{_clock('%Y-%m-%dT%H:%M:%S', record)}.{_micros(record)}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "source": f"{record.filename}:{record.lineno}",
            "message": record.getMessage() + (block and "\n" + block),
        }
        optional = {"request_id": getattr(record, "request_id", ""), "traceback": record.exc_text}
        entry.update((key, value) for key, value in optional.items() if value)
        for key, value in getattr(record, "fields", {}).items():
            entry.setdefault(key, value)
        return _json(entry)

    def _lines(self, record: logging.LogRecord) -> str:
        level = "E" if record.levelno >= logging.ERROR else "W" if record.levelno >= logging.WARNING else "I"
        if self._chosen == "ISO8601":
            start = f"{_clock('%Y-%m-%dT%H:%M:%SZ', record)} {level}"
        else:
            start = f"{level}{_clock('%m%d %H:%M:%S', record)}.{_micros(record)}"
        message = record.getMessage()
        if request_id := getattr(record, "request_id", ""):
            message = f"[request id: {request_id}] {message}"
        fields = "".join(f" {key}={_word(value)}" for key, value in getattr(record, "fields", {}).items())
        lines = [f"{start} {record.process} {_defused(record.filename)}:{record.lineno}] {_json(message)}{fields}"]
        for block in (getattr(record, "block", ""), record.exc_text):
            if block:
                # No record starts with a space, so none can be forged from here.
                lines += [_INDENT + _defused(line.expandtabs()) for line in block.rstrip().split("\n")]
        return "\n".join(lines)


def _clock(pattern: str, record: logging.LogRecord) -> str:
    return time.strftime(pattern, time.gmtime(record.created))


def _micros(record: logging.LogRecord) -> str:
    return f"{int(record.created % 1 * 1e6):06d}"
