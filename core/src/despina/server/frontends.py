"""Opens the ports before an engine, and starts and stops the two in the right order."""

import asyncio
import copy
import dataclasses
import functools
import ipaddress
import logging
import os
import time
from collections.abc import Collection
from typing import Protocol

from despina.base.cgroups import usable_memory
from despina.base.control import ChangeLogSettings, CountDroppedLogLines, ServerMetadata, TrimMemory
from despina.base.errors import Error, InvalidArgument
from despina.base.gateway import LocalGateway
from despina.base.memory import trim_heap
from despina.base.settings import flag_of
from despina.discovery.manager import PluginManager
from despina.engine.settings import RepositorySettings
from despina.frontends.endpoints import server_metadata
from despina.frontends.net.crowding import connections_within, open_files
from despina.frontends.net.listener import Listener
from despina.frontends.net.port import PortSpec
from despina.frontends.ports import FrontendPool, Ports, PortsState, WantedPorts, wanted_ports
from despina.frontends.settings import GrpcSettings, LimitSettings, ServerSettings
from despina.server.logs import Logs, LogSettings
from despina.server.options import Options
from despina.server.processes import describe_origin

log = logging.getLogger("despina")

_CLOSE_TIMEOUT = 5.0  # The least that models get for their own clean-up, in seconds.


class LoadFailure(Error):
    """Models failed to load at start. Each has been logged."""


class Models(Protocol):
    """The life of what is behind a gateway: an engine, or a cluster of them. `Engine` describes each step."""

    async def start(self) -> dict[str, Error]: ...

    def turn_unready(self) -> None: ...

    async def wind_down(self, deadline: float) -> None: ...

    async def drain(self, deadline: float) -> None: ...

    async def close(self, timeout: float) -> None: ...


class FrontendManager:
    """Owns a server's listeners and `Ports`, and starts and stops them in step with the models behind `gateway`.

    Build and use it on one event loop. Call `close` whatever happens.
    """

    def __init__(
        self,
        options: Options,
        plugins: PluginManager,
        logs: Logs,
        models: Models,
        gateway: LocalGateway,
        *,
        named_ports_only: bool = False,
    ) -> None:
        """With `named_ports_only`, a port opens only if its `NAME_port` or `allow_NAME` is among the given options."""
        self._options = options
        self._plugins = plugins
        self._named_ports_only = named_ports_only
        metadata = functools.cache(lambda: server_metadata(options[ServerSettings].id, plugins))
        gateway.handle(ServerMetadata, lambda call: copy.deepcopy(metadata()))
        gateway.handle(ChangeLogSettings, logs.change)
        gateway.handle(TrimMemory, lambda call: asyncio.to_thread(trim_heap))
        gateway.handle(CountDroppedLogLines, logs.count_dropped)
        for warning in options.warnings():
            log.warning("%s", warning)
        self._models = models
        self.gateway = gateway
        self._listeners: dict[str, Listener] = {}
        self._ports: Ports | None = None
        self._pool: FrontendPool | None = None
        self._deadline: float | None = None
        """When the exit timeout runs out, once it has begun."""
        self.specs: dict[str, PortSpec] = {}
        self.addresses: dict[str, str] = {}
        """`host:port` of each open port, by its name."""

    async def start_unless(self, stop: asyncio.Future[None]) -> bool:
        """Start, or raise. Returns False if `stop` came first."""
        starting = asyncio.create_task(self._start())
        await asyncio.wait((starting, stop), return_when=asyncio.FIRST_COMPLETED)
        if starting.cancel():
            await asyncio.wait((starting,))
            return False
        starting.result()
        return True

    async def _start(self) -> None:
        """What is quick to check fails before models load, and no port answers until they have."""
        options = self._options
        wanted = self._wanted_ports()
        self.specs = {name: spec for name, (_, spec) in wanted.items()}
        self._bind()
        loopback = {name: ipaddress.ip_address(each.host).is_loopback for name, each in self._listeners.items()}
        state = PortsState(
            _resolved(options[LimitSettings], self.specs.values()), options[LogSettings].log_access, loopback
        )
        self._ports = ports = Ports(self.gateway, options, self._plugins, wanted, state)
        elsewhere = self._make_pool(ports, wanted)
        loading = asyncio.create_task(self._models.start())
        try:
            await ports.serve([name for name in wanted if name not in elsewhere])
            if self._pool is not None:
                await self._pool.start()
            failures = await loading
        finally:
            loading.cancel()
        for plugin in self._plugins.plugins:
            if plugin.fault:
                log.error("plugin '%s' cannot be used: %s", plugin.name, plugin.fault)
        if failures and options[RepositorySettings].exit_on_error:
            raise LoadFailure(
                "; ".join(error.message for error in failures.values()), next(iter(failures.values())).code
            )
        await ports.prepare()
        for name, spec in self.specs.items():
            if spec.listens_itself:
                self._listeners.pop(name).close()
                await ports.listen(name, self.addresses[name])
            else:
                self._listeners[name].listen(self._pool.adopt if self._pool and name in elsewhere else ports.adopt)

    def _make_pool(self, ports: Ports, wanted: WantedPorts) -> list[str]:
        """Let a plugin take the ports that any process can serve. Returns the names of those that it took."""
        names = [name for name, spec in self.specs.items() if spec.any_process and not spec.listens_itself]
        if not names:
            return []

        def snapshot() -> PortsState:
            origin = describe_origin(self._options, self._plugins, [wanted[name][0] for name in names])
            return dataclasses.replace(ports.snapshot(), origin=origin)

        self._pool = self._plugins.first(
            "despina_frontend_pool", options=self._options, gateway=self.gateway, ports=names, snapshot=snapshot
        )
        return [] if self._pool is None else names

    def _wanted_ports(self) -> WantedPorts:
        options, grpc = self._options, self._options[GrpcSettings]
        wanted = wanted_ports(options, self._plugins)
        if grpc.allow_grpc and "grpc" not in wanted:
            fault = f"no plugin provides the gRPC port{self._plugins.absent()}"
            if "grpc_transport" in options.given or "http" not in wanted:
                raise InvalidArgument(fault)
            log.warning("gRPC is off: %s", fault)
        if self._named_ports_only:
            return {name: port for name, port in wanted.items() if {f"{name}_port", f"allow_{name}"} & {*options.given}}
        return wanted

    def _bind(self) -> None:
        host = self._options[ServerSettings].host or os.environ.get("DESPINA_HOST") or "127.0.0.1"
        for name, spec in self.specs.items():
            self._listeners[name] = listener = Listener(name, spec.address or host, spec.port, reuse=spec.reuse)
            for other, taken in self.addresses.items():
                if taken == listener.address:
                    flags = f"{flag_of(other)}-port and {flag_of(name)}-port"
                    raise InvalidArgument(f"{flags} are both {spec.port}; each needs its own")
            self.addresses[name] = listener.address

    def url(self, port: str) -> str:
        """How the table of addresses shows an open port."""
        url = self.specs[port].url.format(address=self.addresses[port])
        pages = "".join(each.pages.get(port, "") for each in self._frontends()).split()
        return " and ".join(url + page for page in pages) or url

    async def drain(self) -> None:
        """Turn readiness off, then finish all that has been accepted."""
        settings = self._options[ServerSettings]
        self._models.turn_unready()
        for frontends in self._frontends():
            frontends.disable_keepalive()
        await asyncio.sleep(settings.exit_delay_secs)
        deadline = self._deadline = time.monotonic() + settings.exit_timeout_secs
        await self._models.wind_down(deadline)
        self._stop_listening()
        await asyncio.gather(*(each.drain(max(deadline - time.monotonic(), 0)) for each in self._frontends()))
        await self._models.drain(deadline)

    def _frontends(self) -> list[Ports | FrontendPool]:
        return [each for each in (self._ports, self._pool) if each is not None]

    def _stop_listening(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()

    async def close(self) -> None:
        self._stop_listening()
        timeout = self._options[ServerSettings].exit_timeout_secs
        left = timeout if self._deadline is None else self._deadline - time.monotonic()
        try:
            # First, so that the requests that it fails can still be answered.
            await self._models.close(max(left, _CLOSE_TIMEOUT))
        finally:
            await asyncio.gather(*(each.close() for each in self._frontends()))


def _resolved(limits: LimitSettings, ports: Collection[PortSpec]) -> LimitSettings:
    budget = limits.max_pending_bytes or min(max(usable_memory() // 8, 256 << 20), 4 << 30)
    # A port that accepts its own connections counts them by itself, so it needs descriptors of its own.
    possible = connections_within(open_files()) // (1 + sum(port.listens_itself for port in ports))
    if ports and possible < limits.max_connections:
        log.warning(
            "the limit of %d open files allows %d connections, not the %d of --max-connections; `ulimit -n` raises it",
            open_files(),
            possible,
            limits.max_connections,
        )
    return dataclasses.replace(limits, max_pending_bytes=budget, max_connections=min(possible, limits.max_connections))
