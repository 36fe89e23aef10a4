"""Has uvicorn run one request, which has been read and admitted already, through an ASGI application."""

import asyncio
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from despina.base.tasks import Tasks
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import Head
from despina.protocol.plan import Buffer

# The connection has acted on these.
_HOP_BY_HOP = (b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade")
_CHUNKED = b"\r\ntransfer-encoding: chunked\r\n"


class Application:
    """An action. A route finds `head`, `body`, `received` and the connection's `hold` in `request.state`."""

    def __init__(self, app: Any) -> None:
        self._config = uvicorn.Config(
            app, ws="none", lifespan="off", interface="asgi3", log_config=None, access_log=False, proxy_headers=False
        )
        self._config.load()
        self._tasks = Tasks()

    def __call__(self, connection: Connection, head: Head, body: Buffer) -> None:
        state = ServerState()
        state.default_headers = [cast(Any, line.split(b": ", 1)) for line in head.route.reply_headers.splitlines()]
        given = {"head": head, "body": body, "received": connection.started, "hold": connection.hold}
        exchange = _Exchange(self._config, state, given)
        exchange.begin(connection)
        fields = head.fields
        connection.last = connection.last or connection.port.closing or fields.is_http10 or not fields.keep_alive
        lines = [b"%b %b HTTP/1.1" % (fields.method.encode(), fields.target), b"content-length: %d" % len(body)]
        lines += [b"%b: %b" % pair for pair in fields.headers.items() if pair[0] not in _HOP_BY_HOP]
        lines += [b"connection: close"] * connection.last
        exchange.data_received(b"\r\n".join((*lines, b"", b"")))
        if body:
            exchange.data_received(bytes(body))
        for task in state.tasks:
            self._tasks.keep(task)
            # After a hang-up the route still holds its body, so the request counts until the route returns.
            task.add_done_callback(lambda _: exchange.ended())
        if exchange.cycle is None:
            exchange.ended()
        elif connection.transport.is_closing():
            exchange.event("lost")

    def cancel(self) -> None:
        self._tasks.cancel()


class _Exchange(HttpToolsProtocol):
    _connection: Connection | None = None

    def begin(self, connection: Connection) -> None:
        self._connection = connection
        is_http10 = connection.head is not None and connection.head.route.is_http10
        self._outlet = (_UnchunkedOutlet if is_http10 else _Outlet)(connection, self)
        self.connection_made(cast(asyncio.Transport, self._outlet))
        connection.on_event = self.event

    def event(self, event: str) -> None:
        if event == "lost":
            self.connection_lost(ConnectionResetError())
        else:
            (self.pause_writing if event == "congested" else self.resume_writing)()

    def on_response_complete(self) -> None:
        self.ended()

    def ended(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            # Its last write may have filled the buffer, and nothing else would now say that it has drained.
            self.resume_writing()
            self._outlet.open = False
            connection.finished(self._outlet.status or 400)


class _Outlet:
    """The part of a transport that uvicorn gets: it may write, but the connection decides what is read."""

    def __init__(self, connection: Connection, exchange: _Exchange) -> None:
        self._connection = connection
        self._exchange = exchange
        self.get_extra_info = connection.transport.get_extra_info
        self.is_closing = connection.transport.is_closing
        self.status = 0
        self.open = True

    def write(self, data: bytes) -> None:
        if self.open and not self.is_closing():
            self.status = self.status or int(data[9:12])
            self._connection.transport.write(data)

    def close(self) -> None:
        if self.open:
            self._connection.last = True
            self._exchange.ended()

    def pause_reading(self) -> None:
        pass

    def resume_reading(self) -> None:
        pass


class _UnchunkedOutlet(_Outlet):
    """HTTP/1.0 has no chunks, which uvicorn sends regardless. There the end of the connection ends a stream."""

    _chunked = False

    def write(self, data: bytes) -> None:
        """uvicorn writes the head in one piece, and then each chunk in one."""
        if not self.status:
            self._chunked = _CHUNKED in data
            data = data.replace(_CHUNKED, b"\r\n")
        elif self._chunked and data:
            size, _, rest = data.partition(b"\r\n")
            data = rest[: int(size, 16)]
        super().write(data)
