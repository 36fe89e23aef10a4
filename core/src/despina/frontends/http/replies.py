"""HTTP's form of answers and errors."""

from http import HTTPStatus

import orjson

from despina.base.errors import Code, Error

STATUS_OF = dict.fromkeys(Code, 400) | {
    Code.NOT_FOUND: 404,
    Code.INTERNAL: 500,
    Code.UNSUPPORTED: 501,
    Code.UNAVAILABLE: 503,
}
JSON = b"Content-Type: application/json\r\n"
BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
"""The headers that go with a status."""


class Refusal(Exception):
    """An error that has a status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message

    @classmethod
    def of(cls, error: Error) -> "Refusal":
        return cls(STATUS_OF[error.code], error.message)


def error_body(message: str) -> bytes:
    # A model's message may hold half a surrogate pair, from a file name for instance.
    return orjson.dumps({"error": message.encode(errors="replace").decode()})


def header_lines(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode("latin-1")
