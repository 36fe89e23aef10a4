"""The direct transport's state machine on a fake socket and clock, with a client that can send any frame at all."""

import struct
from typing import NamedTuple
from urllib.parse import unquote

import hpack
from support.echo_service import EchoService

from despina.builtin.grpc.http2.reader import FrameReader
from despina.builtin.grpc.http2.session import Session
from despina.builtin.grpc.http2.timeouts import ConnectionTimeouts
from despina.frontends.settings import GrpcSettings, LimitSettings

# These repeat RFC 9113, so that a wrong number in the transport fails a test.
PREFACE = bytes.fromhex("505249202a20485454502f322e300d0a0d0a534d0d0a0d0a")
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 1, 1, 4, 8, 32
NO_ERROR, PROTOCOL_ERROR, FLOW_CONTROL_ERROR, STREAM_CLOSED, FRAME_SIZE_ERROR = 0, 1, 3, 5, 6
REFUSED_STREAM, CANCEL, COMPRESSION_ERROR, ENHANCE_YOUR_CALM = 7, 8, 9, 11
INT31 = 2**31 - 1


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def settings(*pairs):
    return frame(SETTINGS, 0, 0, b"".join(struct.pack(">HI", *pair) for pair in pairs))


def window_update(stream, increment):
    return frame(WINDOW_UPDATE, 0, stream, increment.to_bytes(4))


def reset(stream, code=CANCEL):
    return frame(RST_STREAM, 0, stream, code.to_bytes(4))


def prefixed(message, compressed=0):
    return struct.pack(">BI", compressed, len(message)) + message


def data_frames(stream, content, size=16384, end=True):
    return b"".join(
        frame(DATA, end and start + size >= len(content), stream, content[start : start + size])
        for start in range(0, len(content) or 1, size)
    )


def split_messages(content):
    """Return (compressed, bytes) for each message."""
    found, at = [], 0
    while at < len(content):
        compressed, size = struct.unpack_from(">BI", content, at)
        at += 5 + size
        assert at <= len(content)
        found.append((compressed, bytes(content[at - size : at])))
    return found


def request(method="Unary", *extra):
    return [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", f"/test/{method}"),
        (":authority", "test"),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        *extra,
    ]


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes


class Response:
    def __init__(self):
        self.headers, self.content, self.ended, self.reset = {}, bytearray(), False, None

    @property
    def messages(self):
        return [message for _, message in split_messages(self.content)]

    @property
    def status(self):
        return int(self.headers["grpc-status"]) if self.ended else None

    @property
    def details(self):
        return unquote(self.headers.get("grpc-message", ""), errors="strict")


class Machine:
    """Plays the socket and the loop. The socket takes everything, unless `reading` is false."""

    def __init__(self, limits=None, **flags):
        self.service = EchoService()
        self.calls = self.service.calls
        self.time, self.spent = 1000.0, False
        self.writes, self.unread, self.reading = [], [], True
        self.eof = self.closed = self.aborted = False
        self.alarm, self.alarms_set = None, 0
        self.callbacks, self.jobs, self.forecasts = [], [], []
        grpc = GrpcSettings(**flags)
        self.session = Session(self.service, grpc, self, self, "test")
        self.timeouts = ConnectionTimeouts(self.session, grpc, limits or LimitSettings())
        self.reader = FrameReader(self.session, self.timeouts)

    def write(self, data):
        assert not (self.eof or self.closed)
        (self.writes if self.reading else self.unread).append(bytes(data))
        if self.get_write_buffer_size() > 65536:
            self.session.writer.pause()

    def writelines(self, parts):
        self.write(b"".join(parts))

    def get_write_buffer_size(self):
        return sum(map(len, self.unread))

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.eof = True

    def close(self):
        self.closed = True

    def abort(self):
        self.closed = self.aborted = True

    def now(self):
        return self.time

    def soon(self, callback):
        self.callbacks.append(callback)

    def set_alarm(self, when):
        self.alarm = when
        self.alarms_set += 1

    def turn_is_spent(self):
        return self.spent

    defer = soon

    def read_later(self):
        self.soon(lambda: self.feed(b""))

    def offload(self, size, work, done):
        self.jobs.append((work, done))

    def feed(self, data):
        self.reader.receive(data, len(data))

    def feed_in_place(self, data):
        """Feed as `readv` does, where there is a forecast."""
        while data and (places := self.reader.forecast()):
            size = 0
            for place in places:
                piece = data[size : size + len(place)]
                place[: len(piece)] = piece
                size += len(piece)
            self.forecasts.append(self.reader.arrived(places, size))
            data = data[size:]
        if data:
            self.feed(data)

    def turn(self):
        callbacks, self.callbacks = self.callbacks, []
        for callback in callbacks:
            callback()

    def settle(self, jobs=True):
        while self.callbacks or (jobs and self.jobs):
            self.turn()
            if jobs and self.jobs:
                for function in self.jobs.pop(0):
                    function()

    def read_again(self):
        self.reading = True
        self.writes += self.unread
        self.unread.clear()
        if not self.session.ended:
            self.session.writer.resume()
        self.settle()

    def wait(self, seconds, step=0.25):
        end = self.time + seconds
        while self.time < end:
            self.time = min(end, self.time + step)
            if self.alarm is not None and self.alarm <= self.time:
                self.alarm = None
                self.session.expire()
            self.timeouts.sweep(self.time, self.reader.mid_frame)
            self.settle()

    def take(self):
        written = b"".join(self.writes)
        self.writes.clear()
        return written


class Peer(Machine):
    """Also plays the client. `peer[stream]` is the response so far."""

    def __init__(self, *pairs, greet=True, **keywords):
        super().__init__(**keywords)
        self.encoder, self._decoder = hpack.Encoder(), hpack.Decoder()
        self._frames, self._responses = [], {}
        self.next_id = 1
        if greet:
            self.send(PREFACE, settings(*pairs))
            self.greeting = self.frames[:]
            self._frames.clear()

    def send(self, *parts, jobs=True):
        self.feed(b"".join(parts))
        self.settle(jobs)

    def headers(self, stream, fields, flags=END_HEADERS):
        return frame(HEADERS, flags, stream, self.encoder.encode(fields))

    def open(self, method="Manual", *extra, content=None, size=16384, end=True, jobs=True):
        """Begin a call, with DATA if there is any content, and return its stream."""
        stream, self.next_id = self.next_id, self.next_id + 2
        body = b"" if content is None else data_frames(stream, content, size, end)
        self.send(self.headers(stream, request(method, *extra)), body, jobs=jobs)
        return stream

    def call(self, message=b"ping", *extra):
        return self[self.open("Unary", *extra, content=prefixed(message))]

    def assert_healthy(self):
        assert self.goaways == []
        self.next_id = max(self.next_id, self.session.last_id + 2) | 1
        response = self.call(b"still there?")
        assert (response.status, response.messages) == (0, [b"still there?"])

    def __getitem__(self, stream):
        self._read()
        return self._responses.get(stream) or Response()

    @property
    def frames(self):
        self._read()
        return self._frames

    def sent(self, kind):
        return [found for found in self.frames if found.kind == kind]

    @property
    def goaways(self):
        """The last stream, code and text of each."""
        return [(*struct.unpack_from(">II", found.payload), found.payload[8:].decode()) for found in self.sent(GOAWAY)]

    def _read(self):
        self.settle(jobs=False)
        written, at = self.take(), 0
        while at < len(written):
            end = at + 9 + int.from_bytes(written[at : at + 3])
            assert end <= len(written)
            self._frames.append(found := Frame(*struct.unpack_from(">BBI", written, at + 3), written[at + 9 : end]))
            at = end
            if found.stream:
                self._follow(found, self._responses.setdefault(found.stream, Response()))

    def _follow(self, found, response):
        assert response.reset is None, "a frame after a reset"
        if found.kind == RST_STREAM:
            response.reset = int.from_bytes(found.payload)
            return
        assert not response.ended, "a frame after the trailers"
        if found.kind == HEADERS:
            response.headers.update(self._decoder.decode(found.payload))
            response.ended = bool(found.flags & END_STREAM)
        elif found.kind == DATA:
            assert response.headers
            response.content += found.payload
