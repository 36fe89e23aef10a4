"""What the calls of a connection share: the table of streams, the client's settings, deadlines, and shutdown."""

import asyncio
import contextlib
import enum
import logging
import math

from despina.builtin.grpc.http2 import bounds, frames
from despina.builtin.grpc.http2.call import Http2Call
from despina.builtin.grpc.http2.compression import LEVELS
from despina.builtin.grpc.http2.frames import Code, Violation
from despina.builtin.grpc.http2.headers import HeaderReader
from despina.builtin.grpc.http2.loop import LoopAccess
from despina.builtin.grpc.http2.metadata import Malformed
from despina.builtin.grpc.http2.writer import Writer
from despina.builtin.grpc.interface import Refusal, Service, Status
from despina.plugins.ports import GrpcSettings

log = logging.getLogger("despina")

_OUR_SETTINGS = {
    frames.MAX_CONCURRENT_STREAMS: bounds.MAX_STREAMS,
    frames.INITIAL_WINDOW_SIZE: bounds.STREAM_WINDOW,
    frames.MAX_FRAME_SIZE: bounds.MAX_FRAME,
    frames.MAX_HEADER_LIST_SIZE: bounds.MAX_METADATA,
}
SERVER_PREFACE = frames.frame(
    frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*setting) for setting in _OUR_SETTINGS.items())
) + frames.window_update(0, bounds.CONNECTION_WINDOW - frames.DEFAULT_WINDOW)

GOAWAY_PING = b"going..."
"""The ping whose answer shows that the client has seen the first GOAWAY."""


class Phase(enum.Enum):
    """A connection's life. A graceful end takes two GOAWAY frames: a warning, then the last stream to be served."""

    NEW = enum.auto()
    """The client's preface has not come."""
    OPEN = enum.auto()
    WARNED = enum.auto()
    """The first GOAWAY has gone. Calls that were on their way are still accepted."""
    DRAINING = enum.auto()
    """The second GOAWAY has gone. The open calls finish, and no new one is accepted."""
    LINGERING = enum.auto()
    """Everything is written. Closing while the client still sends would make TCP throw away what it has not read."""
    FAILED = enum.auto()
    """Lingering, but briefly, after a connection error."""
    CLOSED = enum.auto()


class Session:
    """Owns the calls and the writer of one connection. The reader drives it, and `ConnectionTimeouts` may end it."""

    def __init__(
        self, service: Service, settings: GrpcSettings, socket: asyncio.Transport, loop: LoopAccess, peer: str
    ) -> None:
        self.socket = socket
        self.loop = loop
        self.budget = service.budget
        self.max_input = settings.grpc_max_input_size
        self.compression_level = LEVELS[settings.grpc_infer_response_compression_level]
        self.headers = HeaderReader(service, self.compression_level > 0)
        self.writer = Writer(socket, loop)
        self.calls: dict[int, Http2Call] = {}
        self.capacity = bounds.MAX_STREAMS
        """How many calls may be open. Zero while no new one is accepted."""
        self.last_id = 0
        self.phase = Phase.NEW
        self.ended = False
        """Whether frames are no longer read or written."""
        self.peer = peer
        self._initial_window = frames.DEFAULT_WINDOW
        self.largest_window = 0
        """The most that the client has let any stream send ahead."""
        self._alarm = math.inf
        self._promised_id = frames.INT31
        """The last stream that a GOAWAY has promised to serve. A later GOAWAY must not name a higher one."""
        self._reason = ""
        self._allowance: float = bounds.ALLOWANCE
        self._refilled = loop.now(), 0

    def send_preface(self) -> None:
        self.phase = Phase.OPEN
        self.writer.control(SERVER_PREFACE)

    def open(self, id: int, block: bytes) -> None:
        """Begin a call from its header block."""
        template, layout, values, timeout, length = self.headers.read(block)
        call = self.calls[id] = Http2Call(self, id, template, layout, values, length, self._initial_window)
        self.last_id = id
        if timeout:
            deadline = call.deadline = self.loop.now() + timeout
            if deadline < self._alarm:
                self._alarm = deadline
                self.loop.set_alarm(deadline)
        opener = template.open
        try:
            handler = opener(call)
        except Refusal as refusal:
            call.finish(refusal.status, refusal.message)
        except Malformed:
            self.reject(call, Code.PROTOCOL_ERROR)
        else:
            if call.live:
                call.handler = handler

    def refuse(self, id: int) -> None:
        """Turn a new stream down, in the way that tells its client to try again."""
        self.last_id = id
        self.writer.control(frames.reset(id, Code.REFUSED_STREAM))
        self.charge_overhead("refused streams")

    def reset(self, call: Http2Call, code: Code) -> None:
        self.writer.control(frames.reset(call.id, code))
        call.drop()

    def reject(self, call: Http2Call, code: Code) -> None:
        """Reset a stream on which the client has broken the protocol."""
        self.reset(call, code)
        self.charge_overhead("stream errors")

    def forget(self, call: Http2Call) -> None:
        """Remove a call whose stream has closed."""
        call.outbox = None
        self.calls.pop(call.id, None)
        self.writer.forget(call)
        if self.phase is Phase.DRAINING and not self.calls:
            self.loop.soon(self._end_if_drained)

    def expire(self) -> None:
        """End the calls whose deadlines have passed. One alarm serves them all, and may outlive its call."""
        now = self.loop.now()
        self._alarm = math.inf
        for call in [call for call in self.calls.values() if 0 < call.deadline <= now]:
            if call.id not in self.calls:
                continue
            call.deadline = 0.0
            if call.outbox is not None and call.outbox.size:
                # Trailers cannot follow half a message.
                self.reset(call, Code.CANCEL)
            else:
                call.fail(Status.DEADLINE_EXCEEDED, "Deadline Exceeded")
        self._alarm = min((call.deadline for call in self.calls.values() if call.deadline), default=math.inf)
        if self._alarm < math.inf:
            self.loop.set_alarm(self._alarm)

    def apply_settings(self, settings: bytes) -> None:
        """Act on the payload of the client's SETTINGS frame, and acknowledge it."""
        window = self._initial_window
        for key, value in frames.SETTING.iter_unpack(settings):
            if key == frames.HEADER_TABLE_SIZE and value < frames.DEFAULT_TABLE:
                self.writer.empty_table()
            elif key == frames.ENABLE_PUSH and value > 1:
                raise Violation(f"SETTINGS_ENABLE_PUSH is {value}")
            elif key == frames.MAX_FRAME_SIZE:
                if not frames.DEFAULT_FRAME <= value <= frames.LARGEST_FRAME:
                    raise Violation(f"SETTINGS_MAX_FRAME_SIZE is {value}")
                self.writer.frame_size = value
            elif key == frames.INITIAL_WINDOW_SIZE:
                if value > frames.INT31:
                    raise Violation(f"SETTINGS_INITIAL_WINDOW_SIZE is {value}", Code.FLOW_CONTROL_ERROR)
                window = value
        self.writer.control(frames.frame(frames.SETTINGS, frames.ACK, 0))
        change, self._initial_window = window - self._initial_window, window
        self.largest_window = max(self.largest_window, window)
        if change:
            self.charge_overhead("changes of window", len(self.calls) // 16)
            for call in self.calls.values():
                call.window += change
                if call.window > frames.INT31:
                    raise Violation("a stream's window has overflowed", Code.FLOW_CONTROL_ERROR)
                if call.outbox is not None:
                    self.writer.wake(call)

    def grow_window(self, call: Http2Call, increment: int) -> None:
        call.window += increment
        self.largest_window = max(self.largest_window, call.window)
        if not increment:
            self.reject(call, Code.PROTOCOL_ERROR)
        elif call.window > frames.INT31:
            self.reject(call, Code.FLOW_CONTROL_ERROR)
        elif call.outbox is not None:
            self.writer.wake(call)

    def charge_overhead(self, what: str, cost: int = 1) -> None:
        """Count a frame that does no work for any call. Raises once the client has spent `bounds.ALLOWANCE`."""
        now, responses = self.loop.now(), self.writer.responses
        then, earlier = self._refilled
        self._refilled = now, responses
        earned = (now - then) * bounds.ALLOWANCE_PER_SECOND + (responses - earlier) * bounds.ALLOWANCE_PER_RESPONSE
        self._allowance = min(self._allowance + earned, bounds.ALLOWANCE) - cost
        if self._allowance < 0:
            raise Violation(f"too many {what}", Code.ENHANCE_YOUR_CALM)
        if self.writer.unread_control > bounds.MAX_UNREAD_CONTROL:
            raise Violation(f"the answers to {what} are not being read", Code.ENHANCE_YOUR_CALM)

    def go_away(self, reason: str) -> None:
        """Ask the client to make no more calls, and close when the open ones have ended."""
        if self.phase is Phase.NEW:
            self.close()
        elif self.phase is Phase.OPEN:
            self.phase = Phase.WARNED
            self._reason = reason
            self.writer.control(frames.goaway(frames.INT31, Code.NO_ERROR, reason))
            self.writer.control(frames.frame(frames.PING, 0, 0, GOAWAY_PING))

    def drain(self) -> None:
        """Send the second GOAWAY, once the client has seen the first or has had time to."""
        if self.phase is Phase.WARNED:
            self.phase = Phase.DRAINING
            self.capacity = 0
            self._promised_id = self.last_id
            self.writer.control(frames.goaway(self.last_id, Code.NO_ERROR, self._reason))
            self.writer.forbid_direct_writes()
            self.loop.soon(self._end_if_drained)

    def fail(self, code: Code, reason: str) -> None:
        """End the connection with a GOAWAY that says why, and cancel its calls."""
        if self.ended:
            return
        log.debug("closing the gRPC connection from %s: %s (%s)", self.peer, reason, code.name)
        if self.phase is Phase.NEW:
            self.send_preface()
        self.close_with(frames.goaway(min(self.last_id, self._promised_id), code, reason))

    def close_with(self, last_bytes: bytes) -> None:
        self.writer.control(last_bytes)
        self._linger(Phase.FAILED)

    def close(self) -> None:
        self.lost()
        self.socket.close()

    def abort(self) -> None:
        self.lost()
        self.socket.abort()

    def lost(self) -> None:
        """The socket has closed, or is about to. Cancel the calls, and send nothing more."""
        self._end(Phase.CLOSED)
        self.writer.out.clear()

    def _end_if_drained(self) -> None:
        if self.phase is Phase.DRAINING and not self.calls:
            self._linger(Phase.LINGERING)

    def _linger(self, phase: Phase) -> None:
        self._end(phase)
        self.writer.flush()
        with contextlib.suppress(RuntimeError, OSError):
            if self.socket.can_write_eof():
                self.socket.write_eof()

    def _end(self, phase: Phase) -> None:
        self.phase = phase
        self.ended = True
        self.capacity = 0
        # Cancelling one call can make the service answer another, and that answer must not reach the socket.
        self.writer.pause()
        while self.calls:
            next(reversed(self.calls.values())).drop()
