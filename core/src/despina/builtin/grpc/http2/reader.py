"""Cuts a connection's bytes into frames. DATA is passed on as it comes; any other frame waits until it is whole."""

import re
from struct import Struct

from despina.builtin.grpc.http2 import bounds, frames
from despina.builtin.grpc.http2.control_frames import ControlFrames
from despina.builtin.grpc.http2.data_frames import CREDIT_AT, Bytes, DataFrames, read_header
from despina.builtin.grpc.http2.frames import Code, Violation
from despina.builtin.grpc.http2.session import Phase, Session
from despina.builtin.grpc.http2.timeouts import ConnectionTimeouts

_prefix = frames.PREFIX.unpack_from
_increment = Struct(">i").unpack_from
# A frame's type and flags, as `read_header` gives them.
_WHOLE_HEADERS = frames.HEADERS << 8 | frames.END_HEADERS
_WINDOW_UPDATE = frames.WINDOW_UPDATE << 8

# After every so many small frames of one read, the reader asks whether other connections should go first.
_FRAMES_AT_ONCE = 16
_SMALL_FRAME = 4 << 10

_HTTP1 = re.compile(rb"(GET|HEAD|POST|PUT|DELETE|OPTIONS) ")
_WRONG_PORT_TEXT = b'{"error":"this is the gRPC port, which speaks only HTTP/2; send HTTP requests to --http-port"}'
_WRONG_PORT = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"
) % (len(_WRONG_PORT_TEXT), _WRONG_PORT_TEXT)


class FrameReader:
    """Takes what its `Connection` has read, and passes each frame to the session, `DataFrames` or `ControlFrames`."""

    def __init__(self, session: Session, timeouts: ConnectionTimeouts) -> None:
        self._session = session
        self._timeouts = timeouts
        self._control = ControlFrames(session, timeouts)
        self._data_frames = DataFrames(session, self._control)
        self.mid_frame = True
        """Whether the preface, a frame or a header block is unfinished, so that the fast path cannot start."""
        self._has_settings = False
        """Whether the client's first SETTINGS frame has come."""
        self._rest = b""
        """The start of a frame that must be whole to be read, or the frames that a turn had no time for."""

    @property
    def unparsed(self) -> int:
        return len(self._rest) + len(self._control.block)

    def receive(self, data: Bytes, end: int) -> None:
        """Read `data[:end]`.

        The loop here is the fast path, for the frames of an ordinary call. It is inlined, because function calls are
        most of what a small request costs. Any frame that it does not take goes to `_step`, which handles them all.
        """
        session = self._session
        writer = session.writer
        calls = session.calls
        data_frames = self._data_frames
        self._timeouts.heard = writer.flush_due = True
        at, countdown = 0, _FRAMES_AT_ONCE
        try:
            if self.mid_frame:
                if self._rest:
                    data = self._rest + data[:end]
                    end, self._rest = len(data), b""
                at = self._step(data, 0, end)
            view = memoryview(data)
            while (start := at + 9) <= end:
                high, length, kind, id = read_header(data, at)
                stop = start + length
                if length < _SMALL_FRAME and not (countdown := countdown - 1):
                    countdown = _FRAMES_AT_ONCE
                    if session.loop.turn_is_spent():
                        self._rest, self.mid_frame, at = data[at:end], True, end
                        session.loop.read_later()
                        break
                if high or stop > end:
                    pass  # It has 64 KiB or more, or has not all arrived.
                elif kind == _WHOLE_HEADERS:
                    if id > session.last_id and id & 1 and len(calls) < session.capacity:
                        session.open(id, data[start:stop])
                        at = stop
                        continue
                elif kind <= 1 and (call := calls.get(id)) is not None and call.sending:
                    # DATA: `kind` is 0, or 1 with END_STREAM.
                    if (inbox := call.inbox) is not None:
                        # DATA from the middle of a large message. Those of several calls may take turns.
                        if not kind and call.received + length <= call.allowed and inbox.extend(view[start:stop]):
                            data_frames.uncredited += length
                            call.received += length
                            call.caught_up()
                            at = stop
                            continue
                    elif (
                        # DATA that is exactly one message, and may end the stream.
                        (handler := call.handler) is not None
                        and 0 <= (size := length - 5) <= session.max_input
                        and _prefix(data, start) == (0, size)
                    ):
                        data_frames.uncredited += length
                        call.received += length
                        if not kind:
                            handler.message(data[start + 5 : stop])
                            if call.inbox is None:
                                call.caught_up()
                        elif (expected := call.content_length) < 0 or expected == call.received:
                            call.sending = False
                            handler.message(data[start + 5 : stop])
                            if call.live:
                                handler.half_closed()
                        else:
                            session.reject(call, Code.PROTOCOL_ERROR)
                        at = stop
                        continue
                elif kind == _WINDOW_UPDATE and length == 4 and (increment := _increment(data, start)[0]) > 0:
                    # gRPC's C core sends one for the connection, and one for the stream, with every call.
                    if not id:
                        writer.grow_window(increment)
                        at = stop
                        continue
                    if (call := calls.get(id)) is not None:
                        session.grow_window(call, increment)
                        at = stop
                        continue
                at = self._step(data, at, end)
            if at < end:
                self._step(data, at, end)
            if data_frames.uncredited > CREDIT_AT:
                data_frames.credit()
        except Violation as violation:
            session.fail(violation.code, str(violation))
        if writer.out or writer.ready:
            writer.flush()
        else:
            writer.flush_due = False

    def forecast(self) -> list[memoryview]:
        """Return places in a large message for the caller to read straight into, and then to pass to `arrived`."""
        return [] if self._rest or self._control.continued else self._data_frames.forecast()

    def arrived(self, places: list[memoryview], size: int) -> bool:
        """Take the `size` bytes that were read into the places of a `forecast`. Return whether that was right."""
        data_frames = self._data_frames
        self._timeouts.stuck_since = None
        rest = b""
        try:
            rest = data_frames.arrived(places, size)
        except Violation as violation:
            self._session.fail(violation.code, str(violation))
        self.mid_frame = bool(data_frames.left or data_frames.skip or self._session.ended)
        self.receive(rest, len(rest))
        return len(rest) < frames.HEADER.size

    def _step(self, data: Bytes, at: int, end: int) -> int:
        """The general path. Read on to the end, or to where the fast path may take over, and return that place."""
        session, data_frames = self._session, self._data_frames
        self.mid_frame = True
        while at < end and not session.ended:
            if data_frames.left:
                self._timeouts.stuck_since = None
                at = data_frames.read(data, at, end)
            elif data_frames.skip:
                size = min(data_frames.skip, end - at)
                data_frames.skip -= size
                at += size
            else:
                after = self._preface(data, at, end) if session.phase is Phase.NEW else self._frame(data, at, end)
                if after == at:
                    self._rest = data[at:end]
                    break
                at = after
            if self._has_settings and not (
                data_frames.left or data_frames.skip or self._control.continued or session.ended
            ):
                self.mid_frame = False
                self._timeouts.stuck_since = None
                return at
        return end

    def _preface(self, data: Bytes, at: int, end: int) -> int:
        start = data[at : min(end, at + len(frames.PREFACE))]
        if start == frames.PREFACE:
            self._session.send_preface()
            return at + len(start)
        if frames.PREFACE.startswith(start):
            return at
        if not _HTTP1.match(start):
            raise Violation("the connection does not begin with HTTP/2's preface")
        self._session.close_with(_WRONG_PORT)
        return end

    def _frame(self, data: Bytes, at: int, end: int) -> int:
        """Return where to go on, which is `at` if more bytes are needed."""
        start = at + frames.HEADER.size
        if start > end:
            return at
        word, flags, id = frames.HEADER.unpack_from(data, at)
        length: int = word >> 8
        kind, id = word & 255, id & frames.INT31
        control = self._control
        if not self._has_settings and (kind != frames.SETTINGS or flags & frames.ACK):
            raise Violation("the first frame is not SETTINGS")
        if control.continued and (kind != frames.CONTINUATION or id != control.continued):
            raise Violation(f"the header block of stream {control.continued} is interrupted")
        if length > bounds.MAX_FRAME:
            raise Violation(f"a frame has {length} bytes; the limit is {bounds.MAX_FRAME}", Code.FRAME_SIZE_ERROR)
        if kind == frames.DATA:
            return self._data_frames.begin(data, at, end, length, flags, id)
        if (handler := control.handlers.get(kind)) is None:
            self._session.charge_overhead("unknown frames")
            self._data_frames.skip = length
            return start
        if length > bounds.MAX_BLOCK:
            code = Code.ENHANCE_YOUR_CALM if kind in (frames.HEADERS, frames.CONTINUATION) else Code.FRAME_SIZE_ERROR
            raise Violation(f"a frame of type {kind} has {length} bytes; the limit is {bounds.MAX_BLOCK}", code)
        if start + length > end:
            return at
        self._has_settings = True
        handler(flags, id, data[start : start + length])
        return start + length
