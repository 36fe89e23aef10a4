"""Carries the service over grpcio."""

import asyncio
import collections
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

# Workers start by exec, which needs none of grpcio's work around a fork.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from despina.builtin.grpc.interface import Budget, Handler, Message, Metadata, Method, Refusal, Status
from despina.builtin.grpc.service import INFER, GrpcService
from despina.plugins.errors import Unavailable
from despina.plugins.ports import Claim, GrpcSettings, Holder, LimitSettings, PortContext, PortServer

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_LEVELS = ("none", "low", "medium", "high")
_SMALL = 64 << 10  # An answer that fits a client's first window.
_BACKLOG = 256 << 10  # Unsent bytes of one call at which it counts as congested.
_INT32 = 2**31 - 1


class GrpcioServer(PortServer, grpc.GenericRpcHandler):
    """grpcio accepts its own connections, so this runs in the engine's process."""

    def __init__(self, context: PortContext, settings: GrpcSettings) -> None:
        self._service = GrpcService(context, settings)
        self._tls = context.tls
        self._options = _options(settings, context.admission.limits)
        self._server: Any = None

    async def listen(self, address: str) -> None:
        self._server, tls = grpc.aio.server(handlers=[self], options=self._options), self._tls
        try:
            if tls is None:
                self._server.add_insecure_port(address)
            else:
                pair, root = (tls.key.read_bytes(), tls.cert.read_bytes()), tls.root.read_bytes() if tls.root else None
                self._server.add_secure_port(address, grpc.ssl_server_credentials([pair], root, root is not None))
        except RuntimeError:
            raise Unavailable(f"cannot listen for grpc on {address}") from None
        await self._server.start()

    async def drain(self, timeout: float) -> None:
        self._service.stopping.set()
        if self._server is not None:
            await self._server.stop(timeout)

    async def close(self) -> None:
        await self.drain(0)

    def service(self, details: Any) -> Any:
        metadata = [(key.encode(), value) for key, value in details.invocation_metadata]
        pairs = [(key, value.encode() if isinstance(value, str) else value) for key, value in metadata]
        call = _GrpcioCall(self._service.method(details.method.encode(), pairs), pairs, self._service.budget)
        # On the wire any method is a stream both ways, but grpcio's unary path is faster.
        if details.method == INFER:
            return grpc.unary_unary_rpc_method_handler(call.unary)
        return grpc.stream_stream_rpc_method_handler(call.streaming)


class _GrpcioCall(Holder):
    """One call: the `Stream` that the service writes to. It holds the messages that grpcio has not yet been given.

    grpcio has no way to take back a message that its client does not read, so that one cannot be dropped.
    """

    def __init__(self, method: Method, metadata: Metadata, budget: Budget) -> None:
        self._method = method
        self._metadata = metadata
        self._budget = budget
        self._outgoing: collections.deque[bytes] = collections.deque()
        self._unsent = 0
        self._sent = 0
        self._congested = self._pauses_model = False
        self._ending: tuple[Status, str] | None = None
        self._changed = asyncio.Event()
        self._free = asyncio.Event()
        self._free.set()

    def header(self, name: bytes) -> bytes:
        return dict(self._metadata).get(name, b"")

    def metadata(self) -> Metadata:
        return self._metadata

    @contextlib.asynccontextmanager
    async def _open(self, context: Any) -> AsyncIterator[Handler]:
        self._context, self._peer = context, ""
        try:
            self._handler = self._method.open(self)
        except Refusal as refusal:
            await context.abort(_CODES[refusal.status], refusal.message)
        try:
            yield self._handler
        finally:
            if self._ending is None:
                self._ending = (Status.CANCELLED, "")
                self._handler.cancelled()
        if self._ending[0] != Status.OK:
            await context.abort(_CODES[self._ending[0]], self._ending[1])

    async def unary(self, message: bytes, context: Any) -> bytes:
        async with self._open(context) as handler:
            handler.message(message)
            while self._ending is None:
                await self._changed.wait()
                self._changed.clear()
        if (size := self._unsent) > _SMALL:
            # grpcio keeps it until the client has read it.
            self._budget.hold(context, size, force=True)
            context.add_done_callback(lambda _: self._budget.hold(context, 0))
        return self._outgoing.popleft()

    async def streaming(self, messages: Any, context: Any) -> None:
        async with self._open(context) as handler:
            reading = asyncio.create_task(self._read(context, handler))
            try:
                while self._outgoing or self._ending is None:
                    if not self._outgoing:
                        await self._changed.wait()
                        self._changed.clear()
                        continue
                    await self._write(context, self._outgoing.popleft())
                    if self._congested and self._unsent <= _BACKLOG // 2 and self._ending is None:
                        self._congested = self._pauses_model = False
                        handler.congested(False)
            finally:
                reading.cancel()
                self._budget.hold(self, 0)
                self._budget.hold(context, 0)

    async def _write(self, context: Any, message: bytes) -> None:
        self._unsent -= len(message)
        self._budget.hold(self, self._unsent, force=True)
        self._budget.hold(context, len(message), force=True)
        await context.write(message)
        self._budget.hold(context, 0)
        self._sent += len(message)

    async def _read(self, context: Any, handler: Handler) -> None:
        while True:
            message = await context.read()
            await self._free.wait()
            if self._ending is not None:
                return
            if message is grpc.aio.EOF:
                handler.half_closed()
                return
            handler.message(message)

    def reply(self, message: Message) -> None:
        self._queue(message)
        self.finish(Status.OK)

    def send(self, message: Message) -> None:
        if self._ending is not None:
            return
        self._queue(message)
        self._budget.hold(self, self._unsent, force=True)
        if self._unsent > _BACKLOG and not self._congested:
            self._congested = True
            self._handler.congested(True)

    def _queue(self, message: Message) -> None:
        if self._ending is None:
            self._outgoing.append(message if isinstance(message, bytes) else b"".join(message))
            self._unsent += len(self._outgoing[-1])
            self._changed.set()

    def finish(self, status: Status, message: str = "") -> None:
        self._ending = self._ending or (status, message)
        self._changed.set()

    def claim(self) -> Claim:
        self._peer = self._peer or self._context.peer()
        # grpcio does not show the client's window. All that has been sent may still be in it.
        return Claim("grpc", self._peer, self._peer.rpartition(":")[0], "", self._sent, self._pauses_model, self._sent)

    def unsent(self) -> int:
        return self._unsent

    def pauses_model(self) -> None:
        self._pauses_model = True

    def drop(self, message: str) -> None:
        """The client finds the status after the messages that grpcio has already."""
        running, self._ending = self._ending is None, (Status.UNAVAILABLE, message)
        self._outgoing.clear()
        self._unsent = 0
        self._budget.hold(self, 0)
        self._changed.set()
        if running:
            self._handler.cancelled()

    def hold(self, held: bool) -> None:
        if held:
            self._free.clear()
        else:
            self._free.set()


def _options(settings: GrpcSettings, limits: LimitSettings) -> list[tuple[str, int]]:
    def milliseconds(seconds: float) -> int:
        return min(int(seconds * 1000), _INT32) or _INT32

    options = {
        "max_receive_message_length": settings.grpc_max_input_size,
        "max_send_message_length": _INT32,
        "so_reuseport": int(settings.reuse_grpc_port),
        "default_compression_level": _LEVELS.index(settings.grpc_infer_response_compression_level),
        "keepalive_time_ms": settings.grpc_keepalive_time,
        "keepalive_timeout_ms": settings.grpc_keepalive_timeout,
        "keepalive_permit_without_calls": int(settings.grpc_keepalive_permit_without_calls),
        "http2.max_pings_without_data": settings.grpc_http2_max_pings_without_data,
        "http2.min_ping_interval_without_data_ms": settings.grpc_http2_min_recv_ping_interval_without_data,
        "http2.max_ping_strikes": settings.grpc_http2_max_ping_strikes,
        "max_connection_age_ms": settings.grpc_max_connection_age or _INT32,
        "max_connection_age_grace_ms": settings.grpc_max_connection_age_grace or _INT32,
        "max_connection_idle_ms": milliseconds(limits.idle_timeout_secs),
        "server_handshake_timeout_ms": milliseconds(limits.read_timeout_secs),
        # Past these, grpcio cancels calls that it has not yet handed over. The server's own limit says why.
        "server.max_pending_requests": _INT32,
        "server.max_pending_requests_hard_limit": _INT32,
        "max_allowed_incoming_connections": min(limits.max_connections, _INT32),
    }
    return [(f"grpc.{name}", value) for name, value in options.items()]
