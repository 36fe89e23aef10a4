"""Where the server's log goes, and the settings that change while it runs."""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any

from despina.base.control import ChangeLogSettings, CountDroppedLogLines
from despina.base.errors import InvalidArgument, Unsupported, quote
from despina.base.settings import refuse_unknown, setting
from despina.server.log_formats import FORMATS, Formatter
from despina.server.log_writer import LogFile, LogWriter, StandardError

log = logging.getLogger("despina")
_access = logging.getLogger("despina.access")


@dataclass(frozen=True)
class LogSettings:
    """Logs"""

    log_verbose: int = setting(0, "above 0, log details too", most=2**32 - 1, value="LEVEL")
    log_info: bool = setting(True, "log what the server does")
    log_warning: bool = setting(True, "log warnings")
    log_error: bool = setting(True, "log errors")
    log_format: str = setting("default", "default, ISO8601 or JSON", value="FORMAT")
    log_file: str = setting("", "append to this file in place of standard error", value="FILE")
    log_access: bool = setting(False, "log a line for every request")

    def __post_init__(self) -> None:
        _format("--log-format", self.log_format)


def _format(name: str, given: object) -> str:
    for known in FORMATS:
        if isinstance(given, str) and given.upper() == known.upper():
            return known
    raise InvalidArgument(f"invalid argument for {name}, got: {quote(given)}; it takes {' or '.join(FORMATS)}")


class Logs:
    """Owns the log's handler and its levels. The runtime installs it, and control calls change it."""

    def __init__(self, settings: LogSettings) -> None:
        self._values: dict[str, Any] = {
            "log_file": settings.log_file,
            "log_info": settings.log_info,
            "log_warning": settings.log_warning,
            "log_error": settings.log_error,
            "log_verbose_level": settings.log_verbose,
            "log_format": _format("--log-format", settings.log_format),
        }
        self._handler: LogWriter | None = None
        self._undo = contextlib.ExitStack()

    def install(self, *, whole_process: bool = True) -> None:
        """Write Despina's log. With `whole_process`, libraries' lines and warnings come in the same format."""
        handler = self._handler = _open(self._values["log_file"])
        handler.addFilter(self._wanted)
        undo = self._undo
        undo.callback(handler.close)
        undo.callback(setattr, log, "propagate", log.propagate)
        log.propagate = False
        for logger in (log, logging.root) if whole_process else (log,):
            logger.addHandler(handler)
            undo.callback(logger.removeHandler, handler)
        for logger in (log, _access):
            undo.callback(logger.setLevel, logger.level)
        _access.setLevel(logging.INFO)
        if whole_process:
            logging.captureWarnings(True)
            undo.callback(logging.captureWarnings, False)
        self._apply()

    def close(self) -> None:
        self._undo.close()
        self._handler = None

    def count_dropped(self, call: CountDroppedLogLines) -> int:
        return 0 if self._handler is None else self._handler.dropped

    def change(self, call: ChangeLogSettings) -> dict[str, Any]:
        refuse_unknown("the log", call.changes, self._values)
        checked = {key: self._checked(key, value) for key, value in call.changes.items() if value is not None}
        if checked:
            self._values.update(checked)
            self._apply()
        return dict(self._values)

    def _checked(self, key: str, value: Any) -> Any:
        if key == "log_file":
            if value != self._values[key]:
                raise Unsupported("log file location can not be updated through network protocol; use --log-file")
        elif key == "log_format":
            return _format("--log_format", value)
        elif key == "log_verbose_level":
            if type(value) is not int or not 0 <= value < 2**32:
                raise InvalidArgument(f"log setting '{key}' is {quote(value)} but takes a whole number from 0")
        elif not isinstance(value, bool):
            raise InvalidArgument(f"log setting '{key}' is {quote(value)} but takes true or false")
        return value

    def _apply(self) -> None:
        values = self._values
        log.setLevel(
            logging.DEBUG if values["log_verbose_level"] else logging.INFO if values["log_info"] else logging.WARNING
        )
        if self._handler is not None:
            self._handler.setFormatter(Formatter(values["log_format"]))

    def _wanted(self, record: logging.LogRecord) -> bool:
        """Each level has a switch of its own, and the access log obeys only `--log-access`."""
        level = record.levelno
        if level < logging.WARNING:
            key = "log_verbose_level" if level < logging.INFO else "log_info"
        else:
            key = "log_warning" if level < logging.ERROR else "log_error"
        return bool(self._values[key]) or record.name == _access.name


def _open(path: str) -> LogWriter:
    try:
        return LogWriter(LogFile(path) if path else StandardError())
    except OSError as error:
        raise InvalidArgument(f"--log-file is {quote(path, 260)}, which cannot be written: {error.strerror}") from None
