"""Errors as models see them, and models' exceptions as clients see them."""

import contextlib
import enum
import traceback
from collections.abc import Iterator
from types import TracebackType

from despina.backend import Code, Error, numpy_advice
from despina_python.arguments import member

_OUR_PACKAGES = ("despina", "despina_python", "importlib", "_frozen_importlib", "_frozen_importlib_external")
_WITHHELD = "this request shared its batch with others, so only the server's log has the details"


class TritonModelException(Exception):
    """Raised by this API, and by models."""

    def message(self) -> str:
        return str(self)


class ErrorCode(enum.IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """The failure that a response carries. It is a value, and cannot be raised."""

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: str | bytes, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        self._message = text(message, "an error's message")
        self._code = member(code, "an error's code", ErrorCode)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"

    def _export(self) -> Error:
        # Many models catch every exception, and answer with its text.
        return Error(_with_advice(self._message, self._message), Code(self._code.value))


def text(value: object, what: str) -> str:
    """A string argument. Triton takes bytes too, and models pass it names straight from a BYTES tensor."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    raise TypeError(f"{what} must be a str, not {type(value).__name__}")


@contextlib.contextmanager
def as_model_exception(prefix: str = "") -> Iterator[None]:
    """Raise the server's errors as the one exception that models catch."""
    try:
        yield
    except Error as error:
        raise TritonModelException(prefix + error.message) from None


def without_our_frames(exception: BaseException) -> BaseException:
    """Cut the server's frames out of an exception's traceback, so that it starts and ends in the model's code."""
    kept: TracebackType | None = None
    steps = []
    step = exception.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    for step in reversed(steps):
        if str(step.tb_frame.f_globals.get("__name__")).partition(".")[0] not in _OUR_PACKAGES:
            kept = TracebackType(kept, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return exception.with_traceback(kept)


def explain(exception: BaseException, *, with_text: bool = True) -> str:
    """An exception in Triton's form, which lists the innermost frame first. Its text may quote a request's values."""
    frames = traceback.walk_tb(without_our_frames(exception).__traceback__)
    places = [f"  {frame.f_code.co_filename}({line}): {frame.f_code.co_name}\n" for frame, line in frames][::-1]
    if isinstance(exception, SyntaxError) and exception.filename:
        places.insert(0, f"  {exception.filename}({exception.lineno})\n")
    summary = f"{type(exception).__name__}: {exception}"
    shown = summary if with_text else f"{type(exception).__name__}: {_WITHHELD}"
    message = f"{shown}\n\nAt:\n{''.join(places)}" if places else shown
    return _with_advice(message, f"{summary} {exception.__cause__ or exception.__context__}")


def _with_advice(message: str, symptoms: str) -> str:
    advice = numpy_advice(symptoms)
    return f"{message.rstrip()}\n\n{advice}" if advice else message
