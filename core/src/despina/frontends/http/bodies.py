"""Collects a request body that did not arrive together with its head."""

import asyncio
import io
from time import monotonic
from typing import Any, Protocol

import httptools
import numpy as np

from despina.frontends.http.replies import Refusal
from despina.protocol.plan import Buffer

_ALIGNMENT = 64
_READ_AT_ONCE = 1 << 20  # A larger read into fresh memory would stall the loop.


class BodyOwner(Protocol):
    """What a `TensorBody` passes on to its connection."""

    def body_grew(self, size: int, started: float) -> None: ...

    def connection_lost(self, error: Exception | None) -> None: ...

    def resume_writing(self) -> None: ...


class SizedBody:
    """A body with a Content-Length. Its `Connection` feeds it until nothing is `missing`."""

    def __init__(self, length: int) -> None:
        self.missing = length
        self._parts: list[bytes] = []

    def feed(self, data: bytes) -> bytes:
        """Returns what lies past the body's end."""
        part = data[: self.missing]
        self._parts.append(part)
        self.missing -= len(part)
        return data[len(part) :]

    def whole(self) -> Buffer:
        return b"".join(self._parts)


class LongBody(SizedBody):
    """One whose parts would stall the loop if they were joined at the end. Its buffer grows instead, read by read."""

    def __init__(self, length: int) -> None:
        self.missing = length
        self._content = io.BytesIO()

    def feed(self, data: bytes) -> bytes:
        size = self._content.write(data[: self.missing])
        self.missing -= size
        return data[size:]

    def whole(self) -> Buffer:
        return self._content.getvalue()


class SkippedBody(SizedBody):
    """The body of a request that has been refused. It is read and dropped, so that the connection can go on."""

    def feed(self, data: bytes) -> bytes:
        rest = super().feed(data)
        self._parts.clear()
        return rest


class TensorBody(SizedBody, asyncio.BufferedProtocol):
    """A large binary body. The socket is read straight into it, and the model's arrays are views of it.

    It stands in for the connection as the transport's protocol until it is full.
    """

    def __init__(self, length: int, header_size: int, connection: BodyOwner) -> None:
        self.missing = length
        self._connection = connection
        self._read_started = 0.0
        memory = np.empty(length + _ALIGNMENT, np.uint8)
        start = -(memory.__array_interface__["data"][0] + header_size) % _ALIGNMENT
        self._view = memory.data[start : start + length]

    def feed(self, data: bytes) -> bytes:
        size = min(len(data), self.missing)
        self._view[len(self._view) - self.missing :][:size] = memoryview(data)[:size]
        self.missing -= size
        return data[size:]

    def whole(self) -> Buffer:
        return self._view

    def get_buffer(self, sizehint: int) -> memoryview:
        self._read_started = monotonic()
        return self._view[len(self._view) - self.missing :][:_READ_AT_ONCE]

    def buffer_updated(self, nbytes: int) -> None:
        self.missing -= nbytes
        self._connection.body_grew(nbytes, self._read_started)

    def connection_lost(self, error: Exception | None) -> None:
        self._connection.connection_lost(error)

    def resume_writing(self) -> None:
        self._connection.resume_writing()


class ChunkedBody(LongBody):
    def __init__(self) -> None:
        super().__init__(1)  # One byte is missing until the last chunk has come.
        self._parser: Any = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> bytes:
        # The parser does not say where a message ended, so it gets nothing past a place where one can: an empty line,
        # which may have begun in the last read.
        position = 0
        while self.missing and position < len(data):
            end = position + 1 if position < 4 else (data.find(b"\r\n\r\n", position - 3) + 1 or len(data) - 3) + 3
            try:
                self._parser.feed_data(data[position:end])
            except httptools.HttpParserError as error:
                raise Refusal(400, f"the request's chunks are not valid HTTP: {error}") from None
            position = end
        return data[position:]

    def on_body(self, part: bytes) -> None:
        self._content.write(part)

    def on_message_complete(self) -> None:
        self.missing = 0

    def whole(self) -> Buffer:
        del self._parser
        return super().whole()
