"""One frontend process as the engine's process sees it."""

import asyncio
import collections
import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable

import msgspec

from despina.plugins.errors import Error
from despina.plugins.frontends import PortsState
from despina.plugins.gateway import Gateway
from despina.plugins.ipc import CoalescingChannel, Codec, GatewayServer, accept_logs, create_arenas

RECEIPTS = sys.platform != "linux"
"""Whether a frontend reports each connection's arrival. macOS can lose one that its sender closes while on its way."""

_EXIT_TIMEOUT = 2.0


class FrontendProcess:
    """Owns the process, the channel that serves it the engine, and the socket that hands it connections.

    The `ProcessPool` makes one, and a new one when that has gone.
    """

    def __init__(self, gateway: Gateway, on_room: Callable[[], None]) -> None:
        """`on_room` hears when a process that had refused a connection can take one again."""
        with contextlib.ExitStack() as theirs:
            self._socket, messages = socket.socketpair()
            self._arrivals, arrivals = socket.socketpair()
            incoming, outgoing = create_arenas(theirs)
            codec = Codec(outgoing=incoming, incoming=outgoing)
            sockets = [theirs.enter_context(end).fileno() for end in (messages, arrivals)]
            inherited = (*sockets, outgoing, incoming)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "despina.builtin.frontend_processes.child", *map(str, inherited)],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in inherited if descriptor >= 0],
            )
        self._arrivals.setblocking(False)
        self._on_their_way: collections.deque[socket.socket] = collections.deque()
        self._may_have_backlog = False
        self.gone = asyncio.Event()
        self.channel = CoalescingChannel(codec, self._disconnected)
        self.channel.on("arrived", lambda: self._on_their_way.popleft().close())
        self.channel.on("caught_up", on_room)
        accept_logs(self.channel, apply_levels=True)
        self._server = GatewayServer(self.channel, gateway)

    async def start(self, state: PortsState, port_names: list[str]) -> dict[str, str]:
        """Returns the `Ports.pages` of the process."""
        self._port_names = port_names
        await self.channel.connect(self._socket)
        try:
            return dict(await self.channel.call("start", msgspec.to_builtins(state), port_names))
        except Error as error:
            raise Error(f"a frontend process failed to start: {error.message}") from None

    def hand_over(self, port: str, accepted: socket.socket) -> bool:
        """Returns False if it cannot take the connection now."""
        try:
            socket.send_fds(self._arrivals, [bytes([self._port_names.index(port)])], [accepted.fileno()])
        except OSError:
            # Linux also limits the descriptors in flight, so a writable socket would not show that there is room.
            if self._may_have_backlog:
                self._may_have_backlog = False
                self.channel.send("catch_up")
            return False
        self._may_have_backlog = True
        if RECEIPTS:
            self._on_their_way.append(accepted)
        else:
            accepted.close()
        return True

    async def drain(self, timeout: float) -> None:
        with contextlib.suppress(Error):  # One that has exited has nothing left to finish.
            await self.channel.call("drain", timeout)

    async def stop(self) -> int:
        """Returns its exit status."""
        self.channel.finish()
        self._arrivals.close()
        while self._on_their_way:
            self._on_their_way.pop().close()
        try:
            return await asyncio.to_thread(self.process.wait, _EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return await asyncio.to_thread(self.process.wait)

    def _disconnected(self, fault: Exception | None) -> None:
        self.channel.close(Error("it exited"))
        self.gone.set()
        self._server.cancel_all()
