"""Passes the content of DATA frames to their calls as it comes, with as few copies as can be.

A large message arrives as many frames, usually of one size, with a nine-byte header before each. A forecast assumes
that the next frames will be like the last, and lists a place in memory for each header and each payload, so that one
`readv` puts the payloads straight into the message. The headers are checked afterwards. If one is not as expected, the
bytes are joined again and parsed in the ordinary way.
"""

from mmap import mmap
from struct import Struct

from despina.builtin.grpc.http2 import bounds, frames
from despina.builtin.grpc.http2.call import Http2Call
from despina.builtin.grpc.http2.control_frames import ControlFrames
from despina.builtin.grpc.http2.frames import Code, Violation
from despina.builtin.grpc.http2.session import Session

Bytes = bytes | mmap
"""What a read fills. A slice of either type is `bytes`."""

read_header = Struct(">BHHi").unpack_from
"""Reads a frame's header for the fast path, as: the length's high byte, its low two bytes, the type and flags as one
number, and the stream id, which is negative if its reserved bit is set."""

CREDIT_AT = bounds.CONNECTION_WINDOW // 4
"""How much of the connection's window is used before a WINDOW_UPDATE gives it back."""
# Most clients cut messages into frames of about 16 KiB, whatever we allow. Those that use larger ones vary them.
_REGULAR = range(4 << 10, 64 << 10)
_LEAST_FORECAST = 64 << 10
_MOST_FORECAST = 1 << 20


class DataFrames:
    """Follows the DATA frame that the reader is in, and forecasts where the next frames of a large message lie."""

    def __init__(self, session: Session, control: ControlFrames) -> None:
        self._session = session
        self._control = control
        self.left = 0
        """How much of the current frame's content is yet to come."""
        self.skip = 0
        """How much padding, or how much of an unknown frame, comes after that."""
        self.uncredited = 0
        """The bytes of the connection's window that the client has used, and not yet been given back."""
        self._stream = 0
        self._length = 0
        self._last = False
        self._headers: list[memoryview] = []
        """Consecutive places for the frame headers of a forecast."""

    def begin(self, data: Bytes, at: int, end: int, length: int, flags: int, id: int) -> int:
        """Take the frame whose header is at `at`. Return where to go on, which is `at` if more bytes are needed."""
        session = self._session
        call = self._control.find("DATA", id)
        start, size, padding = at + frames.HEADER.size, length, 0
        if flags & frames.PADDED:
            if not length:
                raise Violation("DATA is too short for its flags", Code.FRAME_SIZE_ERROR)
            if start == end:
                return at
            padding = data[start]
            start, size = start + 1, length - 1 - padding
            if size < 0:
                raise Violation("DATA has more padding than payload")
        self.uncredited += length
        self.left, self.skip = size, padding
        self._stream, self._length, self._last = id, length, bool(flags & frames.END_STREAM)
        if not size and (call is None or not self._last):
            session.charge_overhead("empty frames")
        if call is not None:
            call.received += size
            call.allowed -= length - size
            if not call.sending:
                session.reject(call, Code.STREAM_CLOSED)
            elif call.received > call.allowed:
                session.reject(call, Code.FLOW_CONTROL_ERROR)
        return start if size else self.read(data, start, end)

    def read(self, data: Bytes, at: int, end: int) -> int:
        """Pass on what `data[at:end]` has of the current frame's content. Return where to go on."""
        size = min(self.left, end - at)
        if call := self._consume(size):
            call.feed(memoryview(data)[at : at + size])
        return at + size

    def credit(self) -> None:
        if self.uncredited > CREDIT_AT and not self._session.ended:
            self._session.writer.control(frames.window_update(0, self.uncredited))
            self.uncredited = 0

    def forecast(self) -> list[memoryview]:
        """Return where the next bytes belong if the client goes on as it has, or nothing if that is not worth a read.

        The first place is for the rest of the current frame. Then a header and a piece of the message alternate.
        """
        call, space = self._target()
        if call is None or space is None:
            return []
        left, length, count = self.left, self._length, 0
        if length in _REGULAR and not (self._last or self.skip):
            count = max(0, min(len(space) - left - 1, call.allowed - call.received, _MOST_FORECAST) // length)
        places = [space[: min(left, _MOST_FORECAST)]] * (2 * count + 1)
        if len(places[0]) + count * length < _LEAST_FORECAST:
            return []
        if len(self._headers) < count:
            headers = memoryview(bytearray(9 * count))
            self._headers = [headers[at : at + 9] for at in range(0, 9 * count, 9)]
        places[1::2] = self._headers[:count]
        places[2::2] = [space[at : at + length] for at in range(left, left + count * length, length)]
        return places

    def arrived(self, places: list[memoryview], size: int) -> bytes:
        """Take `size` bytes that were put in the places of a forecast. Return those that must be read as usual."""
        first = min(size, len(places[0]))
        size -= first
        if first and (call := self._consume(first)) and call.inbox is not None:
            call.inbox.advance(first)
        if not size:
            return b""
        length = self._length
        whole, rest = divmod(size, 9 + length)
        count = whole + (rest >= 9)
        as_forecast = bytes(places[1].obj).startswith(frames.HEADER.pack(length << 8, 0, self._stream) * count)
        # The first bytes may have ended the call, if there was no room for them.
        call = self._session.calls.get(self._stream)
        if not as_forecast or call is None or call.inbox is None:
            return b"".join(places[1 : 2 * whole + 3])[:size]
        self.left = 9 + length - rest if rest >= 9 else 0
        self._filled(call, count * length, count * length - self.left)
        return bytes(places[2 * whole + 1][:rest]) if 0 < rest < 9 else b""

    def _target(self) -> tuple[Http2Call | None, memoryview | None]:
        """Return the call of the current frame, and the unfilled part of its message."""
        call = self._session.calls.get(self._stream)
        return call, None if call is None or call.inbox is None else call.inbox.space()

    def _filled(self, call: Http2Call, announced: int, size: int) -> None:
        """Account for frames of `announced` bytes, and for `size` bytes that are in place and end no message."""
        assert call.inbox is not None
        self.uncredited += announced
        call.received += announced
        call.inbox.advance(size)

    def _consume(self, size: int) -> Http2Call | None:
        """Account for content of the current frame, and return the call that is to have it."""
        self.left -= size
        call = self._session.calls.get(self._stream)
        if call is None or (self._last and not self.left and not self._control.end_request(call)):
            return None
        return call
