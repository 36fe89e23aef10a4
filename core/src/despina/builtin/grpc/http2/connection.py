"""Joins the HTTP/2 state machine to a socket and to the event loop."""

import asyncio
import mmap
import os
import threading
import time
from collections.abc import Callable

from despina.builtin.grpc.http2.frames import Code
from despina.builtin.grpc.http2.reader import FrameReader
from despina.builtin.grpc.http2.session import Session
from despina.builtin.grpc.http2.timeouts import ConnectionTimeouts
from despina.builtin.grpc.interface import Service
from despina.builtin.grpc.service import GrpcService
from despina.plugins.ports import (
    Activity,
    Connections,
    GrpcSettings,
    Holder,
    LimitSettings,
    PortConnection,
    PortContext,
    PortServer,
)
from despina.plugins.tasks import SECOND, ReadPacer, Timer, defer, offload, turn_is_spent

# A read of this many bytes switches a connection to `_BulkReader`, and this many smaller ones in a row switch it back.
_BULKY = 16 << 10
_SMALL_READS_TO_LEAVE = 8
_SCRATCH = 1 << 20
# A short read, before a forecast: enough for one frame of the usual size, and to see a large message begin.
_PEEK = 20 << 10
# How many full-size reads into the scratch memory follow a forecast that could not be made, or was wrong.
_AFTER_NO_FORECAST = 2
_AFTER_WRONG_FORECAST = 64


class _Scratch(threading.local):
    """Where large reads land. Each is used up before the next, so a loop's connections share it."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, _SCRATCH, flags=mmap.MAP_PRIVATE)
        self.view = memoryview(self.memory)


_scratch = _Scratch()


class Http2Server(PortServer):
    """The gRPC port of one process. Its connections share one service."""

    def __init__(self, context: PortContext, settings: GrpcSettings) -> None:
        self._service = GrpcService(context, settings)
        self._settings = settings
        self._context = context

    def connect(self, crowded: bool) -> "Connection":
        return Connection(self._service, self._settings, self._context.admission.limits, self._context.connections)

    async def drain(self, timeout: float) -> None:
        self._service.stopping.set()


class Connection(PortConnection):
    """One client. It feeds the state machine from the socket, and is its `LoopAccess`."""

    protocol = "grpc"
    now = staticmethod(time.monotonic)
    turn_is_spent = staticmethod(turn_is_spent)
    defer = staticmethod(defer)

    def __init__(
        self, service: Service, settings: GrpcSettings, limits: LimitSettings, connections: Connections
    ) -> None:
        super().__init__(connections)
        self._service = service
        self._settings = settings
        self._limits = limits
        self._pauses = 0
        """How many reasons it has for reading nothing."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._loop = asyncio.get_running_loop()
        peer = ":".join(map(str, (transport.get_extra_info("peername") or ())[:2]))
        self._session = Session(self._service, self._settings, self.transport, self, peer)
        self._timeouts = ConnectionTimeouts(self._session, self._settings, self._limits)
        self.reader = FrameReader(self._session, self._timeouts)
        self._alarm = Timer(self._session.expire)

    def data_received(self, data: bytes) -> None:
        size = len(data)
        if size >= _BULKY:
            self.transport.set_protocol(_BulkReader(self))
        self.reader.receive(data, size)

    def eof_received(self) -> None:
        self._session.lost()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._alarm.cancel()
        self._session.lost()

    def pause_writing(self) -> None:
        self._session.writer.pause()

    def resume_writing(self) -> None:
        if not self._session.ended:
            self._session.writer.resume()

    def sweep(self, now: float) -> None:
        self._timeouts.sweep(now, self.reader.mid_frame)

    def unparsed(self) -> int:
        return self.reader.unparsed

    def activity(self) -> Activity:
        session = self._session
        for call in session.calls.values():
            if isinstance(call.handler, Holder) and (model := call.handler.claim().model):
                return Activity(self.opened, model)
        return Activity(self._timeouts.last_used(), is_unused=not session.last_id)

    def evict(self, message: str) -> None:
        self._session.fail(Code.NO_ERROR, message)
        self._session.abort()

    def shutdown(self) -> None:
        """Accept no more calls, and close when the open ones have ended."""
        self._session.go_away("the server is shutting down")

    def abort(self) -> None:
        self._session.abort()

    def soon(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon(callback)

    def set_alarm(self, when: float) -> None:
        self._alarm.start_at(int(when * SECOND) + 1)

    def offload(self, size: int, work: Callable[[], None], done: Callable[[], None]) -> None:
        def finish(job: asyncio.Future[None]) -> None:
            if job.exception() is None:
                done()
            else:
                self.abort()  # The server has stopped, or has no memory.

        offload(size, work, owner=self).add_done_callback(finish)

    def read_later(self) -> None:
        self._pause_reading()
        defer(self._read_the_rest)

    def _read_the_rest(self) -> None:
        self.reader.receive(b"", 0)
        self._resume_reading()

    def rest(self, seconds: float) -> None:
        self._pause_reading()
        self._loop.call_later(seconds, self._resume_reading)

    def _pause_reading(self) -> None:
        self._pauses += 1
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def _resume_reading(self) -> None:
        self._pauses -= 1
        if not self._pauses and not self.transport.is_closing():
            self.transport.resume_reading()


class _BulkReader(asyncio.BufferedProtocol):
    """The transport's protocol while a connection's reads are large, so that the loop does not copy each into `bytes`.

    It reads into scratch memory. Without TLS it reads only the start of a message there. For the rest it asks the
    reader for a forecast (see `data_frames`), and has `readv` fill the memory that the model will see.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._transport = transport = connection.transport
        self._reader = connection.reader
        plain = transport.get_extra_info("ssl_object") is None
        self._descriptor: int | None = transport.get_extra_info("socket").fileno() if plain else None
        self._whole_reads = 0
        self._offered = 0
        self._small_reads = 0
        self._pacer = ReadPacer()

    def get_buffer(self, sizehint: int) -> memoryview:
        self._offered = _SCRATCH if self._whole_reads or self._descriptor is None else _PEEK
        return _scratch.view[: self._offered]

    def buffer_updated(self, nbytes: int) -> None:
        started = time.monotonic()
        self._small_reads = self._small_reads + 1 if nbytes < _BULKY else 0
        if self._small_reads == _SMALL_READS_TO_LEAVE:
            self._transport.set_protocol(self._connection)
        self._reader.receive(_scratch.memory, nbytes)
        if self._whole_reads:
            self._whole_reads -= 1
        if nbytes == self._offered == _PEEK and not self._transport.is_closing():
            self._scatter()
        if rest := self._pacer.rest_after(time.monotonic() - started):
            self._connection.rest(rest)

    def _scatter(self) -> None:
        assert self._descriptor is not None
        if not (places := self._reader.forecast()):
            self._whole_reads = _AFTER_NO_FORECAST
            return
        try:
            size = os.readv(self._descriptor, places)
        except OSError:
            # There is nothing yet, or the connection is broken, which the loop's own next read will find.
            return
        if not self._reader.arrived(places, size):
            self._whole_reads = _AFTER_WRONG_FORECAST

    def eof_received(self) -> None:
        self._connection.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()
