"""The one error family. Only frontends turn its codes into HTTP or gRPC statuses."""

import difflib
import enum
import logging
import unicodedata
from collections.abc import Iterable
from typing import Any


class Code(enum.Enum):
    """Triton's eight error codes."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class Error(Exception):
    """A failure whose message is fit to show to a client or an operator."""

    code = Code.INTERNAL

    def __init__(self, message: str, code: Code | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code is not None:
            self.code = code


class InvalidArgument(Error):
    code = Code.INVALID_ARG


class NotFound(Error):
    code = Code.NOT_FOUND


class Unavailable(Error):
    code = Code.UNAVAILABLE


class Unsupported(Error):
    code = Code.UNSUPPORTED


class Cancelled(Error):
    code = Code.CANCELLED


class ConfigError(InvalidArgument):
    """A fault in a model's config. `field`, such as `input[0].dims` or `parameters[NAME]`, leads to its line."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class ConfigWarning(ConfigError):
    """A setting in a model's config that has no effect. It is logged with its line, and the load goes on."""


_BY_CODE = {kind.code: kind for kind in (InvalidArgument, NotFound, Unavailable, Unsupported, Cancelled)}


def error_for(code: Code, message: str) -> Error:
    """Build the most specific error class that carries `code`."""
    return _BY_CODE.get(code, Error)(message, code)


def as_error(exception: BaseException) -> Error:
    return exception if isinstance(exception, Error) else Error(f"{type(exception).__name__}: {exception}")


def without_frames(exception: BaseException) -> Error:
    """As an error to keep. A traceback would keep alive all that its frames refer to, such as a model or a batch."""
    error = as_error(exception).with_traceback(None)
    error.__context__ = error.__cause__ = None
    return error


def explained(exception: BaseException) -> Error:
    """The error to answer a caller with. An exception that nothing meant to raise is logged with its traceback."""
    if not isinstance(exception, Error):
        logging.getLogger("despina").error("a request failed unexpectedly", exc_info=exception)
    return as_error(exception)


def quote(value: object, limit: int = 80) -> str:
    """Show a caller's value in a message: on one line, and cut short if it is long."""
    text = repr(beginning(value, limit + 1))
    return text if len(text) <= limit else text[:limit] + "..."


def beginning(value: Any, length: int) -> Any:
    """Enough of a value to write its first `length` characters. A caller's may hold millions of others."""
    return _cut(value, length, iter(range(length)))  # Each member takes a character at least.


def _cut(value: Any, length: int, members: Iterable[int]) -> Any:
    if type(value) is list:
        return [_cut(item, length, members) for item, _ in zip(value, members, strict=False)]
    if type(value) is dict:
        pairs = zip(value.items(), members, strict=False)
        return {_cut(key, length, members): _cut(item, length, members) for (key, item), _ in pairs}
    return value[:length] if isinstance(value, (str, bytes, list)) else value


def suggest(word: str, choices: Iterable[str]) -> str:
    """A "; did you mean" clause for the closest choice, or nothing."""
    by_folded = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:200].lower(), by_folded, n=1)
    return f"; did you mean '{by_folded[close[0]]}'{lookalike(word, by_folded[close[0]])}?" if close else ""


def lookalike(one: str, other: str) -> str:
    """A clause for two names that print alike and are not equal, or nothing. macOS stores é as e and an accent."""
    alike = one != other and unicodedata.normalize("NFC", one[:300]) == unicodedata.normalize("NFC", other)
    return ", whose accents are encoded differently (Unicode NFC and NFD)" if alike else ""
