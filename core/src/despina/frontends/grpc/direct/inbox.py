"""Puts a call's messages together. A call has an inbox only while one is incomplete, compressed or held back."""

from typing import TYPE_CHECKING

from despina.frontends.grpc.direct.buffers import LARGE, allocate
from despina.frontends.grpc.direct.compression import Inflater
from despina.frontends.grpc.direct.frames import PREFIX
from despina.frontends.grpc.interface import OVERLOADED, PROBE_SIZE, Buffer, Status

if TYPE_CHECKING:
    from despina.frontends.grpc.direct.call import Call

# Below this a message is not counted, so that a health check passes while the budget is spent.
_FREE = 1 << 10
_INFLATE_ON_LOOP = 64 << 10
_FIRST_STEP = 1 << 20
_LARGEST_STEP = 16 << 20
# How much of what was held back to deliver in one turn of the loop.
_RELEASE = 256 << 10


class Inbox:
    def __init__(self, call: "Call") -> None:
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
        """The room that the current message needs."""
        self._counted = 0
        """What has been taken from the budget."""
        self.held = False
        self.mark: tuple[float, int] | None = None
        """When the watch last saw this message advance, and to where."""

    @property
    def stopped(self) -> bool:
        """Whether it is the server that keeps the client waiting."""
        return self.held or self._inflater is not None or bool(self._backlog)

    def feed(self, chunk: memoryview) -> None:
        used = 0 if self.stopped else self._parse(chunk)
        if used < len(chunk) and self._call.inbox is self:
            self._backlog += chunk[used:]
            self._count()
        self._settle()

    def extend(self, chunk: memoryview) -> bool:
        """Take bytes that carry the current message on and do not end it. Returns False for any others."""
        buffer, start = self._buffer, self.filled
        end = start + len(chunk)
        if buffer is None or not start < end < len(buffer) or self.held or self._backlog:
            return False
        buffer[start:end] = chunk
        self.filled = end
        return True

    def space(self) -> memoryview | None:
        """Return the rest of the current message, for the caller to write to and then `advance`."""
        return None if self._buffer is None or self.stopped else self._buffer[self.filled :]

    def advance(self, size: int) -> None:
        assert self._buffer is not None
        self.filled += size
        if self.filled == len(self._buffer):
            self._complete(self._buffer)
        self._settle()

    def resume(self) -> None:
        if self._call.inbox is not self or self.held:
            return
        if self._inflater is not None:
            if not self._working:
                self._inflated()
            return
        if self._backlog:
            backlog = self._backlog
            with memoryview(backlog) as view:
                used = self._parse(view[:_RELEASE])
            del backlog[:used]
            if self._call.inbox is self and self._count() and backlog and not self.held:
                self._call.session.link.soon(self.resume)
        self._settle()

    def discard(self) -> None:
        self._buffer = self._inflater = None
        self._backlog = bytearray()
        self._count(0)

    def _parse(self, chunk: memoryview) -> int:
        """Return how many bytes were used before the messages had to stop."""
        call = self._call
        at, end = 0, len(chunk)
        while at < end and call.inbox is self and not self.held and self._inflater is None:
            if (buffer := self._buffer) is not None:
                size = min(len(buffer) - self.filled, end - at)
                buffer[self.filled : self.filled + size] = chunk[at : at + size]
                at += size
                self.filled += size
                if self.filled == len(buffer):
                    self._complete(buffer)
                continue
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
        elif self._compressed and not call.head.inflate:
            call.fail(Status.INTERNAL, "a message is compressed, but the call has no grpc-encoding")
        elif call.head.probe and size > PROBE_SIZE:
            call.fail(Status.RESOURCE_EXHAUSTED, f"a message has {size} bytes, and a probe's limit is {PROBE_SIZE}")
        elif size > (limit := call.session.max_input):
            call.fail(Status.RESOURCE_EXHAUSTED, f"a message has {size} bytes, and --grpc-max-input-size is {limit}")
        return call.inbox is self

    def _begin(self, size: int) -> None:
        self.filled = 0
        if self._count(size):
            try:
                self._buffer = allocate(size)
            except MemoryError:
                self._call.fail(Status.RESOURCE_EXHAUSTED, f"there is no memory for a message of {size} bytes")

    def _complete(self, buffer: memoryview) -> None:
        self._buffer = None
        self._arrived(buffer if len(buffer) >= LARGE else bytes(buffer))

    def _arrived(self, message: Buffer) -> None:
        self.mark = None
        # Some clients mark an empty message as compressed without compressing it.
        if not self._compressed or not message:
            self._deliver(message)
            return
        self._inflater = Inflater(message, self._call.head.inflate, self._call.session.max_input)
        if len(message) <= _INFLATE_ON_LOOP:
            self._inflater.step(_INFLATE_ON_LOOP)
        self._inflate()

    def _inflate(self) -> None:
        inflater = self._inflater
        assert inflater is not None
        if inflater.failure is not None:
            self._call.fail(*inflater.failure)
        elif self._call.head.probe and inflater.size > PROBE_SIZE:
            self._call.fail(Status.RESOURCE_EXHAUSTED, f"a message expands past a probe's limit of {PROBE_SIZE} bytes")
        elif inflater.message is None:
            room = min(max(inflater.size, _FIRST_STEP), _LARGEST_STEP)
            if self._count(inflater.size + room):
                self._working = True
                self._call.session.link.offload(lambda: inflater.step(room), self._inflated)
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
        if self._counted:
            budget.give_bytes(self._counted)
            self._counted = 0
        if (size := self._reserved + len(self._backlog)) > _FREE:
            if not budget.take_bytes(size):
                self._call.fail(Status.UNAVAILABLE, OVERLOADED)
                return False
            self._counted = size
        return True

    def _settle(self) -> None:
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
