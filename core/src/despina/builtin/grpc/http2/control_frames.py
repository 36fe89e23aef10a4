"""Checks and acts on every whole frame but DATA."""

from despina.builtin.grpc.http2 import bounds, frames
from despina.builtin.grpc.http2.call import Http2Call
from despina.builtin.grpc.http2.frames import Code, Violation
from despina.builtin.grpc.http2.metadata import are_trailers
from despina.builtin.grpc.http2.session import GOAWAY_PING, Session
from despina.builtin.grpc.http2.timeouts import ConnectionTimeouts

_NOTHING = memoryview(b"")


class ControlFrames:
    """Has a handler for each type of frame, which the `FrameReader` calls, and owns an incomplete header block."""

    def __init__(self, session: Session, timeouts: ConnectionTimeouts) -> None:
        self._session = session
        self._timeouts = timeouts
        self.continued = 0
        """The stream whose header block awaits a CONTINUATION frame, or 0."""
        self.block = bytearray()
        self._block_flags = 0
        self.handlers = {
            frames.HEADERS: self._headers,
            frames.PRIORITY: self._priority,
            frames.RST_STREAM: self._reset,
            frames.SETTINGS: self._settings,
            frames.PUSH_PROMISE: self._push_promise,
            frames.PING: self._ping,
            frames.GOAWAY: self._goaway,
            frames.WINDOW_UPDATE: self._window_update,
            frames.CONTINUATION: self._continuation,
        }

    def find(self, name: str, id: int) -> Http2Call | None:
        """Return the call that a frame is for, or None if its stream has closed."""
        if id > self._session.last_id or not id & 1:
            raise Violation(f"{name} on stream {id}, which was never opened")
        return self._session.calls.get(id)

    def end_request(self, call: Http2Call) -> bool:
        """Note END_STREAM, before the last bytes are fed to the call. False means that it has been reset."""
        if call.content_length not in (-1, call.received):
            self._session.reject(call, Code.PROTOCOL_ERROR)
            return False
        call.sending = False
        return True

    def _headers(self, flags: int, id: int, payload: bytes) -> None:
        if not id & 1:
            raise Violation(f"HEADERS on stream {id}, but a client's streams are odd")
        # The block may follow a byte that gives the padding's length, and five that give a priority.
        start = (1 if flags & frames.PADDED else 0) + (5 if flags & frames.HAS_PRIORITY else 0)
        if len(payload) < start:
            raise Violation("HEADERS is too short for its flags", Code.FRAME_SIZE_ERROR)
        end = len(payload) - (payload[0] if flags & frames.PADDED else 0)
        if end < start:
            raise Violation("HEADERS has more padding than payload")
        if flags & frames.END_HEADERS:
            self._header_block(flags, id, payload[start:end])
        else:
            self.continued, self._block_flags, self.block = id, flags, bytearray(payload[start:end])

    def _continuation(self, flags: int, id: int, payload: bytes) -> None:
        if not self.continued:
            raise Violation("CONTINUATION follows no HEADERS")
        self._session.charge_overhead("CONTINUATION frames")
        self.block += payload
        if len(self.block) > bounds.MAX_BLOCK:
            raise Violation(f"a header block has more than {bounds.MAX_BLOCK} bytes", Code.ENHANCE_YOUR_CALM)
        if flags & frames.END_HEADERS:
            block = bytes(self.block)
            self.continued, self.block = 0, bytearray()
            self._header_block(self._block_flags, id, block)

    def _header_block(self, flags: int, id: int, block: bytes) -> None:
        session = self._session
        if id <= session.last_id:
            self._trailers(flags, id, block)
        elif len(session.calls) >= session.capacity:
            session.headers.decoder.decode(block)  # Even a refused block changes HPACK's table.
            session.refuse(id)
        else:
            session.open(id, block)
            if flags & frames.END_STREAM and (call := session.calls.get(id)) and self.end_request(call):
                call.feed(_NOTHING)

    def _trailers(self, flags: int, id: int, block: bytes) -> None:
        session = self._session
        names, values = session.headers.decoder.decode(block)
        texts = session.headers.decoder.texts(values)
        if (call := session.calls.get(id)) is None:
            # The client may have sent trailers before it saw our reset. A new request on a used id has no such excuse.
            if b":method" in names:
                raise Violation(f"a request on stream {id}, after stream {session.last_id}")
            session.charge_overhead("frames on closed streams")
        elif not call.sending:
            session.reject(call, Code.STREAM_CLOSED)
        elif not flags & frames.END_STREAM or len(names) > bounds.MAX_TRAILERS or not are_trailers(names, texts):
            session.reject(call, Code.PROTOCOL_ERROR)
        elif self.end_request(call):
            call.feed(_NOTHING)

    def _priority(self, flags: int, id: int, payload: bytes) -> None:
        if not id:
            raise Violation("PRIORITY on stream 0")
        if len(payload) == 5:
            self._session.charge_overhead("PRIORITY frames")
        elif call := self._session.calls.get(id):
            self._session.reject(call, Code.FRAME_SIZE_ERROR)
        else:
            # Only an open stream may be reset.
            _check_size("PRIORITY", payload, 5)

    def _reset(self, flags: int, id: int, payload: bytes) -> None:
        _check_size("RST_STREAM", payload, 4)
        if call := self.find("RST_STREAM", id):
            call.drop()
        self._session.charge_overhead("resets")

    def _settings(self, flags: int, id: int, payload: bytes) -> None:
        _check_no_stream("SETTINGS", id)
        self._session.charge_overhead("SETTINGS frames")
        if flags & frames.ACK:
            _check_size("an acknowledgement of SETTINGS", payload, 0)
        elif len(payload) % frames.SETTING.size:
            raise Violation(f"SETTINGS has {len(payload)} bytes, not a multiple of 6", Code.FRAME_SIZE_ERROR)
        elif len(payload) > bounds.MAX_SETTINGS * frames.SETTING.size:
            raise Violation(f"SETTINGS has more than {bounds.MAX_SETTINGS} entries", Code.ENHANCE_YOUR_CALM)
        else:
            self._session.apply_settings(payload)

    def _push_promise(self, flags: int, id: int, payload: bytes) -> None:
        raise Violation("PUSH_PROMISE from a client")

    def _ping(self, flags: int, id: int, payload: bytes) -> None:
        _check_no_stream("PING", id)
        _check_size("PING", payload, 8)
        self._session.charge_overhead("pings")
        if not flags & frames.ACK:
            self._timeouts.pinged()
            self._session.writer.control(frames.frame(frames.PING, frames.ACK, 0, payload))
        elif payload == GOAWAY_PING:
            self._session.drain()

    def _goaway(self, flags: int, id: int, payload: bytes) -> None:
        # A client's GOAWAY concerns only streams that a server opens, and the client will close the connection itself.
        _check_no_stream("GOAWAY", id)
        _check_size("GOAWAY", payload[:8], 8)
        self._session.charge_overhead("GOAWAY frames")

    def _window_update(self, flags: int, id: int, payload: bytes) -> None:
        _check_size("WINDOW_UPDATE", payload, 4)
        increment = int.from_bytes(payload, "big") & frames.INT31
        if not id:
            if not increment:
                raise Violation("WINDOW_UPDATE adds nothing to the connection's window")
            self._session.writer.grow_window(increment)
        elif call := self.find("WINDOW_UPDATE", id):
            self._session.grow_window(call, increment)


def _check_size(name: str, payload: bytes, size: int) -> None:
    if len(payload) != size:
        raise Violation(f"{name} has {len(payload)} bytes, not {size}", Code.FRAME_SIZE_ERROR)


def _check_no_stream(name: str, id: int) -> None:
    if id:
        raise Violation(f"{name} on stream {id}, but it belongs to the connection")
