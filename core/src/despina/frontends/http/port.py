"""The base of the ports that speak HTTP/1.1."""

from collections.abc import Awaitable, Callable

from despina.base.control import ServerLive, ServerReady
from despina.base.errors import explained
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import Head
from despina.frontends.http.replies import Refusal
from despina.frontends.http.router import Router
from despina.frontends.net.port import PortContext, PortServer
from despina.protocol.plan import Buffer

_TEXT = b"Content-Type: text/plain\r\n"


Action = Callable[[Connection, Head, Buffer], None]
"""Takes a request that has been read and admitted. It must not raise, and must answer exactly once, now or later."""


class Port(Router, PortServer):
    """An HTTP/1.1 port. A subclass writes `route`, and may use the actions in `probes`."""

    def __init__(self, context: PortContext) -> None:
        super().__init__(context)
        self.probes = {
            "/v2/health/live": self.answering(_TEXT, self._live),
            "/v2/health/ready": self.answering(_TEXT, self._ready),
        }

    def connect(self, crowded: bool) -> Connection:
        return Connection(self, crowded=crowded)

    def disable_keepalive(self) -> None:
        self.closing = True

    async def _live(self) -> tuple[int, bytes]:
        return 200 if await self.admission.gateway.call(ServerLive()) else 400, b""

    async def _ready(self) -> tuple[int, bytes]:
        return 200 if await self.admission.gateway.call(ServerReady()) else 400, b""

    def answering(self, headers: bytes, produce: Callable[[], Awaitable[tuple[int, bytes]]]) -> Action:
        """An action that replies with the status and body that `produce` gives."""

        async def answer(connection: Connection) -> None:
            try:
                status, body = await produce()
            except Exception as error:
                connection.refuse(Refusal.of(explained(error)))
            else:
                connection.reply(status, headers, body)

        def action(connection: Connection, head: Head, body: Buffer) -> None:
            self.tasks.spawn(answer(connection))

        return action

    async def close(self) -> None:
        self.tasks.cancel()
