"""Ports that a program opens and closes on a `Server` that is running."""

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from despina.base.control import ControlCall
from despina.base.errors import Error, InvalidArgument, Unavailable
from despina.base.gateway import Gateway, ask
from despina.discovery.manager import PluginManager
from despina.engine.engine import Engine
from despina.server.frontends import FrontendManager
from despina.server.logs import Logs
from despina.server.options import Options, setting_fields


def with_port_switches(options: Mapping[str, Any], plugins: PluginManager) -> dict[str, Any]:
    """The options, with each port turned off unless its number or its `allow_*` is among them."""
    known = setting_fields(plugins)
    switches = {f"allow_{port}": f"{port}_port" in options for port in _ports(plugins) if f"allow_{port}" in known}
    return {**switches, **options}


def _ports(plugins: PluginManager) -> list[str]:
    return [name.removesuffix("_port") for name in setting_fields(plugins) if name.endswith("_port")]


@dataclass(frozen=True)
class _Open(ControlCall[tuple[int, dict[str, str]]]):
    options: Mapping[str, Any]


@dataclass(frozen=True)
class _Close(ControlCall[None]):
    handle: int


class OpenPorts:
    """What `Server.open_ports` returns. It also works in a `with` block."""

    def __init__(self, gateway: Gateway, options: Mapping[str, Any]) -> None:
        self._gateway = gateway
        self._handle, addresses = ask(gateway, _Open(options))
        self.addresses: dict[str, str] = addresses
        """`host:port` of each, by its name."""

    def close(self) -> None:
        """Finish the requests that these ports have accepted, and close them. The models go on serving."""
        try:
            ask(self._gateway, _Close(self._handle))
        except Unavailable:
            return  # The server has closed them itself.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LaterPorts:
    """Owns a `FrontendManager` for each call of `open_ports`. Build and use it on the engine's loop."""

    def __init__(self, engine: Engine, options: Options, logs: Logs) -> None:
        self._engine = engine
        self._logs = logs
        first = {name for port in _ports(engine.plugins) for name in (f"{port}_port", f"allow_{port}")}
        self._inherited = {name: value for name, value in options.given.items() if name not in first}
        """The server's limits and keys guard every port."""
        self._open: dict[int, FrontendManager] = {}
        self._handles = itertools.count()
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        engine.handle(_Open, self._open_ports)
        engine.handle(_Close, self._close_ports)

    async def _open_ports(self, call: _Open) -> tuple[int, dict[str, str]]:
        plugins = self._engine.plugins
        options = Options(self._inherited | with_port_switches(call.options, plugins), plugins)
        manager = FrontendManager(options, plugins, self._logs, _LeftAlone(), self._engine, named_ports_only=True)
        try:
            if not await manager.start_unless(self._stopping) or self._stopping.done():
                raise Unavailable("Server is stopping")
            if not manager.addresses:
                raise InvalidArgument("name a port to open, such as http_port=8000")
        except BaseException:
            await manager.close()
            raise
        handle = next(self._handles)
        self._open[handle] = manager
        return handle, dict(manager.addresses)

    async def _close_ports(self, call: _Close) -> None:
        if (manager := self._open.pop(call.handle, None)) is not None:
            try:
                await manager.drain()
            finally:
                await manager.close()

    async def drain(self) -> None:
        self._stopping.set_result(None)
        await asyncio.gather(*(manager.drain() for manager in self._open.values()))

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()


class _LeftAlone:
    """The `Models` of ports that come and go: the server itself starts and stops the engine."""

    async def start(self) -> dict[str, Error]:
        return {}

    def turn_unready(self) -> None:
        pass

    async def wind_down(self, deadline: float) -> None:
        pass

    async def drain(self, deadline: float) -> None:
        pass

    async def close(self, timeout: float) -> None:
        pass
