"""Carries a child process's log lines to the server, which owns their format and their file."""

import json
import logging
from collections.abc import Callable
from typing import Any

from despina.ipc.channel import Channel

_FIELDS = (
    *("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName"),
    *("process", "exc_text", "request_id", "fields", "block"),
)


class LogForwarder(logging.Handler):
    """The child's end."""

    def __init__(self, send: Callable[[str, Any], object]) -> None:
        """`send` is a channel's, in a form that any thread may call."""
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Sets `message` and `exc_text`.
            fields = {name: value for name in _FIELDS if (value := getattr(record, name, None)) is not None}
            self._send("log", json.loads(json.dumps({**fields, "msg": record.message}, default=str)))
        except Exception:
            self.handleError(record)


def accept_logs(channel: Channel, *, apply_levels: bool = False) -> None:
    """The server's end. `apply_levels` is for a child that is not told of the server's log level."""

    def handle(fields: dict[str, Any]) -> None:
        logger = logging.getLogger(fields["name"])
        if not apply_levels or logger.isEnabledFor(fields["levelno"]):
            logger.handle(logging.makeLogRecord(fields))

    channel.on("log", handle)
