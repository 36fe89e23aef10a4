"""What the log options mean in a Python program."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from despina_embed.enums import LogLevel
from despina_embed.options import Options, log_settings


def python_log_settings(options: Options) -> dict[str, Any]:
    """A chattier level switches on the quieter ones. With none on, the log is left to Python's `logging`."""
    settings, wanted = log_settings(options), False
    for level in ("log_verbose", "log_info", "log_warning", "log_error"):
        if wanted:
            settings[level] = True
        wanted = bool(settings[level])
    return settings if wanted or options.log_file else {}


@contextlib.contextmanager
def calling_back(options: Options) -> Iterator[None]:
    """Pass each line to the `log_callback`, if there is one."""
    callback, log = options.log_callback, logging.getLogger("despina")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            assert callback is not None
            with contextlib.suppress(Exception):
                callback(_level(record.levelno), record.filename, record.lineno, record.created, record.getMessage())

    handler = Forward()
    if callback is not None:
        log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def _level(number: int) -> LogLevel:
    if number < logging.WARNING:
        return LogLevel.VERBOSE if number < logging.INFO else LogLevel.INFO
    return LogLevel.WARN if number < logging.ERROR else LogLevel.ERROR
