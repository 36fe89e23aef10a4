"""The socket between a frontend and the engine. What one loop turn sends goes in one frame."""

import asyncio
import sys
from typing import Any, cast

from despina.ipc.frames import Codec, Splitter

FRONTEND_FIELDS = ("announce", "paused", "shared_memory", "top_classes")
"""What only frontends set on a request, besides `wire` and `received`."""

RECEIPTS = sys.platform != "linux"
"""Whether a frontend reports each connection's arrival. macOS can lose one that its sender closes while on its way."""


class Link(asyncio.Protocol):
    """A message `(kind, *fields)` becomes a call of `_on_kind(*fields)` at the other end."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.loop = asyncio.get_running_loop()
        self.outgoing = bytearray()
        """The small tensors of the messages that are waiting to be sent."""
        self.incoming = bytearray()
        """Those of the messages that are being handled."""
        self._splitter = Splitter()
        self._messages: list[tuple[Any, ...]] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def post(self, *message: Any) -> None:
        """For the codec's own values, and built-in scalars."""
        if not self._messages:
            self.loop.call_soon(self._flush)
        self._messages.append(message)

    def send(self, *message: Any) -> None:
        """For any plain data."""
        self._flush()
        frame = self.codec.frame("messages", [message])
        if not self.transport.is_closing():
            self.transport.write(frame)

    def _flush(self) -> None:
        messages, body, self._messages, self.outgoing = self._messages, self.outgoing, [], bytearray()
        if messages and not self.transport.is_closing():
            self.transport.write(self.codec.quick_frame("messages", messages, body=body))

    def data_received(self, data: bytes) -> None:
        for (released, _, messages), body in self._splitter.feed(data):
            self.incoming = body
            if released:
                self.codec.release(released)
            for kind, *fields in messages:
                getattr(self, "_on_" + kind)(*fields)
