"""One process's share of the connections: it takes them in, times them out, and drains them at shutdown."""

import asyncio
import contextlib
import importlib
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from despina.base.client import Client
from despina.base.control import CountRefusals
from despina.base.gateway import Gateway, ThreadsafeGateway
from despina.base.tasks import Tasks
from despina.discovery.manager import PluginManager
from despina.frontends.access import Access
from despina.frontends.endpoints import all_endpoints
from despina.frontends.gate import AdmissionController
from despina.frontends.http.connection import Connection
from despina.frontends.http.origins import Origins
from despina.frontends.http.port import MetricsPort, Port
from despina.frontends.settings import AccessSettings, GrpcSettings, HttpSettings, LimitSettings
from despina.frontends.tls import limit_stalls, load_tls

_SWEEP = 0.25
_KEY_CHECK = 1.0
_FOR_PROBES = 64  # Connections past the limit that may each make one request.


@dataclass(frozen=True)
class PortsSpec:
    """All that a process needs to serve its ports."""

    disabled_plugins: tuple[str, ...]
    http: HttpSettings
    grpc: GrpcSettings
    access: AccessSettings
    limits: LimitSettings
    loopback: tuple[str, ...]
    """The ports that listen on loopback, of `http`, `grpc` and `metrics`."""
    log_access: bool
    keys: dict[str, list[str]] | None = field(default=None, repr=False)
    tls_files: dict[str, bytes] = field(default_factory=dict, repr=False)
    """These two are what is in force, so that a new frontend can start whatever the files hold by then."""


class Ports:
    def __init__(self, gateway: Gateway, spec: PortsSpec, plugins: PluginManager) -> None:
        """Reads and checks the keys and certificates."""
        self._spec = spec
        self._plugins = plugins
        self._endpoints = all_endpoints(plugins)
        self._loop = asyncio.get_running_loop()
        access = Access(spec.access, spec.keys)
        self.gate = AdmissionController(gateway, access, spec.limits, log_access=spec.log_access)
        self._origins = {
            wire: Origins(spec.access.cors_origin, spec.access.allowed_host, loopback=wire in spec.loopback)
            for wire in ("http", "metrics")
        }
        self._tls = {
            "http": load_tls("http", spec.http, spec.tls_files),
            "grpc": load_tls("grpc", spec.grpc, spec.tls_files),
            "metrics": None,
        }
        self._http: dict[str, Port] = {}
        self._grpc: set[Any] = set()
        self._service: Any = None
        self._grpcio: Any = None
        self._factories: dict[str, Callable[[], asyncio.Protocol]] = {}
        self._arriving = Tasks()
        self._chores = [self._loop.create_task(self._sweep())]
        if spec.access.api_key_file:
            self._chores.append(self._loop.create_task(self._follow_keys()))

    def snapshot(self) -> PortsSpec:
        """The spec for a frontend process that starts now."""
        files = {path: content for tls in self._tls.values() if tls for path, content in tls.contents.items()}
        return replace(self._spec, keys=self.gate.access.snapshot(), tls_files=files)

    async def serve(self, wires: Collection[str]) -> None:
        """Get ready for `http`, `grpc` or both. Their libraries are slow to import, so that is left until now."""
        if "http" in wires:
            await asyncio.to_thread(importlib.import_module, "despina.frontends.http.api_port")
            self._serve_http()
        if "grpc" in wires:
            self._serve_grpc()

    def _serve_http(self) -> None:
        from despina.frontends.http.api_port import ApiPort
        from despina.frontends.http.extensions import load_extensions

        client = Client(ThreadsafeGateway(self.gate.gateway))
        self._add(
            "http",
            ApiPort(
                self.gate,
                self._spec.http,
                self._origins["http"],
                self._endpoints,
                load_extensions(self._plugins, client),
            ),
        )

    def serve_metrics(self, content_type: str, render: Callable[[], Awaitable[bytes]]) -> None:
        self._add("metrics", MetricsPort(self.gate, self._origins["metrics"], content_type, render))

    def _add(self, wire: str, port: Port) -> None:
        self._http[wire] = port
        self._factories[wire] = lambda: Connection(port, crowded=wire == "http" and self._count() > self._most)

    def _serve_grpc(self) -> None:
        from despina.frontends.grpc.service import Service

        spec = self._spec
        self._service = service = Service(self.gate, spec.grpc, self._endpoints)
        if spec.grpc.grpc_transport == "direct":
            from despina.frontends.grpc import direct

            self._factories["grpc"] = lambda: direct.Connection(service, spec.grpc, spec.limits, self._grpc)

    async def start_grpcio(self, address: str) -> None:
        """grpcio listens by itself."""
        from despina.frontends.grpc.grpcio_transport import GrpcioServer

        self._grpcio = GrpcioServer(self._service, self._spec.grpc, self._spec.limits)
        await self._grpcio.start(address, self._tls["grpc"])

    def _connections(self) -> Iterator[Any]:
        for connections in (self._grpc, *(port.connections for port in self._http.values())):
            yield from list(connections)

    @property
    def _most(self) -> int:
        return self._spec.limits.max_connections

    def _count(self) -> int:
        return len(self._arriving) + len(self._grpc) + sum(len(port.connections) for port in self._http.values())

    def adopt(self, wire: str, accepted: socket.socket) -> None:
        if self._count() >= self._most + _FOR_PROBES * (wire != "grpc"):
            self.gate.refused[wire, "connections"] += 1
            accepted.close()
            return
        self._arriving.spawn(self._connect(wire, accepted))

    async def _connect(self, wire: str, accepted: socket.socket) -> None:
        options: dict[str, Any] = {}
        if (tls := self._tls[wire]) is not None:
            options = {"ssl": tls.context, "ssl_handshake_timeout": self._spec.limits.read_timeout_secs or 1e9}
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls is not None:
                limit_stalls(accepted, self._spec.limits.write_timeout_secs)
            await self._loop.connect_accepted_socket(self._factories[wire], accepted, **options)
        except OSError:
            accepted.close()  # The client left, or failed the handshake.

    async def _sweep(self) -> None:
        gate = self.gate
        while True:
            await asyncio.sleep(_SWEEP)
            now = time.monotonic()
            for count, connection in enumerate(self._connections(), 1):
                connection.sweep(now)
                if count % 256 == 0:
                    await asyncio.sleep(0)
            if gate.refused:
                gate.gateway.notify(CountRefusals([(*key, count) for key, count in gate.refused.items()]))
                gate.refused.clear()

    async def _follow_keys(self) -> None:
        access = self.gate.access
        while True:
            await asyncio.sleep(_KEY_CHECK)
            generation = access.generation
            await asyncio.to_thread(access.refresh)
            if access.generation != generation:
                for port in self._http.values():
                    port.forget_routes()

    def disable_keepalive(self) -> None:
        """The server will stop soon. HTTP clients are told to reconnect, which may bring them to another replica."""
        for port in self._http.values():
            port.closing = True

    async def drain(self, timeout: float) -> None:
        """Let each connection finish what it has begun, and close it."""
        self.disable_keepalive()
        if self._service is not None:
            self._service.stopping.set()
        stopping = None if self._grpcio is None else asyncio.ensure_future(self._grpcio.stop(timeout))
        told: set[Any] = set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._count():
                    for connection in set(self._connections()) - told:
                        told.add(connection)
                        connection.shutdown()
                    await asyncio.sleep(0.005)
        if stopping is not None:
            await stopping

    async def close(self) -> None:
        for task in (*self._chores, *self._arriving):
            task.cancel()
        # Answers that were made in this turn of the loop are written at its end.
        await asyncio.sleep(0)
        for connection in self._connections():
            connection.abort()
        for port in self._http.values():
            port.close()
        if self._grpcio is not None:
            await self._grpcio.stop(0)
        self.gate.threads.shutdown(wait=False, cancel_futures=True)
