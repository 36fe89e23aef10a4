"""A frontend process: it serves the connections that it is handed, through a gateway that ends in the engine's."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
import sys
from typing import Any

import msgspec
import uvloop

from despina.builtin.frontend_processes.process import RECEIPTS
from despina.plugins.errors import Unavailable
from despina.plugins.frontends import Ports, PortsState, relax_collector, restore_ports, tune_process
from despina.plugins.ipc import CoalescingChannel, Codec, LogForwarder, RemoteGateway


class Frontend:
    """Owns this process's ports, and does what its `FrontendProcess` in the engine's process tells it."""

    def __init__(self, codec: Codec, arrivals: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrivals = arrivals
        self._ports: Ports | None = None
        self._ended = asyncio.Event()
        self._channel = channel = CoalescingChannel(codec, lambda _: self._ended.set())
        channel.on_call("start", self._start)
        channel.on_call("drain", self._drain)
        channel.on("catch_up", self._catch_up)
        channel.on("disable_keepalive", self._disable_keepalive)

    async def run(self, messages: socket.socket) -> None:
        """Until the engine's process closes the channel, or has gone."""
        forwarder = LogForwarder(functools.partial(self._loop.call_soon_threadsafe, self._channel.send))
        logging.root.addHandler(forwarder)
        logging.getLogger("despina").setLevel(logging.INFO)
        await self._channel.connect(messages)
        await self._ended.wait()
        self._channel.close(Unavailable("the server has stopped"))
        if self._ports is not None:
            await self._ports.close()
        logging.root.removeHandler(forwarder)

    async def _start(self, state: dict[str, Any], port_names: list[str]) -> dict[str, str]:
        self._port_names = port_names
        self._ports = restore_ports(RemoteGateway(self._channel), msgspec.convert(state, PortsState))
        await self._ports.serve(port_names)
        self._arrivals.setblocking(False)
        self._loop.add_reader(self._arrivals.fileno(), self._adopt)
        relax_collector()
        return self._ports.pages

    def _adopt(self) -> None:
        """Each byte names a port, and brings a connection to it."""
        assert self._ports is not None
        with contextlib.suppress(BlockingIOError):
            while (arrival := socket.recv_fds(self._arrivals, 1, 1))[0]:
                if RECEIPTS:
                    self._channel.send("arrived")
                for descriptor in arrival[1]:
                    self._ports.adopt(self._port_names[arrival[0][0]], socket.socket(fileno=descriptor))
            self._loop.remove_reader(self._arrivals.fileno())

    def _catch_up(self) -> None:
        self._adopt()
        self._channel.send("caught_up")

    def _disable_keepalive(self) -> None:
        if self._ports is not None:
            self._ports.disable_keepalive()

    async def _drain(self, timeout: float) -> None:
        if self._ports is not None:
            self._adopt()
            await self._ports.drain(timeout)


async def _serve(messages: int, arrivals: int, outgoing: int, incoming: int) -> None:
    await Frontend(Codec(outgoing, incoming), socket.socket(fileno=arrivals)).run(socket.socket(fileno=messages))


if __name__ == "__main__":
    # A service manager signals every process. This one stops when the engine tells it to, or has gone.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_process()
    uvloop.run(_serve(*map(int, sys.argv[1:])))
