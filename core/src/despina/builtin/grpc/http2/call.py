"""One gRPC call, with the buffers that it has while a message arrives or waits to leave."""

from collections import deque
from struct import Struct
from typing import Protocol

from despina.builtin.grpc.http2 import frames
from despina.builtin.grpc.http2.bounds import STREAM_WINDOW
from despina.builtin.grpc.http2.buffers import LARGE, allocate
from despina.builtin.grpc.http2.compression import Deflater, Inflater
from despina.builtin.grpc.http2.frames import PREFIX
from despina.builtin.grpc.http2.headers import CallTemplate, HeaderReader
from despina.builtin.grpc.http2.hpack import Value
from despina.builtin.grpc.http2.loop import LoopAccess
from despina.builtin.grpc.http2.metadata import HeaderLayout
from despina.builtin.grpc.http2.responses import OK, RESPONSE, trailers
from despina.builtin.grpc.http2.writer import Writer
from despina.builtin.grpc.interface import PROBE_SIZE, Budget, Buffer, Handler, Message, Metadata, Status
from despina.plugins.ports import Claim, Holder

# The fast paths pack whole replies from these pieces. First, the two HEADERS frames' headers up to their stream id.
_BEGIN = frames.frame(frames.HEADERS, frames.END_HEADERS, 0, RESPONSE)[:5]
_END = frames.frame(frames.HEADERS, frames.END_HEADERS | frames.END_STREAM, 0, OK)[:5]
# A DATA frame's header (its length times 256, as its type is 0; no flags; the stream), then a message's prefix.
_DATA = "IxIxI"
_before_message = Struct(">" + _DATA).pack
_before_reply = Struct(f">5sI{len(RESPONSE)}s{_DATA}").pack
_after_reply = Struct(f">5sI{len(OK)}s").pack


# A message this small does not count against --max-pending-bytes, so that health checks pass under overload.
_FREE = 1 << 10
# Up to this many bytes are decompressed on the event loop. A thread does the rest, in steps that double.
_INFLATE_ON_LOOP = 64 << 10
_FIRST_STEP = 1 << 20
_LARGEST_STEP = 16 << 20
# So many of the messages that arrive together are delivered even if the loop's turn is spent.
_MESSAGES_AT_ONCE = 4
_RELEASED_AT_ONCE = 256 << 10  # Bytes of an inbox's backlog.

# The sizes of an outbox at which the service is told to stop sending, and to go on.
_CONGESTED = 1 << 20
_DRAINED = 256 << 10
_SMALLEST_TO_DEFLATE = 256
_DEFLATE_ON_LOOP = 8 << 10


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

    def _end(self) -> None:
        self.live = False
        self.handler = None
        if (inbox := self.inbox) is not None:
            self.inbox = None
            inbox.discard()

    def _outbox(self) -> "Outbox":
        if self.outbox is None:
            self.outbox = Outbox(self)
        return self.outbox


class Inbox(Holder):
    """Puts a call's messages together. A call has an inbox only while one is incomplete, compressed or held back."""

    def __init__(self, call: Http2Call) -> None:
        self._call = call
        self._prefix = b""
        self._compressed = 0
        self._buffer: memoryview | None = None
        self.filled = 0
        self._inflater: Inflater | None = None
        self._working = False
        """Whether another thread has the inflater."""
        self._backlog = bytearray()
        """Bytes that came while no message could be delivered. The stream's window bounds them."""
        self._reserved = 0
        """The bytes that the current message counts against --max-pending-bytes."""
        self.held = False
        """Whether the service has asked for no more messages for now."""
        self.mark: tuple[float, int] | None = None
        """The time and `filled` when `ConnectionTimeouts` last saw this message make progress."""

    @property
    def stopped(self) -> bool:
        """Whether no message can be delivered now for a reason on the server's side, so no timeout applies."""
        return self.held or self._inflater is not None or bool(self._backlog)

    def feed(self, chunk: memoryview) -> None:
        stopped = self.stopped
        used = 0 if stopped else self._parse(chunk)
        if used < len(chunk) and self._call.inbox is self:
            self._backlog += chunk[used:]
            if self._count() and not stopped:
                self._resume_later()
        self._catch_up()

    def extend(self, chunk: memoryview) -> bool:
        """The fast path for bytes from the middle of a message. Returns False, and takes nothing, for any others."""
        buffer, start = self._buffer, self.filled
        end = start + len(chunk)
        if buffer is None or not start < end < self._reserved or self.held or self._backlog:
            return False
        buffer[start:end] = chunk
        self.filled = end
        return True

    def space(self) -> memoryview | None:
        """Return the rest of the current message, for the caller to write to and then `advance`."""
        return None if self._buffer is None or self.stopped else self._buffer[self.filled :]

    def advance(self, size: int) -> None:
        assert self._buffer is not None
        self._grow(self._buffer, size)
        self._catch_up()

    def resume(self) -> None:
        """Deliver what has piled up, now that the service or the decompression is ready for it."""
        if self._call.inbox is not self or self.held:
            return
        if self._inflater is not None:
            if not self._working:
                self._inflated()
            return
        if self._backlog:
            backlog = self._backlog
            # The traceback of a request's error may keep `_parse`'s frame, so its view is released by hand.
            with memoryview(backlog) as view, view[:_RELEASED_AT_ONCE] as piece:
                used = self._parse(piece)
            del backlog[:used]
            if self._call.inbox is self and self._count() and backlog:
                self._resume_later()
        self._catch_up()

    def _resume_later(self) -> None:
        """A hold or a decompression calls `resume` itself when it ends."""
        if not self.held and self._inflater is None:
            self._call.session.loop.defer(self.resume)

    def discard(self) -> None:
        self._buffer = self._inflater = None
        self._backlog = bytearray()
        self._count(0)

    def claim(self) -> Claim:
        # A stream that is held back because it reads nothing is dropped for its outbox.
        return self._call.claim()._replace(progress=None if self.stopped else self.filled)

    def drop(self, message: str) -> None:
        self._call.fail(Status.UNAVAILABLE, message)

    def _parse(self, chunk: memoryview) -> int:
        """Return how many bytes were used before the messages had to stop."""
        call = self._call
        at, end, begun = 0, len(chunk), 0
        while at < end and call.inbox is self and not self.held and self._inflater is None:
            if (buffer := self._buffer) is not None:
                size = min(len(buffer) - self.filled, end - at)
                buffer[self.filled : self.filled + size] = chunk[at : at + size]
                at += size
                self._grow(buffer, size)
                continue
            if (begun := begun + 1) > _MESSAGES_AT_ONCE and call.session.loop.turn_is_spent():
                break
            stop = at + PREFIX.size - len(self._prefix)
            self._prefix += chunk[at:stop]
            if stop > end:
                return end
            at = stop
            self._compressed, size = PREFIX.unpack(self._prefix)
            self._prefix = b""
            if not self._acceptable(size):
                break
            if size < LARGE and at + size <= end:
                self._arrived(bytes(chunk[at : at + size]))
                at += size
            else:
                self._begin(size)
        return at

    def _acceptable(self, size: int) -> bool:
        call = self._call
        if self._compressed > 1:
            call.fail(Status.INTERNAL, f"a message begins with {self._compressed}, not 0 or 1: is its prefix missing?")
        elif self._compressed and not call.template.inflate:
            call.fail(Status.INTERNAL, "a message is compressed, but the call has no grpc-encoding")
        elif call.template.probe and size > PROBE_SIZE:
            call.fail(Status.RESOURCE_EXHAUSTED, f"a message has {size} bytes, and a probe's limit is {PROBE_SIZE}")
        elif size > (limit := call.session.max_input):
            call.fail(Status.RESOURCE_EXHAUSTED, f"a message has {size} bytes, and --grpc-max-input-size is {limit}")
        return call.inbox is self

    def _begin(self, size: int) -> None:
        """One that cannot fit is refused at once. It counts only as it arrives, or prefixes alone could fill up."""
        self.filled = 0
        budget = self._call.session.budget
        if size > LARGE and not budget.could_hold(self, size):
            self._call.fail(Status.UNAVAILABLE, budget.overloaded("grpc"))
        elif self._count(size if size < LARGE else _FREE):  # A large buffer takes memory only as it is written.
            try:
                self._buffer = allocate(size)
            except MemoryError:
                self._call.fail(Status.RESOURCE_EXHAUSTED, f"there is no memory for a message of {size} bytes")

    def _grow(self, buffer: memoryview, size: int) -> None:
        """So many more bytes of the current message have been written."""
        self.filled += size
        if self.filled == len(buffer):
            self._buffer = None
            self._arrived(buffer if len(buffer) >= LARGE else bytes(buffer))
        elif self.filled >= self._reserved:
            self._count(min(2 * self.filled, len(buffer)))

    def _arrived(self, message: Buffer) -> None:
        self.mark = None
        # Some clients mark an empty message as compressed without compressing it.
        if not self._compressed or not message:
            self._deliver(message)
            return
        self._inflater = Inflater(message, self._call.template.inflate, self._call.session.max_input)
        if len(message) <= _INFLATE_ON_LOOP:
            self._inflater.step(_INFLATE_ON_LOOP)
        self._inflate()

    def _inflate(self) -> None:
        inflater = self._inflater
        assert inflater is not None
        if inflater.failure is not None:
            self._call.fail(*inflater.failure)
        elif self._call.template.probe and inflater.size > PROBE_SIZE:
            self._call.fail(Status.RESOURCE_EXHAUSTED, f"a message expands past a probe's limit of {PROBE_SIZE} bytes")
        elif inflater.message is None:
            room = min(max(inflater.size, _FIRST_STEP), _LARGEST_STEP)
            if self._count(inflater.size + room):
                self._working = True
                self._call.session.loop.offload(room, lambda: inflater.step(room), self._inflated)
        elif not self.held:
            self._inflater = None
            self._deliver(inflater.message)

    def _inflated(self) -> None:
        self._working = False
        if self._inflater is not None:
            self._inflate()
            if self._inflater is None:
                self.resume()

    def _deliver(self, message: Buffer) -> None:
        # From here the service counts the message.
        if (not self._reserved or self._count(0)) and self._call.handler is not None:
            self._call.handler.message(message)

    def _count(self, reserve: int | None = None) -> bool:
        """Count the backlog and the current message against the budget, or fail the call."""
        if reserve is not None:
            self._reserved = reserve
        budget = self._call.session.budget
        size = self._reserved + len(self._backlog)
        if budget.hold(self, size if size > _FREE else 0):
            return True
        self._call.fail(Status.UNAVAILABLE, budget.overloaded("grpc"))
        return False

    def _catch_up(self) -> None:
        """If nothing is waiting to be delivered, say so to the call, which drops this inbox between messages."""
        call = self._call
        if call.inbox is not self or self.stopped:
            return
        if self._buffer is None and not self._prefix:
            call.inbox = None
            call.caught_up()
        elif call.sending:
            call.caught_up()
        else:
            call.fail(Status.INTERNAL, "the request ends in the middle of a message")


class Outbox(Holder):
    """What a call has yet to send. A call has an outbox only while something waits for a window, the socket or zlib."""

    def __init__(self, call: Http2Call) -> None:
        self._call = call
        self._parts: deque[Buffer] = deque()
        self.ready = 0
        """The bytes in `_parts`."""
        self._deflaters: deque[Deflater] = deque()
        """Messages that wait their turn behind the first, which another thread is compressing."""
        self.size = 0
        """The bytes in `_parts` and `_deflaters`. They count against --max-pending-bytes."""
        self._largest = 0
        """Of its messages. One's memory is free only once all of it has gone."""
        self._sent = 0
        self.pauses_model = False
        self.trailers: bytes | None = None
        self._congested = False
        self.stuck_since: float | None = None
        """Since when a closed window has kept it from sending, as `ConnectionTimeouts` has seen."""

    def add(self, message: Message) -> None:
        call = self._call
        parts: list[Buffer]
        if isinstance(message, list):
            parts = [view.cast("B") for part in message if (view := memoryview(part)).nbytes]
        else:
            parts = [message] if message else []
        size = sum(map(len, parts))
        self.size += frames.PREFIX.size + size
        self._largest = max(self._largest, size)
        call.session.budget.hold(self, max(self.size, self._largest), True)
        if call.template.deflate and (size >= _SMALLEST_TO_DEFLATE or self._deflaters):
            self._deflaters.append(Deflater(parts, size, call.template.deflate, call.session.compression_level))
            if len(self._deflaters) == 1:
                self._deflate()
        else:
            self._queue(parts, size, False)
        if self.size > _CONGESTED and not self._congested and call.handler is not None:
            self._congested = True
            call.handler.congested(True)

    def drain(self, quota: int) -> int:
        """Frame what the windows allow, up to `quota` bytes, and return how many that was."""
        call = self._call
        writer = call.session.writer
        if self.ready and not call.started:
            call.started = True
            writer.headers(call.id, call.template.response, 0)
        sent = max(0, min(self.ready, call.window, writer.window, quota))
        if sent:
            self._frame(sent)
        if not self.size and self.trailers is not None:
            block = self.trailers if call.started else call.template.response + self.trailers
            writer.headers(call.id, block, frames.END_STREAM)
            if call.sending:
                writer.out.append(frames.reset(call.id, frames.Code.NO_ERROR))
            call.session.forget(call)
            return sent
        if not self.size:
            call.outbox = None
        if self._congested and self.size <= _DRAINED and call.handler is not None:
            self._congested = self.pauses_model = False
            call.handler.congested(False)
        return sent

    def discard(self) -> None:
        if self._deflaters:
            self._deflaters[0].abandoned = True
            self._deflaters.clear()
        self._parts.clear()
        self.ready = 0
        self._shrink(self.size)

    def claim(self) -> Claim:
        progress = self._sent if self.ready else None
        window = self._call.session.largest_window
        return self._call.claim()._replace(progress=progress, pauses_model=self.pauses_model, window=window)

    def drop(self, message: str) -> None:
        # Trailers cannot follow half a message.
        self._call.session.writer.control(frames.reset(self._call.id, frames.Code.ENHANCE_YOUR_CALM))
        self._call.drop()

    def _shrink(self, size: int) -> None:
        self.size -= size
        self._call.session.budget.hold(self, max(self.size, self._largest) if self.size else 0, True)

    def _frame(self, size: int) -> None:
        """Move `size` bytes to the writer as DATA frames, without copying them."""
        call, parts = self._call, self._parts
        writer = call.session.writer
        call.window -= size
        writer.window -= size
        writer.responses += 1
        self.ready -= size
        self._sent += size
        self._shrink(size)
        self.stuck_since = None
        out = writer.out
        while size:
            left = min(size, writer.frame_size)
            size -= left
            out.append(frames.HEADER.pack(left << 8, 0, call.id))
            while left:
                part = parts.popleft()
                if len(part) > left:
                    part = memoryview(part)
                    parts.appendleft(part[left:])
                    part = part[:left]
                out.append(part)
                left -= len(part)

    def _queue(self, parts: list[Buffer], size: int, compressed: bool) -> None:
        self._parts.append(frames.PREFIX.pack(compressed, size))
        self._parts += parts
        self.ready += frames.PREFIX.size + size
        self._call.session.writer.wake(self._call)

    def _deflate(self) -> None:
        while self._deflaters:
            deflater = self._deflaters[0]
            if deflater.size > _DEFLATE_ON_LOOP:
                self._call.session.loop.offload(deflater.size, deflater.run, self._deflated)
                return
            if deflater.size >= _SMALLEST_TO_DEFLATE:
                deflater.run()
            self._queue_deflated()

    def _deflated(self) -> None:
        if self._deflaters:
            self._queue_deflated()
            self._deflate()

    def _queue_deflated(self) -> None:
        deflater = self._deflaters.popleft()
        self._shrink(deflater.saved)
        self._queue(deflater.parts, deflater.size - deflater.saved, deflater.saved > 0)
