"""Gathers a connection's frames into one write, and shares the socket and the connection's window among its calls."""

import asyncio
from typing import Protocol

from despina.builtin.grpc.http2 import frames
from despina.builtin.grpc.http2.hpack import EMPTY_TABLE
from despina.builtin.grpc.http2.loop import LoopAccess
from despina.builtin.grpc.interface import Buffer

# The bytes that one call may send before the next has its turn, and that all may send in one turn of the loop.
_PER_CALL = 256 << 10
_PER_TURN = 1 << 20
# Up to this many bytes, joining the frames costs less than writing them as parts.
_JOIN = 32 << 10
_MOST_GATHERED = 256


class Unsent(Protocol):
    """What the writer uses of a call's `Outbox`."""

    ready: int

    def drain(self, quota: int) -> int: ...


class Sender(Protocol):
    """What the writer uses of a `Http2Call`."""

    id: int
    window: int

    @property
    def outbox(self) -> Unsent | None: ...


class Writer:
    """Owns the frames that a session has yet to write, and gives its calls their turns at the socket."""

    def __init__(self, socket: asyncio.Transport, loop: LoopAccess) -> None:
        self._socket = socket
        self._loop = loop
        self.out: list[Buffer] = []
        self.flush_due = False
        """Whether a flush is coming anyway. Always so while `out` has something."""
        self.ready: dict[int, Sender] = {}
        """Calls whose outboxes may be able to send, in the order of their turns."""
        self._blocked: dict[int, Sender] = {}
        """Calls that wait for the connection's window."""
        self.window = frames.DEFAULT_WINDOW
        self.frame_size = frames.DEFAULT_FRAME
        self.direct_limit = frames.DEFAULT_FRAME
        """The largest DATA frame that a call may `put` or `write` without an outbox. 0 turns the fast paths off."""
        self.responses = 0
        """A count of the times that headers or data were sent."""
        self.wrote_much = False
        """Set at each large write, for `ConnectionTimeouts` to clear."""
        self.paused = False
        self.unread_control = 0
        """The bytes of control frames since the socket's buffer filled."""
        self._table_notice = b""
        self._table_emptied = False
        self._draining = False

    def write(self, data: bytes) -> None:
        """Write to the socket now."""
        try:
            self._socket.write(data)
        except RuntimeError:
            # uvloop closes a broken socket at once, and reports the lost connection a turn later.
            self.pause()

    def put(self, data: bytes) -> None:
        """Add to the next write, which comes at the end of this turn of the loop."""
        self.out.append(data)
        if not self.flush_due:
            self.schedule()
        elif len(self.out) >= _MOST_GATHERED:
            self._write_out(0)

    def control(self, frame: bytes) -> None:
        """`put` a frame that flow control does not hold back, such as an acknowledgement."""
        if self.paused:
            self.unread_control += len(frame)
        self.put(frame)

    def headers(self, stream: int, block: bytes, flags: int) -> None:
        if self._table_notice:
            block, self._table_notice = self._table_notice + block, b""
            self._update_direct_limit()
        self.responses += 1
        self.out.append(frames.frame(frames.HEADERS, flags | frames.END_HEADERS, stream, block))

    def empty_table(self) -> None:
        """A client has shrunk HPACK's table for our headers. We never use it, but our next block must confirm that."""
        if not self._table_emptied:
            self._table_emptied = True
            self._table_notice = EMPTY_TABLE
            self._update_direct_limit()

    def wake(self, call: Sender) -> None:
        """Give a call a turn at the next flush."""
        self.ready[call.id] = call
        self.schedule()

    def forget(self, call: Sender) -> None:
        self.ready.pop(call.id, None)
        self._blocked.pop(call.id, None)

    def grow_window(self, increment: int) -> None:
        self.window += increment
        if self.window > frames.INT31:
            raise frames.Violation("the connection's window has overflowed", frames.Code.FLOW_CONTROL_ERROR)
        if self._blocked:
            self.ready = self._blocked | self.ready
            self._blocked = {}

    def pause(self) -> None:
        self.paused = True
        self._update_direct_limit()

    def resume(self) -> None:
        self.paused = False
        self.unread_control = 0
        self._update_direct_limit()
        if self.ready:
            self.schedule()

    def forbid_direct_writes(self) -> None:
        """Make every call end through its outbox, so that the session sees the last one go."""
        self._draining = True
        self._update_direct_limit()

    def schedule(self) -> None:
        if not self.flush_due:
            self.flush_due = True
            self._loop.soon(self.flush)

    def flush(self) -> None:
        """Let the ready calls' outboxes add frames in turn, and write everything."""
        self.flush_due = True
        sent = 0
        while self.ready and sent < _PER_TURN and not self.paused:
            call = self.ready.pop(next(iter(self.ready)))
            if (outbox := call.outbox) is None:
                continue
            size = outbox.drain(_PER_CALL)
            sent += size
            if outbox.ready and size:
                self.ready[call.id] = call
            elif outbox.ready and self.window <= 0:
                self._blocked[call.id] = call
        if self.out:
            self._write_out(sent)
        self.flush_due = False
        if self.ready and not self.paused:
            self.schedule()

    def _write_out(self, size: int) -> None:
        parts, self.out = self.out, []
        if size <= _JOIN:
            self.write(b"".join(parts))
            return
        self.wrote_much = True
        try:
            self._socket.writelines(parts)
        except RuntimeError:
            self.pause()

    def _update_direct_limit(self) -> None:
        unusual = self.paused or self._table_notice or self._draining
        self.direct_limit = 0 if unusual else frames.DEFAULT_FRAME
