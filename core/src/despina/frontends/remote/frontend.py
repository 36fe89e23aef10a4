"""A frontend process: it serves the connections that it is handed, through a gateway that ends in the engine's."""

import asyncio
import contextlib
import itertools
import logging
import pkgutil
import signal
import socket
import sys
from typing import Any, TypeVar

import msgspec
import uvloop

from despina.base.control import ControlCall, pack_call
from despina.base.errors import Unavailable, explained
from despina.base.gateway import Gateway, Reply
from despina.base.records import DECOUPLED, Callback, Request
from despina.base.tasks import Tasks
from despina.frontends.ports import Ports, PortsState
from despina.frontends.process import relax_collector, tune_process
from despina.frontends.remote.link import FRONTEND_FIELDS, RECEIPTS, Link
from despina.ipc.frames import Codec, unpack_error

log = logging.getLogger("despina")

R = TypeVar("R")

_LOAD_PLUGINS = "despina.server.processes:restore_ports"


class RemoteGateway(Link, Gateway):
    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._numbers = itertools.count(1)
        self._callbacks: dict[int, Callback] = {}
        self._calls: dict[int, Reply[Any]] = {}

    def submit(self, request: Request, callback: Callback) -> None:
        extra = None
        if request.announce or request.shared_memory or request.top_classes:
            given = {field: value for field in FRONTEND_FIELDS if (value := getattr(request, field))}
            extra = msgspec.to_builtins(given)
        packed = self.codec.pack_request(request, self.outgoing)
        request.ticket = ticket = next(self._numbers)
        request.inputs = {}
        self._callbacks[ticket] = callback
        self.post("submit", ticket, packed, request.wire, request.received, extra)

    def cancel(self, request: Request) -> None:
        if request.ticket in self._callbacks and not request.cancelled:
            request.cancelled = True
            self.post("cancel", request.ticket)

    def pause(self, request: Request, paused: bool) -> None:
        if request.paused != paused and request.ticket in self._callbacks:
            request.paused = paused
            self.post("pause", request.ticket, paused)

    def call(self, call: ControlCall[R]) -> Reply[R]:
        reply: Reply[R] = Reply()
        if self.transport.is_closing():
            reply.resolve(None, Unavailable("the server has stopped"))
        else:
            number = next(self._numbers)
            self._calls[number] = reply
            self.send("call", number, pack_call(call))
        return reply

    def notify(self, call: ControlCall[None]) -> None:
        self.send("notify", pack_call(call))

    def _on_response(self, ticket: int, packed: list[Any], model: str, version: str, id: str) -> None:
        response = self.codec.unpack_response(packed, self.incoming)
        response.model, response.version, response.id = model, version, id
        callback = self._callbacks.pop(ticket) if response.final else self._callbacks[ticket]
        try:
            callback(response)
        except Exception:
            log.exception("a response of model '%s' could not be delivered", model)

    def _on_decoupled(self, ticket: int) -> None:
        self._callbacks[ticket](DECOUPLED)

    def _on_reply(self, number: int, result: Any, packed: list[Any] | None) -> None:
        self._calls.pop(number).resolve(result, unpack_error(packed))


class Frontend(RemoteGateway):
    """Takes the engine's orders as well."""

    def __init__(self, codec: Codec, arrivals: socket.socket) -> None:
        super().__init__(codec)
        self.ended = asyncio.Event()
        self.ports: Ports | None = None
        self._arrivals = arrivals
        self._tasks = Tasks()

    def _on_start(self, spec: dict[str, Any], wires: list[str]) -> None:
        self._wires = wires
        self._tasks.spawn(self._start(spec, wires))

    async def _start(self, spec: dict[str, Any], wires: list[str]) -> None:
        try:
            converted = msgspec.convert(spec, PortsState)
            self.ports = ports = pkgutil.resolve_name(_LOAD_PLUGINS)(self, converted)
            await ports.serve(wires)
        except Exception as error:
            self.send("started", explained(error).message)
            return
        self._arrivals.setblocking(False)
        self.loop.add_reader(self._arrivals.fileno(), self._adopt)
        relax_collector()
        self.send("started", "")

    def _adopt(self) -> None:
        """Each byte names a port, and brings a connection to it."""
        assert self.ports is not None
        with contextlib.suppress(BlockingIOError):
            while (arrival := socket.recv_fds(self._arrivals, 1, 1))[0]:
                if RECEIPTS:
                    self.post("arrived")
                for descriptor in arrival[1]:
                    self.ports.adopt(self._wires[arrival[0][0]], socket.socket(fileno=descriptor))
            self.loop.remove_reader(self._arrivals.fileno())

    def _on_disable_keepalive(self) -> None:
        if self.ports is not None:
            self.ports.disable_keepalive()

    def _on_drain(self, timeout: float) -> None:
        async def drain() -> None:
            if self.ports is not None:
                self._adopt()
                await self.ports.drain(timeout)
            self.send("drained")

        self._tasks.spawn(drain())

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()


class _Forwarder(logging.Handler):
    """The engine's process owns the log's format, its levels and its file."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        kept = ("name", "levelno", "levelname", "pathname", "filename", "lineno", "process", "request_id", "fields")
        fields = {name: getattr(record, name) for name in kept if hasattr(record, name)}
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        with contextlib.suppress(RuntimeError):
            self._link.loop.call_soon_threadsafe(
                self._link.send, "log", fields | {"msg": record.getMessage(), "exc_text": trace}
            )


async def _serve(messages: int, arrivals: int, outgoing: int, incoming: int) -> None:
    frontend = Frontend(Codec(outgoing, incoming), socket.socket(fileno=arrivals))
    logging.root.addHandler(_Forwarder(frontend))
    log.setLevel(logging.INFO)
    await asyncio.get_running_loop().create_unix_connection(lambda: frontend, sock=socket.socket(fileno=messages))
    await frontend.ended.wait()
    if frontend.ports is not None:
        await frontend.ports.close()


if __name__ == "__main__":
    # A service manager signals every process. This one stops when the engine tells it to, or has gone.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_process()
    uvloop.run(_serve(*map(int, sys.argv[1:])))
