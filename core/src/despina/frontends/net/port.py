"""What a port is to the server: how a plugin describes it, and what serves it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import cast

from despina.base.tasks import Signal
from despina.frontends.endpoints import Endpoint
from despina.frontends.net.admission import AdmissionController
from despina.frontends.net.tls import Tls, close_transport


class Connections(set["PortConnection"]):
    """The open connections of a process, on all of its ports."""

    def __init__(self) -> None:
        super().__init__()
        self.changed = Signal()


class PortConnection(asyncio.Protocol):
    """A connection that the server counts, sweeps and drains. An override of a protocol method must call this one."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self._connections.changed.notify()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._connections.changed.notify()

    def sweep(self, now: float) -> None:
        """Called a few times a second, with `time.monotonic()`, to enforce timeouts."""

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
    """The path of a page for people, if it has one. The table of addresses adds it to `PortSpec.url`."""

    def connect(self, crowded: bool) -> PortConnection:
        """A `crowded` connection is past --max-connections, and comes only to a port with `PortSpec.has_probes`."""
        raise NotImplementedError(f"{type(self).__name__} must override connect()")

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
