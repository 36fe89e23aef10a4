"""One HTTP/1.1 connection. It works on one request at a time, so pipelined replies keep their order."""

import asyncio
import enum
import functools
import re
from collections.abc import Callable, Sequence
from time import monotonic, monotonic_ns
from typing import Any

from despina.base.records import Request
from despina.base.turns import ReadPacer, call_or_defer, defer, turn_is_spent
from despina.frontends.http.bodies import ChunkedBody, LongBody, SizedBody, SkippedBody, TensorBody
from despina.frontends.http.head import MAX_HEAD, Head
from despina.frontends.http.outgoing import Outgoing
from despina.frontends.http.replies import ADVICE, JSON, STATUS_LINES, Refusal, header_lines
from despina.frontends.http.router import Router
from despina.frontends.net.port import Activity, PortConnection, address_of
from despina.frontends.net.shares import Claim, Holder
from despina.frontends.net.tls import close_transport
from despina.protocol.plan import Buffer

_LARGE = 32 << 10  # From here on, bodies are not copied.
_LONG = 4 << 20  # Past this size, joining a body's parts would stall the loop.
_SLOWEST = 16 << 10  # What a request must bring in each read timeout.
_TLS_HANDSHAKE = b"\x16"
_LINGER = 10.0  # Seconds for a refused client to finish sending, so that it gets to read why.
_MODEL = re.compile("(?<=^/v2/models/)[^/]+|(?<=^/v1/models/)[^/]+(?=:)")
_ANONYMOUS = "callers without a key"  # They count as one connection.


class Phase(enum.Enum):
    """How near a connection is to its end. It only moves forward."""

    OPEN = enum.auto()
    LAST = enum.auto()
    """It closes after the current or next request."""
    CLOSING = enum.auto()
    """No more requests can be read, so input is discarded. An answer may still be on its way."""


# Reading a member from its enum is slow.
_OPEN, _LAST, _CLOSING = Phase


class Connection(PortConnection, Holder):
    """Reads requests, admits each, and passes it to its route's action, which answers by `reply` or `refuse`.

    It waits for a head while `head` is None, for a body while `_body` is set, and otherwise for an answer. Before the
    `AdmissionController` the connection holds its request's bytes, and `outgoing` holds the answers not yet read.
    """

    protocol = "http"

    def __init__(self, port: Router, *, crowded: bool = False) -> None:
        """A `crowded` one is past the limit of connections, and may only make one probe."""
        super().__init__(port.connections)
        self._crowded = crowded
        self.port = port
        self.admission = port.admission
        self.request: Request | None = None
        """What the engine is working on. An action sets it, so that a hang-up cancels it."""
        self.on_event: Callable[[str], None] | None = None
        """Tells the current action of `lost`, `congested` and `drained`."""
        self.head: Head | None = None
        """Of the request that is being read or answered."""
        self.log_fields: dict[str, Any] = {}
        """What an action adds to the current request's line in the access log, if that is on."""
        self.started = 0
        """When the current request began to arrive, by `monotonic_ns`."""
        self.phase = _LAST if crowded else _OPEN
        self.congested = False
        """Whether a streamed answer has left its whole share unread, so that its writer should wait."""
        self.streamed: Head | None = None
        """Of the last request whose answer was sent in pieces."""
        self.called: tuple[Head, str] | None = None
        """The last request whose route has called a model through a `Client`, and that model."""
        self._dropped = False
        self._when_sent: Callable[[], None] | None = None
        self._pending = b""
        self._body: SizedBody | None = None
        self._paused = False
        self._advancing = False
        self._resting = False
        """Whether it lets other connections go first, and neither reads nor parses until `_go_on` is called."""
        self._pacer = ReadPacer()
        self._progress = 0
        self._mark: Any = None
        self._worked_until = 0.0
        self._mark_time = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.outgoing = Outgoing(self.transport, self.admission)

    def data_received(self, data: bytes) -> None:
        if self.phase is _CLOSING:
            return
        if self.head is None and self._body is None and not self._pending:
            self.started = monotonic_ns()
        self._pending += data
        self._advance()

    def _advance(self) -> None:
        """Work through what is buffered, until that runs out or a request is waiting for its answer."""
        if self._advancing or self._resting:
            return
        self._advancing = True
        try:
            while self._pending:
                if self._body is not None:
                    started, data, self._pending = monotonic(), self._pending, b""
                    self._pending = self._body.feed(data)
                    self.body_grew(len(data) - len(self._pending), started)
                elif self.head is not None or self.outgoing.full or not self._read_head():
                    break
                elif self._pending and self.head is None and turn_is_spent():
                    # A pipelined request was answered at once, and thousands more may follow.
                    self._resting = True
                    defer(self._go_on)
                    break
        except Refusal as refusal:
            self._give_up(refusal)
        finally:
            self._advancing = False
        if self._paused or self._pending:
            self._regulate_reading()

    def _regulate_reading(self) -> None:
        if self._paused != (self._resting or len(self._pending) > MAX_HEAD) and not self.transport.is_closing():
            self._paused = not self._paused
            if self._paused:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def _go_on(self) -> None:
        self._resting = False
        self._advance()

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
        # A body that cannot fit is refused at once. It counts only as it arrives, or a claim alone could fill up.
        if refusal is None and head.length > 0 and not self.admission.could_hold(self, head.length):
            refusal = Refusal(503, self.admission.overloaded("http"))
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
            if self._crowded:
                overload = self.admission.overloaded("http", "connections")
            else:
                overload = self.admission.admit("http", self, len(body))
            if overload:
                self.refuse(Refusal(503, overload))
                return
        route.action(self, head, body)

    def _expect_body(self, head: Head) -> None:
        if head.route.chunked:
            self._body = ChunkedBody()
        elif head.header_size is not None and head.length >= _LARGE:
            self._body = body = TensorBody(head.length, head.header_size, self)
            self.transport.set_protocol(body)
        elif head.length > _LONG:
            self._body = LongBody(head.length)
        else:
            self._body = SizedBody(head.length)
        if head.route.expects and not (self._pending or head.route.is_http10):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def body_grew(self, size: int, started: float) -> None:
        """`started` is when the read began, by `time.monotonic()`."""
        body, head = self._body, self.head
        assert body is not None
        self._progress += size
        if body.missing and (rest := self._pacer.rest_after(monotonic() - started)):
            self._resting = True
            self._regulate_reading()
            asyncio.get_running_loop().call_later(rest, self._go_on)
        if head is None:
            self._body = body if body.missing else None
        elif head.route.chunked and (total := self.admission.held.get(self, 0) + size) > self.port.max_body:
            self._give_up(self.port.too_large(total))
        elif not body.missing:
            self._drop_body()
            self._begin(head, body.whole())
        elif not self.hold(size):
            self._give_up(Refusal(503, self.admission.overloaded("http")))

    def hold(self, size: int) -> bool:
        """Count more bytes for the current request, until it has been answered. False means that there is no room."""
        return self.admission.hold(self, self.admission.held.get(self, 0) + size)

    def claim(self) -> Claim:
        address, progress = address_of(self.transport), None if self._body is None else self._progress
        if self.head is None:
            return Claim("http", self.transport, address)
        user = _ANONYMOUS if self.head.route.is_anonymous else self.transport
        return Claim("http", user, address, self._model(self.head), progress)

    def _model(self, head: Head) -> str:
        """Where no model is known, all requests to one path count as one model's."""
        route = head.route
        if self.called is not None and self.called[0] is head:
            return self.called[1]
        if named := _MODEL.search(route.path):
            return named[0]
        # An extension's route is not refused for its path, since it may be about to call a light model.
        return route.path if route.path.startswith("/v2") or self in self.admission.admitted else ""

    def drop(self, message: str) -> None:
        if self.head is None or self.head is self.streamed or self.outgoing.unsent:
            self.abort()
        elif self._body is not None:
            self._give_up(Refusal(503, message))
        elif not self.transport.is_closing():
            # The request's action learns of it as of a hang-up, and what that then answers goes nowhere.
            self._dropped = True
            body = self.port.error_body(self.head, Refusal(503, message))
            headers = JSON + header_lines(ADVICE[503]) + self.head.route.reply_headers + b"Connection: close\r\n"
            self.transport.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (STATUS_LINES[503], headers, len(body), body))
            close_transport(self.transport)

    def _drop_body(self) -> None:
        if self._body is not None:
            if isinstance(self._body, TensorBody) and not self.transport.is_closing():
                self.transport.set_protocol(self)
            self.admission.release(self)
            self._body = None

    def close_after_reply(self) -> None:
        if self.phase is _OPEN:
            self.phase = _LAST

    def _give_up(self, refusal: Refusal) -> None:
        """Answer a request whose end cannot be found, or is not worth waiting for."""
        self._drop_body()
        self.phase = _CLOSING
        self._pending = b""
        self.refuse(refusal)

    def refuse(self, refusal: Refusal) -> None:
        status = self.port.status_of(self.head, refusal)
        body = self.port.error_body(self.head, refusal)
        self.reply(status, JSON + header_lines(ADVICE.get(status, {})), body)

    def reply(self, status: int, headers: bytes, body: bytes, parts: Sequence[Buffer] = ()) -> None:
        """Answer the current request. `parts` follow `body`."""
        if self.transport.is_closing():
            return self.finished(503 if self._dropped else status)
        route = None if self.head is None else self.head.route
        if route is not None:
            headers += route.reply_headers
        if route is None or not route.keep_alive or self.phase is not _OPEN or self.port.closing:
            self.close_after_reply()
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
            self.outgoing.write((start, body, *parts), size)
        return self.finished(status)

    def finished(self, status: int) -> None:
        """The current request has had its whole answer."""
        if self.admission.log_access and self.head is not None:
            self._record(self.head, status)
        self.admission.release(self)
        self.head = self.request = self.on_event = None
        if self.phase is not _OPEN:
            self._close()
        elif self._pending or self._body or self.outgoing.full:
            self.started = monotonic_ns()
            self._advance()

    def _record(self, head: Head, status: int) -> None:
        request_id = (self.request and self.request.id) or head.fields.text(b"x-request-id")
        peer = address_of(self.transport)
        method, path = head.route.method, head.route.path
        fields, self.log_fields = self.log_fields, {}
        self.admission.record(
            self.started, request_id, protocol="http", peer=peer, method=method, path=path, status=status, **fields
        )

    def _close(self) -> None:
        """Closing with input unread resets the connection, and the client may lose the answer with it."""
        unread = self.phase is _CLOSING or self._body is not None
        self.phase, self._body, self._pending = _CLOSING, None, b""
        self._end_output(linger=unread)

    def _end_output(self, *, linger: bool) -> None:
        if self.outgoing.waiting:
            self._when_sent = functools.partial(self._end_output, linger=linger)
        elif not linger:
            close_transport(self.transport)
        elif not self.transport.is_closing():
            self.transport.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def pause_writing(self) -> None:
        self.outgoing.pause()

    def resume_writing(self) -> None:
        self.outgoing.resume()
        if self.congested and (not self.outgoing.full or self.outgoing.unsent <= self.admission.stream_share() // 2):
            self.set_congested(False)
        if self._when_sent is not None:
            self._when_sent()
        self._advance()

    def set_congested(self, congested: bool) -> None:
        self.congested = self.outgoing.pauses_model = congested
        if self.on_event is not None:
            self.on_event("congested" if congested else "drained")

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.outgoing.discard()
        self._drop_body()
        self.phase = _CLOSING
        self._pending = b""
        if self.request is not None:
            call_or_defer(self.admission.gateway.cancel, self.request)
        if self.on_event is not None:
            self.on_event("lost")

    def sweep(self, now: float) -> None:
        """Close the connection if it has been stuck in one state for too long."""
        limits, unsent = self.admission.limits, self.outgoing.unsent
        if unsent or self.outgoing in self.admission.held:
            self.outgoing.count()
        reading = self._body is not None or (self.head is None and bool(self._pending))
        if unsent:
            state, limit = ("writing", unsent), limits.write_timeout_secs
        elif self.phase is _CLOSING:
            state, limit = ("closing", 0), _LINGER
        elif reading:
            state, limit = ("reading", self._progress // _SLOWEST), limits.read_timeout_secs
        elif self.head is None:
            # One that has never sent a request gets no longer than one that sends too slowly.
            state, limit = ("idle", 0), limits.idle_timeout_secs if self.started else limits.read_timeout_secs
        else:
            state, limit = ("working", 0), 0
        if state[0] in ("working", "writing") and (self.head is not None or self._mark != (state, self.started)):
            self._worked_until = now
        if self._mark != (state, self.started):
            self._mark, self._mark_time = (state, self.started), now
        elif limit and now - self._mark_time > limit:
            if state[0] == "reading" and not isinstance(self._body, SkippedBody):
                self._give_up(Refusal(408, f"the request arrived too slowly for --read-timeout-secs={limit:g}"))
            elif unsent:
                self.abort()
            else:
                close_transport(self.transport)

    def unparsed(self) -> int:
        return len(self._pending)

    def activity(self) -> Activity:
        since = max(self.opened, self.started / 1e9)
        if self.head is not None and self._body is None:
            return Activity(since, self._model(self.head) or self.head.route.path)
        return Activity(max(since, self._worked_until), is_unused=not self.started)

    def evict(self, message: str) -> None:
        if self.head is None:
            self.abort()
        else:
            self.drop(message)
            close_transport(self.transport)

    def shutdown(self) -> None:
        """Close now if no request is under way, else after its answer."""
        self.close_after_reply()
        if self.phase is _CLOSING or (self.head is None and not self._pending):
            self._end_output(linger=False)


class StreamedReply:
    """An answer that is written in pieces. Its writer should wait while the connection is `congested`."""

    def __init__(self, connection: Connection, status: int, headers: bytes, length: int | None = None) -> None:
        """`headers` are whole lines. With a `length`, they wait to leave together with the first piece."""
        assert connection.head is not None
        route = connection.head.route
        self._connection = connection
        self._status = status
        has_body = status not in (204, 304)
        self._sends_body = has_body and route.method != "HEAD"
        # HTTP/1.0 has no chunks. There the end of the connection ends a stream.
        self._chunked = length is None and has_body and not route.is_http10
        self._missing = length if self._sends_body else None
        if route.is_http10 or not route.keep_alive or connection.port.closing:
            connection.close_after_reply()
        if connection.phase is not _OPEN:
            headers += b"Connection: close\r\n"
        if self._chunked:
            headers += b"Transfer-Encoding: chunked\r\n"
        elif length is not None:
            headers += b"Content-Length: %d\r\n" % length
        first_line = STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        self._unsent_head = b"%b%b%b\r\n" % (first_line, route.reply_headers, headers)
        if length is None:
            self.write(b"")

    def write(self, data: bytes, *, last: bool = False) -> None:
        """The `last` piece ends the request. Raises if the pieces do not add up to the length."""
        if self._missing is not None:
            self._missing -= len(data)
            if self._missing < 0 or (last and self._missing):
                raise RuntimeError("the size of a response's body differs from its Content-Length")
        parts, self._unsent_head = [self._unsent_head], b""
        if self._sends_body and not self._chunked:
            parts.append(data)
        elif self._sends_body:
            if data:
                parts += (b"%x\r\n" % len(data), data, b"\r\n")
            if last:
                parts.append(b"0\r\n\r\n")
        connection, outgoing = self._connection, self._connection.outgoing
        if any(parts) and not connection.transport.is_closing():
            connection.streamed = connection.head
            outgoing.write([part for part in parts if part], len(data))
        if last:
            connection.congested = outgoing.pauses_model = False
            connection.finished(self._status)
        elif outgoing.full and not connection.congested and outgoing.unsent > connection.admission.stream_share():
            connection.set_congested(True)

    def fail(self, refusal: Refusal) -> None:
        """Refuse the request if nothing has been sent. Otherwise close, which shows that the answer is cut short."""
        if self._unsent_head:
            self._connection.refuse(refusal)
        else:
            self._connection.close_after_reply()
            self._connection.finished(self._status)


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
