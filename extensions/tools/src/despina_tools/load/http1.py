"""Load over HTTP/1.1: a connection for each request in flight."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any, cast

import httptools

from despina_predict.model import Model
from despina_tools.client import wire
from despina_tools.client.endpoint import Endpoint
from despina_tools.load.link import Lane, LoadLink

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_ERROR_EVENT = re.compile(rb'data: ?(\{\s*"error"\s*:.*)', re.DOTALL)


class HttpLink(LoadLink):
    """Encodes each query once, and sends it on an idle connection or a new one."""

    def __init__(
        self, endpoint: Endpoint, model: Model, queries: Sequence[wire.Query], *, streaming: bool, binary: bool
    ) -> None:
        super().__init__(endpoint, queries)
        self.streaming = streaming
        self.idle: list[_Connection] = []
        self.open: set[_Connection] = set()
        path = endpoint.prefix + endpoint.model_path(model.name, model.version)
        headers = {"host": endpoint.authority, **dict(endpoint.headers)}
        self._start = f"POST {path}/{'generate_stream' if streaming else 'infer'} HTTP/1.1\r\n{_lines(headers)}"
        self._parts = [(wire.generate_request(q), []) if streaming else wire.http_request(q, binary) for q in queries]
        self._messages = [self._encode(*parts) for parts in self._parts]

    def _encode(self, document: dict[str, Any], raws: list[bytes | memoryview]) -> bytes:
        body, headers = wire.http_body(document, raws)
        return f"{self._start}{_lines(headers)}content-length: {len(body)}\r\n\r\n".encode() + body

    def send(self, lane: Lane, query: int, parameters: wire.Parameters | None = None) -> None:
        if parameters is None:
            message = self._messages[query]
        else:
            document, raws = self._parts[query]
            message = self._encode({**document, "parameters": {**document["parameters"], **parameters}}, raws)
        if self.idle:
            connection = self.idle.pop()
            connection.lane = lane
            connection.transport.write(message)
        else:
            self._tasks.spawn(self._connect(lane, message))

    async def _connect(self, lane: Lane, message: bytes) -> None:
        if error := await self._dial(lambda: _Connection(self, lane, message)):
            self.listener.finished(lane, error)

    def close(self) -> None:
        super().close()
        for connection in list(self.open):
            connection.lane = None
            connection.transport.abort()


def _lines(headers: dict[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


class _Connection(asyncio.Protocol):
    def __init__(self, link: HttpLink, lane: Lane, first: bytes) -> None:
        self.lane: Lane | None = lane
        self._link = link
        self._first = first
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]
        self._body = b""
        self._error = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._link.open.add(self)
        self.transport.write(self._first)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError as error:
            self._error = f"the reply is not HTTP/1.1: {error}"
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        if self._parser.get_status_code() != 200:
            self._body = (self._body + body)[:65536]
        elif self._link.streaming and self.lane is not None:
            *events, self._body = _EVENT_END.split(self._body + body)
            for event in events:
                if failure := _ERROR_EVENT.match(event):
                    self._error = wire.http_error(200, failure[1])
                elif b"data:" in event:
                    self._link.listener.responded(self.lane)

    def on_message_complete(self) -> None:
        lane, error, status = self.lane, self._error, self._parser.get_status_code()
        if lane is None or status < 200:
            return
        if status != 200:
            error = wire.http_error(status, self._body)
        self.lane, self._body, self._error = None, b"", ""
        if self._parser.should_keep_alive():
            self._link.idle.append(self)
        else:
            self.transport.close()
        self._link.listener.finished(lane, error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._link.open.discard(self)
        if self in self._link.idle:
            self._link.idle.remove(self)
        if self.lane is not None:
            self._link.listener.finished(self.lane, self._error or "the server closed the connection")
