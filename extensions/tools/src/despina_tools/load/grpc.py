"""Load over gRPC: a call for each request, or one stream that carries them all."""

import itertools
import struct
import urllib.parse
from collections.abc import Sequence

from despina.plugins.schema import SERVICE, message_class
from despina_predict.model import Model
from despina_tools.client import wire
from despina_tools.client.endpoint import Endpoint
from despina_tools.load.http2 import Connection, Stream
from despina_tools.load.link import Lane, LoadLink

_PREFIX = struct.Struct(">BI")  # Whether it is compressed, and the length.
_Request = message_class("ModelInferRequest")
_StreamResponse = message_class("ModelStreamInferResponse")


def _framed(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message


def _status(headers: dict[str, str]) -> str:
    """What went wrong, if anything did."""
    if (status := headers.get("grpc-status")) == "0":
        return ""
    unexplained = "the reply has no gRPC status" if status is None else f"gRPC status {status}"
    return urllib.parse.unquote(headers.get("grpc-message", "")) or unexplained


class GrpcLink(LoadLink):
    """One connection, and more only if the server limits the calls on each."""

    method = "ModelInfer"

    def __init__(self, endpoint: Endpoint, model: Model, queries: Sequence[wire.Query]) -> None:
        super().__init__(endpoint, queries)
        self._messages = [wire.grpc_request(model, query).SerializeToString() for query in queries]
        self._framed = list(map(_framed, self._messages))
        self._connections: list[Connection] = []
        self._dialling: Connection | None = None
        self._waiting: list[tuple[Lane, bytes]] = []

    def send(self, lane: Lane, query: int, parameters: wire.Parameters | None = None) -> None:
        if parameters is None:
            self.start(lane, self._framed[query])
        else:
            # Two serialised messages, one after the other, read as their merger.
            extra = wire.set_parameters(_Request(), parameters).SerializeToString()
            self.start(lane, _framed(self._messages[query] + extra))

    def start(self, lane: Lane, data: bytes) -> None:
        for connection in self._connections:
            if len(connection.streams) < connection.limit:
                self._open(connection, lane, data)
                return
        self._waiting.append((lane, data))
        if self._dialling is None:
            endpoint = self.endpoint
            headers = [
                (":method", "POST"),
                (":scheme", "https" if endpoint.tls else "http"),
                (":path", f"/{SERVICE.full_name}/{self.method}"),
                (":authority", endpoint.authority),
                ("content-type", "application/grpc"),
                ("te", "trailers"),
                *endpoint.headers,
            ]
            self._dialling = Connection(headers, self._changed)
            self._tasks.spawn(self._connect(self._dialling))

    def _open(self, connection: Connection, lane: Lane, data: bytes) -> None:
        connection.open(_UnaryCall(self, lane, data), data, True)

    async def _connect(self, connection: Connection) -> None:
        if failure := await self._dial(lambda: connection):
            connection.failure = failure
            self._changed(connection)

    def _changed(self, connection: Connection) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
        if connection is not self._dialling:
            return
        waiting, self._waiting, self._dialling = self._waiting, [], None
        if not connection.failure:
            self._connections.append(connection)
        for lane, data in waiting:
            if connection.failure:
                self.listener.finished(lane, connection.failure)
            else:
                self.start(lane, data)

    def close(self) -> None:
        super().close()
        self._waiting.clear()
        for connection in filter(None, [*self._connections, self._dialling]):
            connection.streams.clear()
            if hasattr(connection, "transport"):
                connection.transport.abort()


class _UnaryCall:
    __slots__ = ("_data", "_lane", "_link")

    def __init__(self, link: GrpcLink, lane: Lane, data: bytes) -> None:
        self._link, self._lane, self._data = link, lane, data

    def data(self, chunk: bytes) -> None:
        """The answer is not read."""

    def ended(self, headers: dict[str, str]) -> None:
        self._link.listener.finished(self._lane, _status(headers))

    def broke(self, reason: str, unprocessed: bool) -> None:
        if unprocessed:
            self._link.start(self._lane, self._data)
        else:
            self._link.listener.finished(self._lane, reason)


class GrpcStreamLink(GrpcLink):
    """Responses are matched to their requests by id."""

    method = "ModelStreamInfer"

    def __init__(self, endpoint: Endpoint, model: Model, queries: Sequence[wire.Query]) -> None:
        super().__init__(endpoint, model, queries)
        self._always = wire.WANT_FINAL if model.decoupled else {}
        self._ids = itertools.count(1)
        self._unsent: dict[Lane, str] = {}
        self._flying: dict[str, Lane] = {}
        self._stream: tuple[Connection, Stream] | None = None
        self._buffer = bytearray()

    def send(self, lane: Lane, query: int, parameters: wire.Parameters | None = None) -> None:
        self._unsent[lane] = identifier = str(next(self._ids))
        extra = wire.set_parameters(_Request(id=identifier), {**self._always, **(parameters or {})})
        self.start(lane, _framed(self._messages[query] + extra.SerializeToString()))

    def start(self, lane: Lane, data: bytes) -> None:
        if self._stream is None:
            super().start(lane, data)
        else:
            self._flying[self._unsent.pop(lane)] = lane
            self._stream[0].send(self._stream[1], data)

    def _open(self, connection: Connection, lane: Lane, data: bytes) -> None:
        self._flying[self._unsent.pop(lane)] = lane
        self._stream = connection, connection.open(self, data, False)

    def data(self, chunk: bytes) -> None:
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= 5 and len(buffer) >= (end := 5 + _PREFIX.unpack_from(buffer)[1]):
            reply = _StreamResponse.FromString(bytes(buffer[5:end]))
            del buffer[:end]
            response = reply.infer_response
            if reply.error_message and not response.id:
                self._fail_all(reply.error_message)
            elif (lane := self._flying.get(response.id)) is not None:
                if response.outputs:
                    self.listener.responded(lane)
                if reply.error_message or wire.is_final(response):
                    del self._flying[response.id]
                    self.listener.finished(lane, reply.error_message)

    def ended(self, headers: dict[str, str]) -> None:
        self.broke(_status(headers) or "the server ended the stream", False)

    def broke(self, reason: str, unprocessed: bool) -> None:
        self._stream, self._buffer = None, bytearray()
        self._fail_all(reason)

    def _fail_all(self, reason: str) -> None:
        flying, self._flying = self._flying, {}
        for lane in flying.values():
            self.listener.finished(lane, reason)
