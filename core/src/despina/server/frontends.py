"""Opens the ports before an engine, and starts and stops the two in the right order."""

import asyncio
import collections
import dataclasses
import ipaddress
import logging
import os
import time
from typing import Protocol

from despina.base.control import ChangeLogSettings, CountRefusals, ServerMetadata
from despina.base.errors import Error, InvalidArgument
from despina.base.gateway import LocalGateway
from despina.discovery.manager import PluginManager
from despina.engine.settings import RepositorySettings
from despina.frontends.endpoints import server_metadata
from despina.frontends.listener import Listener
from despina.frontends.metrics import CONTENT_TYPE, MetricsSettings
from despina.frontends.ports import Ports, PortsSpec
from despina.frontends.remote.fleet import FrontendPool
from despina.frontends.settings import AccessSettings, GrpcSettings, HttpSettings, LimitSettings, ServerSettings
from despina.server.logs import Logs, LogSettings
from despina.server.memory import usable_memory
from despina.server.options import Options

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


class Metrics(Protocol):
    refused: collections.Counter[tuple[str, str]]

    async def render(self) -> bytes: ...


class FrontendManager:
    """Build and use it on one event loop. Call `close` whatever happens."""

    def __init__(
        self,
        options: Options,
        plugins: PluginManager,
        logs: Logs,
        models: Models,
        gateway: LocalGateway,
        exporter: Metrics,
    ) -> None:
        self._options = options
        self._plugins = plugins
        gateway.handle(ServerMetadata, lambda call: server_metadata(options[ServerSettings].id, plugins))
        gateway.handle(ChangeLogSettings, logs.change)
        gateway.handle(CountRefusals, self._count_refusals)
        for warning in options.warnings():
            log.warning("%s", warning)
        self._models = models
        self.gateway = gateway
        self.exporter = exporter
        self._listeners: dict[str, Listener] = {}
        self._ports: Ports | None = None
        self._fleet: FrontendPool | None = None
        self.addresses: dict[str, str] = {}
        """`host:port` of each of `http`, `grpc` and `metrics` that is on."""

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
        self._bind()
        spec = self._spec()
        self._ports = ports = Ports(self.gateway, spec, self._plugins)
        grpcio = "grpc" in self._listeners and options[GrpcSettings].grpc_transport == "grpcio"
        # grpcio accepts its own connections, so it stays in this process.
        remote = [wire for wire in self._listeners if wire == "http" or (wire == "grpc" and not grpcio)]
        if remote and options[ServerSettings].frontends > 1:
            self._fleet = FrontendPool(self.gateway, ports.snapshot, remote, options[ServerSettings].frontends)
        loading = asyncio.create_task(self._models.start())
        try:
            if "metrics" in self._listeners:
                ports.serve_metrics(CONTENT_TYPE, self.exporter.render)
            if self._fleet is not None:
                await self._fleet.start()
            await ports.serve(self._listeners.keys() - {"metrics", *(remote if self._fleet else ())})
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
        if grpcio:
            self._listeners.pop("grpc").close()
            await ports.start_grpcio(self.addresses["grpc"])
        for wire, listener in self._listeners.items():
            listener.listen(self._fleet.adopt if self._fleet and wire in remote else ports.adopt)

    def _bind(self) -> None:
        options = self._options
        http, grpc, metrics = options[HttpSettings], options[GrpcSettings], options[MetricsSettings]
        host = options[ServerSettings].host or os.environ.get("DESPINA_HOST") or "127.0.0.1"
        wanted = {
            "http": (http.allow_http, http.http_address, http.http_port, http.reuse_http_port),
            "grpc": (grpc.allow_grpc, grpc.grpc_address, grpc.grpc_port, grpc.reuse_grpc_port),
            "metrics": (
                metrics.allow_metrics,
                metrics.metrics_address or http.http_address,
                metrics.metrics_port,
                False,
            ),
        }
        for wire, (allowed, address, port, reuse) in wanted.items():
            if allowed:
                self._listeners[wire] = listener = Listener(wire, address or host, port, reuse=reuse)
                for other, taken in self.addresses.items():
                    if taken == listener.address:
                        raise InvalidArgument(f"--{other}-port and --{wire}-port are both {port}; each needs its own")
                self.addresses[wire] = listener.address

    def _spec(self) -> PortsSpec:
        options = self._options
        loopback = [wire for wire, each in self._listeners.items() if ipaddress.ip_address(each.host).is_loopback]
        return PortsSpec(
            disabled_plugins=options[ServerSettings].disable_plugin,
            http=options[HttpSettings],
            grpc=options[GrpcSettings],
            access=options[AccessSettings],
            limits=_resolved(options[LimitSettings]),
            loopback=tuple(loopback),
            log_access=options[LogSettings].log_access,
        )

    def _count_refusals(self, call: CountRefusals) -> None:
        for wire, reason, count in call.counts:
            self.exporter.refused[wire, reason] += count

    async def drain(self) -> None:
        """Turn readiness off, then finish all that has been accepted."""
        settings = self._options[ServerSettings]
        self._models.turn_unready()
        for frontends in self._frontends():
            frontends.disable_keepalive()
        await asyncio.sleep(settings.exit_delay_secs)
        deadline = time.monotonic() + settings.exit_timeout_secs
        await self._models.wind_down(deadline)
        self._stop_listening()
        await asyncio.gather(*(each.drain(max(deadline - time.monotonic(), 0)) for each in self._frontends()))
        await self._models.drain(deadline)

    def _frontends(self) -> list[Ports | FrontendPool]:
        return [each for each in (self._ports, self._fleet) if each is not None]

    def _stop_listening(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()

    async def close(self) -> None:
        self._stop_listening()
        try:
            # First, so that the requests that it fails can still be answered.
            await self._models.close(max(self._options[ServerSettings].exit_timeout_secs, _CLOSE_TIMEOUT))
        finally:
            await asyncio.gather(*(each.close() for each in self._frontends()))


def _resolved(limits: LimitSettings) -> LimitSettings:
    budget = limits.max_pending_bytes or min(max(usable_memory() // 8, 256 << 20), 4 << 30)
    return dataclasses.replace(limits, max_pending_bytes=budget)
