"""Puts the messages of a gRPC call together from its DATA frames."""

from typing import Protocol

from despina.builtin.grpc.http2.buffers import LARGE, allocate
from despina.builtin.grpc.http2.compression import Inflater
from despina.builtin.grpc.http2.frames import PREFIX
from despina.builtin.grpc.http2.headers import CallTemplate
from despina.builtin.grpc.http2.loop import LoopAccess
from despina.builtin.grpc.interface import PROBE_SIZE, Budget, Buffer, Handler, Status
from despina.plugins.ports import Claim, Holder

# A message this small does not count against --max-pending-bytes, so that health checks pass under overload.
_FREE = 1 << 10
# Up to this many bytes are decompressed on the event loop. A thread does the rest, in steps that double.
_INFLATE_ON_LOOP = 64 << 10
_FIRST_STEP = 1 << 20
_LARGEST_STEP = 16 << 20
# So many of the messages that arrive together are delivered even if the loop's turn is spent.
_MESSAGES_AT_ONCE = 4
_RELEASED_AT_ONCE = 256 << 10  # Bytes of an inbox's backlog.


class InboxSession(Protocol):
    """What an inbox uses of its connection's `Session`."""

    loop: LoopAccess
    budget: Budget
    max_input: int


class InboxCall(Protocol):
    """What an inbox uses of its `Http2Call`."""

    template: CallTemplate
    handler: Handler | None
    inbox: "Inbox | None"
    sending: bool

    @property
    def session(self) -> InboxSession: ...

    def claim(self) -> Claim: ...

    def caught_up(self) -> None: ...

    def fail(self, status: Status, message: str) -> None: ...


class Inbox(Holder):
    """Puts a call's messages together. A call has an inbox only while one is incomplete, compressed or held back."""

    def __init__(self, call: InboxCall) -> None:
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
