"""The exceptions, one for each of the C API's codes but CANCELLED."""

import contextlib
from collections.abc import Iterator

from despina import Code, Error


class TritonError(Exception):
    """The base of all that this module and `tritonfrontend` raise."""


class UnknownError(TritonError):
    """A cancelled request ends with this one too."""


class InternalError(TritonError):
    pass


class NotFoundError(TritonError):
    pass


class InvalidArgumentError(TritonError):
    pass


class UnavailableError(TritonError):
    pass


class UnsupportedError(TritonError):
    pass


class AlreadyExistsError(TritonError):
    pass


_BY_CODE: dict[Code, type[TritonError]] = {
    Code.INTERNAL: InternalError,
    Code.NOT_FOUND: NotFoundError,
    Code.INVALID_ARG: InvalidArgumentError,
    Code.UNAVAILABLE: UnavailableError,
    Code.UNSUPPORTED: UnsupportedError,
    Code.ALREADY_EXISTS: AlreadyExistsError,
}


def triton_error(error: Error) -> TritonError:
    return _BY_CODE.get(error.code, UnknownError)(error.message)


@contextlib.contextmanager
def triton_errors() -> Iterator[None]:
    """Raises each `despina.Error` as the exception of its code. It also works as a decorator."""
    try:
        yield
    except Error as error:
        raise triton_error(error) from None
