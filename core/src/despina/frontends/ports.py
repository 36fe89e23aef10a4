"""One process's share of the connections: it takes them in, times them out, and drains them at shutdown."""

import abc
import asyncio
import contextlib
import importlib
import logging
import socket
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from despina.base.control import CountRefusals, TrimMemory
from despina.base.errors import Error, InvalidArgument, quote
from despina.base.gateway import Gateway
from despina.base.memory import Trimmer, trim_heap
from despina.base.tasks import Tasks, wait_for_any
from despina.discovery.manager import Plugin, PluginManager, blame, survive
from despina.frontends.endpoints import all_endpoints
from despina.frontends.net.access import Access, Authenticator
from despina.frontends.net.admission import OVERLOADED, AdmissionController
from despina.frontends.net.crowding import Evictor, spare_for_probes
from despina.frontends.net.port import Connections, PortConnection, PortContext, PortServer, PortSpec
from despina.frontends.net.tls import limit_stalls, load_tls
from despina.frontends.net.unparsed import UnparsedInput
from despina.frontends.settings import HttpSettings, LimitSettings, SettingGroups

log = logging.getLogger("despina")

_SWEEP = 0.25
_OBJECT_BYTES = 4 << 10  # Roughly what an open request or connection takes, apart from its data.
_API_PORT = "despina.frontends.http.api_port"  # It imports FastAPI, which is slow.

WantedPorts = dict[str, tuple[Plugin, PortSpec]]


def wanted_ports(options: SettingGroups, plugins: PluginManager) -> WantedPorts:
    """The HTTP port and those of the plugins, by name, each with its owner."""
    wanted: WantedPorts = {}
    if options[HttpSettings].allow_http:
        wanted["http"] = Plugin("http", "core"), _http_port(options, plugins)
    for plugin, specs in plugins.collect_by_plugin("despina_ports", options=options):
        with blame(plugin, "despina_ports"):
            for spec in specs:
                if not isinstance(spec, PortSpec):
                    raise TypeError(f"it returned {quote(spec)}, which is not a PortSpec")
                if spec.name in wanted:
                    raise InvalidArgument(f"both {wanted[spec.name][0]} and {plugin} have a port '{spec.name}'")
                wanted[spec.name] = plugin, spec
    return dict(sorted(wanted.items(), key=lambda item: (item[0] != "http", item[0])))


def _http_port(options: SettingGroups, plugins: PluginManager) -> PortSpec:
    def serve(context: PortContext) -> PortServer:
        from despina.frontends.http.api_port import ApiPort

        return ApiPort(context, options, plugins)

    http = options[HttpSettings]
    scheme = "https" if http.http_use_ssl or http.http_use_ssl_mutual else "http"
    return PortSpec(
        "http",
        http.http_port,
        serve,
        address=http.http_address,
        reuse=http.reuse_http_port,
        title="HTTPService",
        url=f"{scheme}://{{address}}",
        tls_settings=http,
        has_probes=True,
        any_process=True,
    )


@dataclass(frozen=True)
class PortsState:
    """What a process needs to serve ports. It is plain data."""

    limits: LimitSettings
    """This process's share."""
    log_access: bool
    loopback: dict[str, bool]
    """The ports that are open, each with whether it listens on loopback."""
    origin: dict[str, Any] = field(default_factory=dict, repr=False)
    """How another process gets the same options and plugins. `server/processes.py` writes and reads it."""
    inherited: dict[str, Any] = field(default_factory=dict, repr=False)
    tls_files: dict[str, bytes] = field(default_factory=dict, repr=False)
    """These two are the keys and certificates in force, so that a new process can start whatever the files hold."""


class Ports:
    """Owns the `PortServer`s and connections of one process. Whoever accepts a connection passes it to `adopt`."""

    def __init__(
        self, gateway: Gateway, options: SettingGroups, plugins: PluginManager, wanted: WantedPorts, state: PortsState
    ) -> None:
        """Reads and checks the keys and certificates."""
        self._state = state
        self._wanted = wanted
        self._plugins = plugins
        self._endpoints = all_endpoints(plugins)
        self._loop = asyncio.get_running_loop()
        access = Access()
        access.load(plugins, options, state.inherited)
        self._admission = AdmissionController(gateway, access, state.limits, log_access=state.log_access)
        self._tls = {
            name: load_tls(name, spec.tls_settings, state.tls_files)
            for name, (_, spec) in wanted.items()
            if spec.tls_settings is not None
        }
        self._servers: dict[str, PortServer] = {}
        self._connections = Connections()
        self._evictor = Evictor(self._connections)
        self._unparsed = UnparsedInput(self._admission)
        self._spare = spare_for_probes()
        self._trimmer = Trimmer()
        self._arriving = Tasks()
        self._background = Tasks()
        self._background.spawn(self._sweep())
        for plugin, authenticator in access.authenticators:
            self._background.spawn(_run_authenticator(plugin, authenticator))

    @property
    def pages(self) -> dict[str, str]:
        """The `PortServer.page` of each port that this process serves."""
        return {name: server.page for name, server in self._servers.items()}

    def snapshot(self) -> PortsState:
        """The state for a frontend process that starts now."""
        files = {path: content for tls in self._tls.values() if tls for path, content in tls.contents.items()}
        return replace(self._state, inherited=self._admission.access.snapshot(), tls_files=files)

    async def serve(self, names: Collection[str]) -> None:
        """Get ready for the connections of these ports."""
        if "http" in names:
            await asyncio.to_thread(importlib.import_module, _API_PORT)
        for name in names:
            if name not in self._wanted:
                raise Error(f"the plugin that has the port '{name}' could not be loaded in this process")
            plugin, spec = self._wanted[name]
            loopback, tls = self._state.loopback[name], self._tls.get(name)
            context = PortContext(
                self._admission, self._connections, self._endpoints, loopback, tls, plugins=self._plugins
            )
            with blame(plugin, "despina_ports"):
                server = spec.serve(context)
                if not isinstance(server, PortServer):
                    raise TypeError(f"the port '{name}' is served by {quote(server)}, which is not a PortServer")
            self._servers[name] = server

    async def prepare(self) -> None:
        """The models have loaded."""
        for name, server in self._servers.items():
            with blame(self._wanted[name][0], "despina_ports"):
                await server.prepare()

    async def listen(self, name: str, address: str) -> None:
        """Start a port that accepts its own connections."""
        with blame(self._wanted[name][0], "despina_ports"):
            await self._servers[name].listen(address)

    def _count(self) -> int:
        return len(self._connections.arriving) + len(self._connections)

    def adopt(self, name: str, accepted: socket.socket) -> bool:
        """Returns whether another connection was closed to make room for it."""
        plugin, spec = self._wanted[name]
        connections, limit = self._connections, self._state.limits.max_connections
        full = self._count() - len(connections.evicted) >= limit
        evicted = full and self._evictor.evict(OVERLOADED.format("connections"))
        crowded = full and not evicted
        refused = crowded and (not spec.has_probes or self._count() >= limit + self._spare)
        if evicted or refused:
            self._admission.refused[name, "connections"] += 1
        if refused:
            accepted.close()
            return False
        try:
            with blame(plugin, "despina_ports"):
                connection = self._servers[name].connect(crowded)
        except Error:
            accepted.close()  # The plugin's fault has been logged.
            return evicted
        connections.arriving[connection] = accepted
        task = self._arriving.spawn(self._connect(name, accepted, connection))
        task.add_done_callback(lambda _: connections.forget_arrival(connection))
        return evicted

    async def _connect(self, name: str, accepted: socket.socket, connection: PortConnection) -> None:
        limits = self._state.limits
        options: dict[str, Any] = {}
        if (tls := self._tls.get(name)) is not None:
            options = {"ssl": tls.context, "ssl_handshake_timeout": limits.read_timeout_secs or 1e9}
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls is not None:
                limit_stalls(accepted, limits.write_timeout_secs)
            await self._loop.connect_accepted_socket(lambda: connection, accepted, **options)
        except OSError:
            accepted.close()  # The client left or failed the handshake.

    async def _sweep(self) -> None:
        admission = self._admission
        while True:
            await asyncio.sleep(_SWEEP)
            now = time.monotonic()
            for connection in self._connections.evicted & self._connections:
                connection.abort()  # Its client has not taken its last words.
            for count, connection in enumerate(list(self._connections), 1):
                try:
                    connection.sweep(now)
                    self._unparsed.count(connection)
                except Exception:
                    # One port's bug must not end the timeouts of all.
                    log.exception("the timeouts of a %s failed", type(connection).__qualname__)
                    connection.abort()
                if count % 256 == 0:
                    await asyncio.sleep(0)
            self._unparsed.release_finished()
            admission.sweep(time.monotonic())
            self._evictor.forget()
            self._trim_after_burst()
            if admission.refused:
                admission.gateway.notify(CountRefusals([(*key, count) for key, count in admission.refused.items()]))
                admission.refused.clear()

    def _trim_after_burst(self) -> None:
        admission = self._admission
        objects = (len(admission.admitted) + len(self._connections)) * _OBJECT_BYTES
        peak, admission.peak = max(admission.peak, admission.bytes), 0
        if self._trimmer.burst_has_ended(peak + objects):
            self._background.spawn(asyncio.to_thread(trim_heap))
            if self._state.origin:
                # This is a frontend process, and the engine's has held the same requests.
                admission.gateway.notify(TrimMemory())

    def disable_keepalive(self) -> None:
        """The server will stop soon. Clients are told to reconnect, which may bring them to another replica."""
        for server in self._servers.values():
            server.disable_keepalive()

    async def drain(self, timeout: float) -> None:
        """Let each connection finish what it has begun, and close it."""
        self.disable_keepalive()
        await asyncio.gather(
            *(each.drain(timeout) for each in self._servers.values()), self._drain_connections(timeout)
        )

    async def _drain_connections(self, timeout: float) -> None:
        told: set[PortConnection] = set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._count():
                    for connection in self._connections - told:
                        told.add(connection)
                        connection.shutdown()
                    if self._count():
                        await wait_for_any([self._connections.changed])

    async def close(self) -> None:
        self._background.cancel()
        self._arriving.cancel()
        # Answers that were made in this turn of the loop are written at its end.
        await asyncio.sleep(0)
        for connection in list(self._connections):
            connection.abort()
        await asyncio.gather(*(server.close() for server in self._servers.values()))


async def _run_authenticator(plugin: Plugin, authenticator: Authenticator) -> None:
    with survive(plugin, "despina_authenticator"):
        await authenticator.run()


class FrontendPool(abc.ABC):
    """Serves ports in other processes. The `FrontendManager` accepts their connections, and passes each to `adopt`."""

    pages: Mapping[str, str] = {}
    """The `Ports.pages` of its processes, once it has started."""

    @abc.abstractmethod
    async def start(self) -> None:
        """Get ready to serve, or raise. The models are loading meanwhile."""

    @abc.abstractmethod
    def adopt(self, port: str, accepted: socket.socket) -> None:
        """Take over a new connection to the port of that name."""

    @abc.abstractmethod
    def disable_keepalive(self) -> None:
        """The server will stop soon. This and the next two are to reach the `Ports` of each process."""

    @abc.abstractmethod
    async def drain(self, timeout: float) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None: ...
