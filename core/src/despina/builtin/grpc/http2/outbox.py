"""Holds what a gRPC call cannot send yet, and frames it as the windows open."""

from collections import deque
from typing import Protocol

from despina.builtin.grpc.http2 import frames
from despina.builtin.grpc.http2.compression import Deflater
from despina.builtin.grpc.http2.headers import CallTemplate
from despina.builtin.grpc.http2.loop import LoopAccess
from despina.builtin.grpc.http2.writer import Writer
from despina.builtin.grpc.interface import Budget, Buffer, Handler, Message
from despina.plugins.ports import Claim, Holder

# The sizes of an outbox at which the service is told to stop sending, and to go on.
_CONGESTED = 1 << 20
_DRAINED = 256 << 10
_SMALLEST_TO_DEFLATE = 256
_DEFLATE_ON_LOOP = 8 << 10


class OutboxSession(Protocol):
    """What an outbox uses of its connection's `Session`."""

    loop: LoopAccess
    budget: Budget
    writer: Writer
    compression_level: int
    largest_window: int


class OutboxCall(Protocol):
    """What an outbox uses of its `Http2Call`."""

    id: int
    window: int
    template: CallTemplate
    handler: Handler | None
    outbox: "Outbox | None"
    sending: bool
    started: bool

    @property
    def session(self) -> OutboxSession: ...

    def claim(self) -> Claim: ...

    def drop(self) -> None: ...

    def forget(self) -> None: ...


class Outbox(Holder):
    """What a call has yet to send. A call has an outbox only while something waits for a window, the socket or zlib."""

    def __init__(self, call: OutboxCall) -> None:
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
            call.forget()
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
