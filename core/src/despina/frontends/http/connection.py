"""One HTTP/1.1 connection. It works on one request at a time, so pipelined replies keep their order."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, cast

from despina.base.records import Request
from despina.frontends.http.bodies import ChunkedBody, SizedBody, SkippedBody, TensorBody
from despina.frontends.http.head import MAX_HEAD, Head
from despina.frontends.http.replies import ADVICE, JSON, STATUS_LINES, Refusal, header_lines
from despina.frontends.tls import close_transport
from despina.protocol.plan import Buffer

if TYPE_CHECKING:
    from despina.frontends.http.port import Port

_LARGE = 32 << 10  # From here on, bodies are not copied.
_SLOWEST = 16 << 10  # What a request must bring in each read timeout.
_TLS_HANDSHAKE = b"\x16"
_LINGER = 10.0  # Seconds for a refused client to finish sending, so that it gets to read why.


class Connection(asyncio.Protocol):
    def __init__(self, port: "Port", *, crowded: bool = False) -> None:
        """A `crowded` one is past the limit of connections, and may only make one probe."""
        self._crowded = crowded
        self.port = port
        self.gate = port.gate
        self.request: Request | None = None
        """What the engine is working on."""
        self.on_event: Callable[[str], None] | None = None
        """Tells the current action of `lost`, `congested` and `drained`."""
        self.head: Head | None = None
        """Of the request that is being read or answered."""
        self.started = 0
        self.last = crowded
        """Whether to close after this request."""
        self._pending = b""
        self._body: SizedBody | None = None
        self._held = 0  # Bytes counted against the budget.
        self._unread = 0  # Those of answers that wait for the client.
        self._admitted = self.congested = self._discard_input = self._paused = self._advancing = False
        self._progress = 0
        self._mark: Any = None
        self._mark_time = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.port.connections.add(self)

    def data_received(self, data: bytes) -> None:
        if self._discard_input:
            return
        if self.head is None and self._body is None and not self._pending:
            self.started = monotonic_ns()
        self._pending += data
        self._advance()

    def _advance(self) -> None:
        """Work through what is buffered, until that runs out or a request is waiting for its answer."""
        if self._advancing:
            return
        self._advancing = True
        try:
            while self._pending:
                if self._body is not None:
                    data, self._pending = self._pending, b""
                    self._pending = self._body.feed(data)
                    self.body_grew(len(data) - len(self._pending))
                elif self.head is not None or self.congested or not self._read_head():
                    break
        except Refusal as refusal:
            self._give_up(refusal)
        finally:
            self._advancing = False
        if self._paused != (len(self._pending) > MAX_HEAD) and not self.transport.is_closing():
            self._paused = not self._paused
            (self.transport.pause_reading if self._paused else self.transport.resume_reading)()

    def _read_head(self) -> bool:
        """Begin the next request, if its head is all there."""
        pending = self._pending.lstrip(b"\r\n")
        start = pending.find(b"\r\n\r\n") + 4
        if not 4 <= start <= MAX_HEAD + 4:
            self._pending = pending
            _check_unfinished(pending)
            return False
        self.head = head = self.port.parse_and_route(pending[:start])
        end = start + head.length
        if head.refusal is None and start <= end <= len(pending):
            self._pending = pending[end:]
            self._begin(head, pending[start:end])
            return True
        self._pending = pending[start:]
        refusal = head.refusal
        if refusal is None and head.length > 0 and not self.gate.has_room(head.length):
            refusal = Refusal(503, self.gate.overloaded("http", "bytes"))
        if refusal is None:
            self._expect_body(head)
        elif head.route.chunked or head.route.expects or head.length > self.port.max_body:
            raise refusal
        else:
            self._body = SkippedBody(head.length) if head.length else None
            self.refuse(refusal)
        return True

    def _begin(self, head: Head, body: Buffer) -> None:
        route = head.route
        if route.counted:
            if overload := self.gate.crowded() if self._crowded else self.gate.admit("http", len(body)):
                self.refuse(Refusal(503, overload))
                return
            self._admitted, self._held = True, len(body)
        route.action(self, head, body)

    def _expect_body(self, head: Head) -> None:
        if head.route.chunked:
            self._body = ChunkedBody()
        elif head.header_size is not None and head.length >= _LARGE:
            self._body = body = TensorBody(head.length, head.header_size, self)
            self.transport.set_protocol(body)
        else:
            self._body = SizedBody(head.length)
        if head.route.expects and not (self._pending or head.route.is_http10):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def body_grew(self, size: int) -> None:
        body, head = self._body, self.head
        assert body is not None
        self._progress += size
        if head is None:
            self._body = body if body.missing else None
        elif head.route.chunked and self._held + size > self.port.max_body:
            self._give_up(self.port.too_large(self._held + size))
        elif not body.missing:
            self._drop_body()
            self._begin(head, body.whole())
        elif not self.hold(size):
            self._give_up(Refusal(503, self.gate.overloaded("http", "bytes")))

    def hold(self, size: int) -> bool:
        """Count more bytes for the current request, until it has been answered. False means that there is no room."""
        if taken := self.gate.take_bytes(size, self._held):
            self._held += size
        return taken

    def _drop_body(self) -> None:
        if self._body is not None:
            if isinstance(self._body, TensorBody) and not self.transport.is_closing():
                self.transport.set_protocol(self)
            self.gate.give_bytes(self._held)
            self._body, self._held = None, 0

    def _give_up(self, refusal: Refusal) -> None:
        """Answer a request whose end cannot be found, or is not worth waiting for."""
        self._drop_body()
        self._discard_input = self.last = True
        self._pending = b""
        self.refuse(refusal)

    def refuse(self, refusal: Refusal) -> None:
        status = refusal.status
        body = self.port.error_body(self.head, refusal)
        self.reply(status, JSON + header_lines(ADVICE.get(status, {})), body)

    def reply(self, status: int, headers: bytes, body: bytes, parts: Sequence[Buffer] = ()) -> None:
        """Answer the current request. `parts` follow `body`."""
        if self.transport.is_closing():
            return self.finished(status)
        route = None if self.head is None else self.head.route
        if route is not None:
            headers += route.reply_headers
        if route is None or not route.keep_alive or self.last or self.port.closing:
            self.last = True
            headers += b"Connection: close\r\n"
        elif route.is_http10:
            headers += b"Connection: keep-alive\r\n"
        size = len(body) + sum(map(len, parts)) if parts else len(body)
        if route is not None and route.method == "HEAD":
            body, parts = b"", ()
        if size < _LARGE:
            content = b"".join((body, *parts)) if parts else body
            self.transport.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (STATUS_LINES[status], headers, size, content))
        else:
            start = b"%b%bContent-Length: %d\r\n\r\n" % (STATUS_LINES[status], headers, size)
            self.transport.writelines((start, body, *parts))
        return self.finished(status)

    def finished(self, status: int) -> None:
        """The current request has had its whole answer."""
        if self.gate.log_access and self.head is not None:
            self._record(self.head, status)
        if self._admitted:
            self.gate.release(self._held)
            self._admitted, self._held = False, 0
        self.head = self.request = self.on_event = None
        if self.last:
            self._close()
        elif self._pending or self._body or self.congested:
            self.started = monotonic_ns()
            self._advance()

    def _record(self, head: Head, status: int) -> None:
        request_id = (self.request and self.request.id) or head.fields.text(b"x-request-id")
        peer = (self.transport.get_extra_info("peername") or ("",))[0]
        method, path = head.route.method, head.route.path
        self.gate.record(self.started, request_id, protocol="http", peer=peer, method=method, path=path, status=status)

    def _close(self) -> None:
        """Closing with input unread resets the connection, and the client may lose the answer with it."""
        unread = self._discard_input or self._body is not None
        self._discard_input, self._body, self._pending = True, None, b""
        if not unread:
            close_transport(self.transport)
        elif not self.transport.is_closing():
            self.transport.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def pause_writing(self) -> None:
        self.congested = True
        self._count_unread(self.transport.get_write_buffer_size())
        if self.on_event is not None:
            self.on_event("congested")

    def resume_writing(self) -> None:
        self.congested = False
        self._count_unread(0)
        if self.on_event is not None:
            self.on_event("drained")
        self._advance()

    def _count_unread(self, size: int) -> None:
        self.gate.give_bytes(self._unread)
        self.gate.add_bytes(size)
        self._unread = size

    def connection_lost(self, error: Exception | None) -> None:
        self.port.connections.discard(self)
        self._count_unread(0)
        self._drop_body()
        self._discard_input = self.last = True
        self._pending = b""
        if self.request is not None:
            self.gate.gateway.cancel(self.request)
        if self.on_event is not None:
            self.on_event("lost")

    def sweep(self, now: float) -> None:
        """Close the connection if it has been stuck in one state for too long."""
        limits, unsent = self.gate.limits, self.transport.get_write_buffer_size()
        if unsent > self._unread and self.congested:
            self._count_unread(unsent)
        reading = self._body is not None or (self.head is None and bool(self._pending))
        if unsent:
            state, limit = ("writing", unsent), limits.write_timeout_secs
        elif self._discard_input:
            state, limit = ("closing", 0), _LINGER
        elif reading:
            state, limit = ("reading", self._progress // _SLOWEST), limits.read_timeout_secs
        elif self.head is None:
            # One that has never sent a request gets no longer than one that sends too slowly.
            state, limit = ("idle", 0), limits.idle_timeout_secs if self.started else limits.read_timeout_secs
        else:
            state, limit = ("working", 0), 0
        if self._mark != (state, self.started):
            self._mark, self._mark_time = (state, self.started), now
        elif limit and now - self._mark_time > limit:
            if state[0] == "reading" and not isinstance(self._body, SkippedBody):
                self._give_up(Refusal(408, f"the request arrived too slowly for --read-timeout-secs={limit:g}"))
            elif unsent:
                self.abort()
            else:
                close_transport(self.transport)

    def shutdown(self) -> None:
        """Close now if no request is under way, else after its answer."""
        self.last = True
        if self._discard_input or (self.head is None and not self._pending):
            close_transport(self.transport)

    def abort(self) -> None:
        self.transport.abort()


def _check_unfinished(head: bytes) -> None:
    """Raise if no more bytes can make a good head of this."""
    if len(head) > MAX_HEAD:
        raise Refusal(431, f"the request's headers are longer than {MAX_HEAD} bytes")
    if head.startswith(_TLS_HANDSHAKE):
        raise Refusal(400, "the request is not HTTP; this port does not speak TLS")
    if head and not head[:1].isalpha():
        raise Refusal(400, "the request is not HTTP")
    if b"\n\n" in head:
        raise Refusal(400, "the request is not valid HTTP: its lines must end with CRLF")
