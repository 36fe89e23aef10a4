"""Compresses and decompresses one message. The work may run on any thread, so it raises nothing."""

import zlib

from despina.builtin.grpc.http2.buffers import join
from despina.builtin.grpc.interface import Buffer, Status

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
LEVELS = {"none": 0, "low": 1, "medium": 6, "high": 9}

_SLICE = 1 << 20


class Inflater:
    """Works in steps, so that the caller can find room for each, and give up between them."""

    def __init__(self, data: Buffer, window_bits: int, limit: int) -> None:
        self._zlib = zlib.decompressobj(window_bits)
        self._unread = memoryview(data)
        self._limit = limit
        self._parts: list[bytes] = []
        self.size = 0
        self.message: Buffer | None = None
        self.failure: tuple[Status, str] | None = None

    def step(self, room: int) -> None:
        """Produce up to `room` more bytes."""
        try:
            self._inflate(min(self.size + room, self._limit + 1))
        except zlib.error as error:
            self.failure = Status.INTERNAL, f"the message cannot be decompressed: {error}"
        except MemoryError:
            self.failure = Status.RESOURCE_EXHAUSTED, "there is no memory to decompress the message"

    def _inflate(self, goal: int) -> None:
        stream = self._zlib
        while self.size < goal and not stream.eof:
            # zlib copies the input that it does not consume, so it gets a little at a time.
            piece = self._unread[:_SLICE]
            part = stream.decompress(piece, min(goal - self.size, _SLICE))
            if not piece and not part and not stream.eof:
                raise zlib.error("it is cut short")
            self._unread = self._unread[len(piece) - len(stream.unconsumed_tail) :]
            self._parts.append(part)
            self.size += len(part)
        if self.size > self._limit:
            reason = f"the message decompresses to more than --grpc-max-input-size, which is {self._limit} bytes"
            self.failure = Status.RESOURCE_EXHAUSTED, reason
        elif stream.eof:
            if self._unread or stream.unused_data:
                raise zlib.error("bytes follow its end")
            self.message = join(self._parts, self.size)


class Deflater:
    """`run` replaces the parts with compressed ones, unless that would gain nothing."""

    def __init__(self, parts: list[Buffer], size: int, window_bits: int, level: int) -> None:
        self.parts = parts
        self.size = size
        self.saved = 0
        self.abandoned = False
        self._window_bits = window_bits
        self._level = level

    def run(self) -> None:
        packed: list[Buffer] = []
        try:
            stream = zlib.compressobj(self._level, wbits=self._window_bits)
            for part in self.parts:
                for start in range(0, len(part), _SLICE):
                    if self.abandoned:
                        return
                    packed.append(stream.compress(memoryview(part)[start : start + _SLICE]))
            packed.append(stream.flush())
        except MemoryError:
            return
        if (size := sum(map(len, packed))) < self.size:
            self.parts, self.saved = [part for part in packed if part], self.size - size
