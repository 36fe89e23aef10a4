"""The client's half of HTTP/2, as far as repeated gRPC calls to one method need it.

grpcio's Python client, and the h2 package, spend several times as long on a call as a fast server does.
"""

import asyncio
import collections
import struct
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import hpack

_FRAME = struct.Struct(">IBI")  # The length with the type, the flags, the stream.
_WORD = struct.Struct(">I")
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _PRIORITY = 4, 8, 32
_REFUSED, _CANCEL = 7, 8
_LARGEST = 2**31 - 1
_REFILL = 2**30
_DEFAULT_WINDOW = 65535


class Handler(Protocol):
    def data(self, chunk: bytes) -> None: ...

    def ended(self, headers: dict[str, str]) -> None:
        """With the last block of headers."""

    def broke(self, reason: str, unprocessed: bool) -> None:
        """If `unprocessed`, the server has promised that it did not act on the request."""


class Stream:
    __slots__ = ("backlog", "closing", "handler", "id", "received", "window")

    def __init__(self, identifier: int, handler: Handler, window: int) -> None:
        self.id, self.handler, self.window = identifier, handler, window
        self.received = 0
        self.closing = False
        self.backlog: collections.deque[memoryview] | None = None


def _frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


class Connection(asyncio.Protocol):
    """One connection and its streams. `GrpcLink` opens a stream for each call, whose `Handler` gets the reply."""

    def __init__(self, headers: Sequence[tuple[str, str]], on_change: Callable[["Connection"], None]) -> None:
        """`on_change` is called when the server's settings have arrived, and when the connection has gone."""
        self.limit = 0
        """How many streams may be open."""
        self.failure = ""
        self.streams: dict[int, Stream] = {}
        self._request_headers = headers
        self._on_change = on_change
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder(1 << 20)
        self._header_block = b""
        self._decoded: dict[bytes, dict[str, str]] = {}
        self._next_id = 1
        self._window = self._stream_window = _DEFAULT_WINDOW
        self._frame_size = 16384
        self._received = 0
        self._blocked: dict[int, Stream] = {}
        self._buffer = self._fragment = b""
        self._fragment_ends = False
        self._greeted = self._retired = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # No push, and windows that never make the server wait.
        settings = _frame(_SETTINGS, 0, 0, struct.pack(">HIHI", 2, 0, 4, _LARGEST))
        window = _frame(_WINDOW, 0, 0, _WORD.pack(_LARGEST - _DEFAULT_WINDOW))
        self.transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + window)

    def open(self, handler: Handler, data: bytes, end: bool) -> Stream:
        number, size = self._next_id, len(data)
        self._next_id += 2
        if self._next_id > _LARGEST:
            self.limit, self._retired = 0, True
        stream = self.streams[number] = Stream(number, handler, self._stream_window)
        block = self._header_block or self._encode_headers()
        head = _FRAME.pack(len(block) << 8 | _HEADERS, _END_HEADERS, number) + block
        if size <= self._frame_size and size <= self._window and size <= stream.window:
            self._window -= size
            stream.window -= size
            self.transport.write(head + _FRAME.pack(size << 8, end, number) + data)
        else:
            self.transport.write(head)
            stream.closing = end
            self.send(stream, data)
        return stream

    def send(self, stream: Stream, data: bytes) -> None:
        if stream.backlog is None:
            stream.backlog = collections.deque()
        stream.backlog.append(memoryview(data))
        self._flush(stream)

    def _flush(self, stream: Stream) -> None:
        backlog = stream.backlog
        while backlog and (room := min(self._window, stream.window, self._frame_size)) > 0:
            piece = backlog.popleft()
            if len(piece) > room:
                backlog.appendleft(piece[room:])
                piece = piece[:room]
            self._window -= len(piece)
            stream.window -= len(piece)
            self.transport.write(_frame(_DATA, stream.closing and not backlog, stream.id, piece))
        if backlog:
            self._blocked[stream.id] = stream
        else:
            self._blocked.pop(stream.id, None)

    def _encode_headers(self) -> bytes:
        before, resized = tuple(self._encoder.header_table.dynamic_entries), self._encoder.header_table.resized
        block = bytes(self._encoder.encode(self._request_headers))
        # Once a block leaves the table as it was, the same bytes serve for every later request.
        if not resized and before == tuple(self._encoder.header_table.dynamic_entries):
            self._header_block = block
        return block

    def _decode_headers(self, block: bytes) -> dict[str, str]:
        table = self._decoder.header_table
        before = tuple(table.dynamic_entries)
        pairs = self._decoder.decode(block, raw=True)
        headers = {bytes(name).decode("latin-1"): bytes(value).decode("latin-1") for name, value in pairs}  # type: ignore[arg-type,unused-ignore]
        if before != tuple(table.dynamic_entries) or len(self._decoded) > 256:
            self._decoded.clear()
        else:
            self._decoded[block] = headers
        return headers

    def data_received(self, data: bytes) -> None:
        data = self._buffer + data if self._buffer else data
        position, size = 0, len(data)
        try:
            while size - position >= 9:
                word, flags, number = _FRAME.unpack_from(data, position)
                if word >> 8 > 16384:
                    raise ValueError
                end = position + 9 + (word >> 8)
                if end > size:
                    break
                payload, kind, position = data[position + 9 : end], word & 255, end
                if kind == _DATA:
                    self._data(flags, number, payload)
                elif kind in (_HEADERS, _CONTINUATION):
                    self._headers(kind, flags, number, payload)
                else:
                    self._control(kind, flags, number, payload)
        except (ValueError, IndexError, struct.error, hpack.HPACKError):
            self.failure, self.limit = "the reply is not gRPC over HTTP/2", 0
            self.transport.abort()
        self._buffer = data[position:]
        if self._retired and not self.streams:
            self.transport.close()

    def _data(self, flags: int, number: int, payload: bytes) -> None:
        self._received += len(payload)
        if self._received > _REFILL:
            self.transport.write(_frame(_WINDOW, 0, 0, _WORD.pack(self._received)))
            self._received = 0
        if (stream := self.streams.get(number)) is None:
            return
        stream.received += len(payload)
        if stream.received > _REFILL:
            self.transport.write(_frame(_WINDOW, 0, number, _WORD.pack(stream.received)))
            stream.received = 0
        stream.handler.data(payload[1 : len(payload) - payload[0]] if flags & _PADDED else payload)
        if flags & _END_STREAM:
            self._end(number, {})

    def _headers(self, kind: int, flags: int, number: int, block: bytes) -> None:
        if kind == _CONTINUATION:
            block = self._fragment + block
        else:
            self._fragment_ends = bool(flags & _END_STREAM)
            if flags & _PADDED:
                block = block[1 : len(block) - block[0]]
            if flags & _PRIORITY:
                block = block[5:]
        if not flags & _END_HEADERS:
            self._fragment = block
            return
        headers = self._decoded.get(block) or self._decode_headers(block)
        if self._fragment_ends:
            self._end(number, headers)

    def _end(self, number: int, headers: dict[str, str]) -> None:
        if (stream := self.streams.pop(number, None)) is not None:
            if self._blocked.pop(number, None) is not None:
                # The server answered before it had the whole request.
                self.transport.write(_frame(_RESET, 0, number, _WORD.pack(_CANCEL)))
            stream.handler.ended(headers)

    def _break(self, number: int, reason: str, unprocessed: bool) -> None:
        self._blocked.pop(number, None)
        if (stream := self.streams.pop(number, None)) is not None:
            stream.handler.broke(reason, unprocessed)

    def _control(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if kind == _WINDOW:
            if not number:
                self._window += _WORD.unpack(payload)[0]
            elif number in self.streams:
                self.streams[number].window += _WORD.unpack(payload)[0]
        elif kind == _SETTINGS and not flags & _ACK:
            self._settings(dict(struct.iter_unpack(">HI", payload)))
        elif kind == _PING and not flags & _ACK:
            self.transport.write(_frame(_PING, _ACK, 0, payload))
        elif kind == _RESET:
            (code,) = _WORD.unpack(payload)
            self._break(number, f"the server reset the call with HTTP/2 error {code}", code == _REFUSED)
        elif kind == _GOAWAY:
            self.limit, self._retired = 0, True
            for each in [each for each in self.streams if each > _WORD.unpack_from(payload)[0]]:
                self._break(each, "the server is going away", True)
        for stream in list(self._blocked.values()):
            self._flush(stream)

    def _settings(self, values: dict[int, int]) -> None:
        if values.get(1, 4096) < self._encoder.header_table_size:
            self._encoder.header_table_size, self._header_block = values.get(1, 4096), b""
        if not self._retired:
            self.limit = values.get(3, self.limit if self._greeted else _LARGEST)
        for stream in self.streams.values():
            stream.window += values.get(4, self._stream_window) - self._stream_window
        self._stream_window = values.get(4, self._stream_window)
        self._frame_size = values.get(5, self._frame_size)
        self.transport.write(_frame(_SETTINGS, _ACK, 0))
        if not self._greeted:
            self._greeted = True
            self._on_change(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.limit, self.failure = 0, self.failure or "the server closed the connection"
        self._on_change(self)
        for number in list(self.streams):
            self._break(number, self.failure, False)
