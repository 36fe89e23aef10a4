"""One call: the `Stream` that the service writes to. A small message goes straight to the writer."""

from struct import Struct
from typing import TYPE_CHECKING

from despina.frontends.grpc.direct import frames
from despina.frontends.grpc.direct.bounds import STREAM_WINDOW
from despina.frontends.grpc.direct.fields import Value
from despina.frontends.grpc.direct.heads import Head
from despina.frontends.grpc.direct.inbox import Inbox
from despina.frontends.grpc.direct.metadata import Layout
from despina.frontends.grpc.direct.outbox import Outbox
from despina.frontends.grpc.direct.responses import OK, RESPONSE, trailers
from despina.frontends.grpc.interface import Handler, Message, Metadata, Status

if TYPE_CHECKING:
    from despina.frontends.grpc.direct.session import Session

# Frame headers, up to their stream.
_BEGIN = frames.frame(frames.HEADERS, frames.END_HEADERS, 0, RESPONSE)[:5]
_END = frames.frame(frames.HEADERS, frames.END_HEADERS | frames.END_STREAM, 0, OK)[:5]
# The fields of a DATA frame's header and of a message's prefix. Both flags are zero.
_DATA = "IxIxI"
_before_message = Struct(">" + _DATA).pack
_before_reply = Struct(f">5sI{len(RESPONSE)}s{_DATA}").pack
_after_reply = Struct(f">5sI{len(OK)}s").pack


class Call:
    __slots__ = (
        "_layout", "_values", "allowed", "content_length", "deadline", "handler", "head", "id", "inbox", "live",
        "outbox", "received", "sending", "session", "started", "window",
    )  # fmt: skip

    def __init__(
        self, session: "Session", id: int, head: Head, layout: Layout, values: list[Value], length: int, window: int
    ) -> None:
        self.session = session
        self.id = id
        self.head = head
        self._layout = layout
        self._values = values
        self.content_length = length
        self.window = window
        """How much more the client will take."""
        self.received = 0
        """The bytes of DATA frames, without their padding."""
        self.allowed = STREAM_WINDOW
        """How high flow control lets `received` go."""
        self.handler: Handler | None = None
        self.inbox: Inbox | None = None
        self.outbox: Outbox | None = None
        self.deadline = 0.0
        self.live = True
        """Until the call ends for the service. The stream stays open until its trailers have gone."""
        self.sending = True
        """Until the client ends its side."""
        self.started = False
        """Whether the response's headers have gone."""

    def header(self, name: bytes) -> bytes:
        return self._layout.header(self._values, name) if name in self._layout.positions else b""

    def metadata(self) -> Metadata:
        return self._layout.metadata(self.session.heads.decoder.texts(self._values))

    def reply(self, message: Message) -> None:
        if not self.live:
            return
        session = self.session
        writer = session.writer
        if (
            type(message) is bytes
            and (size := len(message) + 5) <= writer.shortcut
            and size <= writer.window
            and size <= self.window
            and not (self.sending or self.started)
            and self.inbox is None
            and self.outbox is None
            and self.head.response is RESPONSE
        ):
            self.live = False
            self.handler = None
            writer.window -= size
            writer.responses += 1
            id, calls = self.id, session.calls
            del calls[id]
            data = _before_reply(_BEGIN, id, RESPONSE, size * 256, id, size - 5) + message + _after_reply(_END, id, OK)
            if calls or writer.due:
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
        if type(message) is bytes and self.outbox is None and self.started and not self.head.deflate:
            writer = self.session.writer
            size = len(message) + 5
            if size <= writer.shortcut and size <= self.window and size <= writer.window:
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
                self.session.link.soon(self.inbox.resume)

    def feed(self, chunk: memoryview) -> None:
        if self.live:
            if self.inbox is None:
                self.inbox = Inbox(self)
            self.inbox.feed(chunk)

    def caught_up(self) -> None:
        """The service has every whole message so far: tell it that they were the last, or let the client go on."""
        if self.handler is None:
            return
        if not self.sending:
            self.handler.half_closed()
        elif (increment := self.received + STREAM_WINDOW - self.allowed) >= STREAM_WINDOW // 4:
            self.allowed += increment
            self.session.writer.control(frames.window_update(self.id, increment))

    def fail(self, status: Status, message: str) -> None:
        """End the call against the will of the service."""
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
