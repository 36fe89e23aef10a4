"""One gRPC call: its state, its windows, and the fast paths by which a small message leaves."""

from struct import Struct
from typing import Protocol

from despina.builtin.grpc.http2 import frames
from despina.builtin.grpc.http2.bounds import STREAM_WINDOW
from despina.builtin.grpc.http2.headers import CallTemplate, HeaderReader
from despina.builtin.grpc.http2.hpack import Value
from despina.builtin.grpc.http2.inbox import Inbox
from despina.builtin.grpc.http2.loop import LoopAccess
from despina.builtin.grpc.http2.metadata import HeaderLayout
from despina.builtin.grpc.http2.outbox import Outbox
from despina.builtin.grpc.http2.responses import OK, RESPONSE, trailers
from despina.builtin.grpc.http2.writer import Writer
from despina.builtin.grpc.interface import Budget, Handler, Message, Metadata, Status
from despina.plugins.ports import Claim

# The fast paths pack whole replies from these pieces. First, the two HEADERS frames' headers up to their stream id.
_BEGIN = frames.frame(frames.HEADERS, frames.END_HEADERS, 0, RESPONSE)[:5]
_END = frames.frame(frames.HEADERS, frames.END_HEADERS | frames.END_STREAM, 0, OK)[:5]
# A DATA frame's header (its length times 256, as its type is 0; no flags; the stream), then a message's prefix.
_DATA = "IxIxI"
_before_message = Struct(">" + _DATA).pack
_before_reply = Struct(f">5sI{len(RESPONSE)}s{_DATA}").pack
_after_reply = Struct(f">5sI{len(OK)}s").pack


class CallSession(Protocol):
    """What a call uses of its connection's `Session`."""

    loop: LoopAccess
    budget: Budget
    headers: HeaderReader
    writer: Writer
    calls: dict[int, "Http2Call"]
    max_input: int
    compression_level: int
    peer: str
    largest_window: int

    def forget(self, call: "Http2Call") -> None: ...


class Http2Call:
    """One stream, and the `Stream` that the service writes to. Its `Session` owns it.

    It owns the stream's two windows. A small message goes straight to the writer, and any other through an `Outbox`.
    """

    __slots__ = (
        "_layout", "_values", "allowed", "content_length", "deadline", "handler", "id", "inbox", "live",
        "outbox", "received", "sending", "session", "started", "template", "window",
    )  # fmt: skip

    def __init__(
        self,
        session: CallSession,
        id: int,
        template: CallTemplate,
        layout: HeaderLayout,
        values: list[Value],
        length: int,
        window: int,
    ) -> None:
        self.session = session
        self.id = id
        self.template = template
        self._layout = layout
        self._values = values
        self.content_length = length
        self.window = window
        """The send window: how many more bytes of DATA the client will take."""
        self.received = 0
        """The bytes of DATA frames, without their padding."""
        self.allowed = STREAM_WINDOW
        """How high flow control lets `received` go."""
        self.handler: Handler | None = None
        self.inbox: Inbox | None = None
        self.outbox: Outbox | None = None
        self.deadline = 0.0
        self.live = True
        """False once the call has ended for the service. The stream stays open until its trailers have gone."""
        self.sending = True
        """Whether the client may still send, which it ends with END_STREAM."""
        self.started = False
        """Whether the response's headers have gone."""

    def header(self, name: bytes) -> bytes:
        return self._layout.header(self._values, name) if name in self._layout.positions else b""

    def metadata(self) -> Metadata:
        return self._layout.metadata(self.session.headers.decoder.texts(self._values))

    def reply(self, message: Message) -> None:
        if not self.live:
            return
        session = self.session
        writer = session.writer
        # The fast path: headers, message and trailers in one piece, if the request is over and the reply fits.
        if (
            type(message) is bytes
            and (size := len(message) + 5) <= writer.direct_limit
            and size <= writer.window
            and size <= self.window
            and not (self.sending or self.started)
            and self.inbox is None
            and self.outbox is None
            and self.template.response is RESPONSE
        ):
            self.live = False
            self.handler = None
            writer.window -= size
            writer.responses += 1
            id, calls = self.id, session.calls
            del calls[id]
            data = _before_reply(_BEGIN, id, RESPONSE, size * 256, id, size - 5) + message + _after_reply(_END, id, OK)
            if calls or writer.flush_due:
                writer.put(data)
            else:
                # No other reply can join this one, so there is nothing to wait for.
                writer.write(data)
            return
        self._end()
        outbox = self._outbox()
        outbox.trailers = OK
        outbox.add(message)

    def send(self, message: Message) -> None:
        if not self.live:
            return
        if type(message) is bytes and self.outbox is None and self.started and not self.template.deflate:
            writer = self.session.writer
            size = len(message) + 5
            if size <= writer.direct_limit and size <= self.window and size <= writer.window:
                self.window -= size
                writer.window -= size
                writer.responses += 1
                writer.put(_before_message(size * 256, self.id, size - 5) + message)
                return
        self._outbox().add(message)

    def finish(self, status: Status, message: str = "") -> None:
        if self.live:
            self._end()
            self._outbox().trailers = trailers(status, message)
            self.session.writer.wake(self)

    def hold(self, held: bool) -> None:
        if held and self.inbox is None and self.live and self.sending:
            self.inbox = Inbox(self)
        if self.inbox is not None and self.inbox.held != held:
            self.inbox.held = held
            if not held:
                # Not at once: the service would be entered again from inside its own call.
                self.session.loop.soon(self.inbox.resume)

    def claim(self) -> Claim:
        return Claim("grpc", self.session.writer, self.session.peer.rpartition(":")[0])

    def unsent(self) -> int:
        return 0 if self.outbox is None else self.outbox.size

    def pauses_model(self) -> None:
        if self.outbox is not None:
            self.outbox.pauses_model = True

    def feed(self, chunk: memoryview) -> None:
        """Take the next bytes of the request's DATA frames."""
        if self.live:
            if self.inbox is None:
                self.inbox = Inbox(self)
            self.inbox.feed(chunk)

    def caught_up(self) -> None:
        """The service has had every whole message so far: tell it that they were the last, or refill the window."""
        if self.handler is None:
            return
        if not self.sending:
            self.handler.half_closed()
        elif (increment := self.received + STREAM_WINDOW - self.allowed) >= STREAM_WINDOW // 4:
            self.allowed += increment
            self.session.writer.control(frames.window_update(self.id, increment))

    def fail(self, status: Status, message: str) -> None:
        """End the call with this status, and tell the service that it is cancelled."""
        handler = self.handler
        self.finish(status, message)
        if handler is not None:
            handler.cancelled()

    def drop(self) -> None:
        """End the call and its stream, and send nothing more."""
        handler = self.handler
        self._end()
        if self.outbox is not None:
            self.outbox.discard()
        self.session.forget(self)
        if handler is not None:
            handler.cancelled()

    def forget(self) -> None:
        """The trailers have gone, and so the stream is closed."""
        self.session.forget(self)

    def _end(self) -> None:
        self.live = False
        self.handler = None
        if (inbox := self.inbox) is not None:
            self.inbox = None
            inbox.discard()

    def _outbox(self) -> Outbox:
        if self.outbox is None:
            self.outbox = Outbox(self)
        return self.outbox
