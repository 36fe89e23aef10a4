"""One frontend process as the engine's process sees it."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
import socket
import subprocess
import sys
from typing import Any

import msgspec

from despina.base.control import unpack_call
from despina.base.errors import Error, explained
from despina.base.gateway import Gateway
from despina.base.records import DECOUPLED, Request, Response
from despina.base.tasks import Tasks
from despina.frontends.ports import PortsState
from despina.frontends.remote.link import RECEIPTS, Link
from despina.ipc import arena
from despina.ipc.frames import Codec, pack_error

_EXIT_TIMEOUT = 2.0


class FrontendProcess(Link):
    def __init__(self, gateway: Gateway) -> None:
        with contextlib.ExitStack() as theirs:
            self._socket, messages = socket.socketpair()
            self._arrivals, arrivals = socket.socketpair()
            incoming, outgoing = arena.create(), arena.create()
            for descriptor in {incoming, outgoing} - {-1}:
                theirs.callback(os.close, descriptor)
            super().__init__(Codec(outgoing=incoming, incoming=outgoing))
            ends = (
                theirs.enter_context(messages).fileno(),
                theirs.enter_context(arrivals).fileno(),
                outgoing,
                incoming,
            )
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "despina.frontends.remote.frontend", *map(str, ends)],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in ends if descriptor >= 0],
            )
        self._arrivals.setblocking(False)
        self._on_their_way: collections.deque[socket.socket] = collections.deque()
        self._gateway = gateway
        self._open: dict[int, Request] = {}
        self._tasks = Tasks()
        self._started: asyncio.Future[str] = self.loop.create_future()
        self.drained = asyncio.Event()
        self.gone = asyncio.Event()

    async def start(self, spec: PortsState, wires: list[str]) -> None:
        self._wires = wires
        await self.loop.create_unix_connection(lambda: self, sock=self._socket)
        self.send("start", msgspec.to_builtins(spec), wires)
        if fault := await self._started:
            raise Error(f"a frontend process failed to start: {fault}")

    def hand_over(self, wire: str, accepted: socket.socket) -> bool:
        """Returns False if it cannot take the connection now."""
        try:
            socket.send_fds(self._arrivals, [bytes([self._wires.index(wire)])], [accepted.fileno()])
        except OSError:
            return False
        if RECEIPTS:
            self._on_their_way.append(accepted)
        else:
            accepted.close()
        return True

    async def stop(self) -> int:
        """Returns its exit status."""
        self._flush()
        self.transport.close() if hasattr(self, "transport") else self._socket.close()
        self._arrivals.close()
        while self._on_their_way:
            self._on_their_way.pop().close()
        try:
            return await asyncio.to_thread(self.process.wait, _EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return await asyncio.to_thread(self.process.wait)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._started.done():
            self._started.set_result("it exited")
        self.drained.set()
        self.gone.set()
        for request in list(self._open.values()):
            self._gateway.pause(request, False)
            self._gateway.cancel(request)

    def _on_started(self, fault: str) -> None:
        if not self._started.done():
            self._started.set_result(fault)

    def _on_arrived(self) -> None:
        self._on_their_way.popleft().close()

    def _on_drained(self) -> None:
        self.drained.set()

    def _on_submit(
        self, ticket: int, packed: list[Any], wire: str, received: int, extra: dict[str, Any] | None
    ) -> None:
        request = self._open[ticket] = self.codec.unpack_request(packed, self.incoming)
        request.wire, request.received = wire, received
        for field, value in extra.items() if extra else ():
            setattr(request, field, value)
        self._gateway.submit_or_refuse(request, functools.partial(self._answer, ticket))

    def _answer(self, ticket: int, response: Response) -> None:
        if response is DECOUPLED:
            self.post("decoupled", ticket)
            return
        if response.final:
            del self._open[ticket]
        packed = self.codec.pack_response(response, self.outgoing)
        self.post("response", ticket, packed, response.model, response.version, response.id)

    def _on_cancel(self, ticket: int) -> None:
        if ticket in self._open:
            self._gateway.cancel(self._open[ticket])

    def _on_pause(self, ticket: int, paused: bool) -> None:
        if ticket in self._open:
            self._gateway.pause(self._open[ticket], paused)

    def _on_call(self, number: int, packed: list[Any]) -> None:
        async def answer() -> None:
            try:
                self.send("reply", number, await self._gateway.call(unpack_call(packed)), None)
            except Exception as error:
                self.send("reply", number, None, pack_error(explained(error)))

        self._tasks.spawn(answer())

    def _on_notify(self, packed: list[Any]) -> None:
        self._gateway.notify(unpack_call(packed))

    def _on_log(self, fields: dict[str, Any]) -> None:
        logger = logging.getLogger(fields["name"])
        if logger.isEnabledFor(fields["levelno"]):
            logger.handle(logging.makeLogRecord(fields))
