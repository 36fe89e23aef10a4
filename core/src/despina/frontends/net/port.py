"""What a port is to the server: how a plugin describes it, and what serves it."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, cast

from despina.base.tasks import Signal
from despina.discovery.manager import PluginManager
from despina.frontends.endpoints import Endpoint
from despina.frontends.net.admission import AdmissionController
from despina.frontends.net.tls import Tls, close_transport


def address_of(transport: asyncio.BaseTransport) -> str:
    """The client's address without its port, or nothing if it has gone."""
    return str((transport.get_extra_info("peername") or ("",))[0])


class Activity(NamedTuple):
    """What a connection is doing."""

    since: float
    """By `time.monotonic()`: when it last finished a request, or began the one that it is sending or waiting for."""
    model: str = ""
    """The model that it waits for. With none it is idle, or the server waits for its client."""
    is_unused: bool = False
    """Whether it has never brought a request."""


class Connections(set["PortConnection"]):
    """The open connections of a process, on all of its ports."""

    def __init__(self) -> None:
        super().__init__()
        self.changed = Signal()
        self.arriving: dict[PortConnection, socket.socket] = {}
        """Those that have been accepted and are not open yet, as during a TLS handshake."""
        self.evicted: set[PortConnection] = set()
        """Those, open or arriving, that are being closed to make room."""

    def forget_arrival(self, connection: "PortConnection") -> None:
        """Its handshake has ended, in any way."""
        if self.arriving.pop(connection, None) is not None:
            self.evicted.discard(connection)
        self.changed.notify()


class PortConnection(asyncio.Protocol):
    """A connection that the server counts, sweeps and drains. An override of a protocol method must call this one."""

    protocol = ""
    """The label of its refusals in the metrics."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self.opened = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self._connections.arriving.pop(self, None)
        self._connections.changed.notify()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._connections.evicted.discard(self)
        self._connections.changed.notify()

    def sweep(self, now: float) -> None:
        """Called a few times a second, with `time.monotonic()`, to enforce timeouts."""

    def unparsed(self) -> int:
        """The bytes that it has read and that no request counts yet. They count against --max-pending-bytes."""
        return 0

    def activity(self) -> Activity:
        """Asked at --max-connections, to choose one that makes room."""
        return Activity(self.opened)

    def evict(self, message: str) -> None:
        """Close at once, to make room. A request that is under way should get `message`, as a 503."""
        self.abort()

    def shutdown(self) -> None:
        """The server is stopping: finish what has begun, and close."""
        close_transport(self.transport)

    def abort(self) -> None:
        """The time to finish is over."""
        self.transport.abort()


class PortServer:
    """Serves one port in one process, on its event loop.

    Override `connect` to be handed each connection. A server that must accept its own overrides `listen` instead, and
    sets `PortSpec.listens_itself`. At shutdown come `disable_keepalive`, `drain` and `close`, in that order.
    """

    page = ""
    """The paths of its pages for people, with spaces between. The table of addresses adds each to `PortSpec.url`."""

    def connect(self, crowded: bool) -> PortConnection:
        """A `crowded` connection is past --max-connections, and comes only to a port with `PortSpec.has_probes`."""
        raise NotImplementedError(f"{type(self).__name__} must override connect()")

    async def prepare(self) -> None:
        """The models have loaded, and no port accepts yet. Raising stops the start. A frontend process skips it."""

    async def listen(self, address: str) -> None:
        """Start to accept at `host:port`, which the server has kept free until now. The models have loaded."""
        raise NotImplementedError(f"{type(self).__name__} must override listen()")

    def disable_keepalive(self) -> None:
        """The server will stop soon, so clients should take their next request elsewhere."""

    async def drain(self, timeout: float) -> None:
        """Finish what has been accepted. The server itself waits for each `PortConnection`."""

    async def close(self) -> None:
        """Release everything. It is called even if the start failed."""


@dataclass(frozen=True)
class PortContext:
    """What the server gives a port."""

    admission: AdmissionController
    """The limits, and with them the `gateway` to the engine and the `access` checks."""
    connections: Connections = field(default_factory=Connections)
    endpoints: Sequence[Endpoint] = ()
    loopback: bool = True
    """Whether the port can be reached only from this machine."""
    tls: Tls | None = None
    """The server applies it to the connections that it hands over."""
    plugins: PluginManager | None = field(default=None, kw_only=True)
    """Those of this process, whose routes an `AliasPort` offers."""


@dataclass(frozen=True)
class PortSpec:
    """A port that a plugin wants opened. It is bound before any model loads, and answers once they have."""

    name: str
    """Its key in `Server.addresses`. Name its settings `NAME_port` and, if it has one, `allow_NAME`."""
    port: int
    serve: Callable[[PortContext], PortServer]
    _: KW_ONLY
    address: str = ""
    """In place of --host."""
    reuse: bool = False
    """Whether several servers may listen on it."""
    title: str = ""
    """What the log calls it in `Started TITLE at ADDRESS`."""
    url: str = "{address}"
    """How the table of addresses shows it."""
    tls_settings: object = None
    """Settings with `NAME_use_ssl`, `NAME_use_ssl_mutual`, `NAME_server_cert`, `NAME_server_key`, `NAME_root_cert`."""
    has_probes: bool = False
    """Whether it answers health probes, and so gets a few connections past --max-connections."""
    any_process: bool = False
    """Whether it needs only a gateway, so that frontend processes may serve it."""
    listens_itself: bool = False
