"""What an HTTP connection has written and its client has yet to read."""

import asyncio
import collections
import contextlib
import fcntl
import struct
import termios
from collections.abc import Iterable

from despina.frontends.net.admission import AdmissionController
from despina.frontends.net.port import address_of
from despina.frontends.net.shares import Claim, Holder
from despina.protocol.plan import Buffer

_PIECE = 256 << 10


class Outgoing(Holder):
    """Counts a connection's unread answers, and keeps those that its transport has no room for.

    A TLS transport takes any amount, and then does not say how much of it is unsent. So it is fed in pieces.
    """

    def __init__(self, transport: asyncio.Transport, admission: AdmissionController) -> None:
        self._transport = transport
        self._admission = admission
        self._is_tls = transport.get_extra_info("ssl_object") is not None
        self._parts: collections.deque[Buffer | bytearray] = collections.deque()
        self.waiting = 0
        """The bytes in `_parts`. There are some only while the transport is `full`."""
        self._largest = 0
        """Of the writes since the transport last had room. Its memory is free only once all of it has gone."""
        self.full = False
        self.pauses_model = False

    @property
    def unsent(self) -> int:
        return self.waiting + self._transport.get_write_buffer_size()

    def write(self, parts: Iterable[Buffer], size: int) -> None:
        if self.full or (self._is_tls and size > _PIECE):
            for part in parts:
                self._keep(part)
            self._feed()
        else:
            self._transport.writelines(parts)
        if self.full or size > _PIECE:
            self._largest = max(self._largest, size)
            self.count()

    def _keep(self, part: Buffer) -> None:
        self.waiting += len(part)
        last = self._parts[-1] if self._parts else None
        if len(part) >= _PIECE:
            self._parts.append(memoryview(part))
        elif isinstance(last, bytearray) and len(last) < _PIECE:
            last += part  # A stream's many small events would take several times their size as objects.
        else:
            self._parts.append(bytearray(part))

    def _feed(self) -> None:
        while self._parts and not self.full and not self._transport.is_closing():
            part = self._parts.popleft()
            if isinstance(part, memoryview) and len(part) > _PIECE:
                self._parts.appendleft(part[_PIECE:])
                part = part[:_PIECE]
            self.waiting -= len(part)
            self._transport.write(part)

    def pause(self) -> None:
        self.full = True
        self.count()

    def resume(self) -> None:
        self.full = False
        self._feed()
        if not self.full:
            self._largest = 0
        self.count()

    def count(self) -> None:
        if not (unsent := self.unsent):
            self._largest = 0
        self._admission.hold(self, max(unsent, self._largest), force=True)

    def discard(self) -> None:
        self._parts.clear()
        self.waiting = self._largest = 0
        self._admission.release(self)

    def claim(self) -> Claim:
        progress = self.unsent + self._in_kernel()
        return Claim("http", self._transport, address_of(self._transport), "", progress, self.pauses_model)

    def _in_kernel(self) -> int:
        """The kernel takes more only when megabytes have been read, so this shows a slow reader's progress sooner."""
        with contextlib.suppress(AttributeError, OSError, ValueError):
            answer = fcntl.ioctl(self._transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            return int(struct.unpack("i", answer)[0])
        return 0

    def drop(self, message: str) -> None:
        self._transport.abort()
