"""A TCP port that answers each connection with `up` or `down`, with --status-port."""

import asyncio
from dataclasses import dataclass

from despina.plugins import hookimpl
from despina.plugins.access import Denied
from despina.plugins.errors import Error
from despina.plugins.gateway import ServerReady
from despina.plugins.ports import PortConnection, PortContext, PortServer, PortSpec
from despina.plugins.settings import Options, setting


@dataclass(frozen=True)
class StatusSettings:
    """Status port"""

    status_port: int = setting(-1, "its number; 0 picks a free one, and -1 opens none", least=-1, most=65535)


@hookimpl
def despina_settings() -> list[type]:
    return [StatusSettings]


@hookimpl
def despina_ports(options: Options) -> list[PortSpec]:
    number = options[StatusSettings].status_port
    if number < 0:
        return []
    # It needs only the gateway, so frontend processes may serve it.
    return [PortSpec("status", number, StatusPort, any_process=True)]


class StatusPort(PortServer):
    def __init__(self, context: PortContext) -> None:
        self._context = context

    def connect(self, crowded: bool) -> PortConnection:
        return StatusConnection(self._context)


class StatusConnection(PortConnection):
    def __init__(self, context: PortContext) -> None:
        super().__init__(context.connections)
        self._admission = context.admission

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._answering = asyncio.create_task(self._answer())

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._answering.cancel()

    def eof_received(self) -> bool:
        return True  # A client such as nc may close its half before it has read the answer.

    async def _answer(self) -> None:
        try:
            # A port checks access itself. This one is open to whoever may probe over HTTP with no credentials.
            self._admission.access.check("http", "health", {})
            word = b"up\n" if await self._admission.gateway.call(ServerReady()) else b"down\n"
        except Denied:
            word = b"denied\n"
        except Error:
            word = b"down\n"
        if not self.transport.is_closing():
            self.transport.write(word)
            self.transport.close()
