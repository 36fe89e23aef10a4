"""What the connections of one port share, and the choice of what to do with each head."""

import abc
from collections.abc import Awaitable, Callable

from despina.base.errors import Error
from despina.base.tasks import Tasks
from despina.frontends.access import Denied
from despina.frontends.gate import Gate
from despina.frontends.gateway import explained
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import Head
from despina.frontends.http.replies import Refusal, error_body
from despina.protocol.compression import RAISE_LIMIT
from despina.protocol.plan import MAX_REMEMBERED_SIZE, Buffer, remember

_TEXT = b"Content-Type: text/plain\r\n"


class Port(abc.ABC):
    max_body = 0

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.connections: set[Connection] = set()
        self.heads: dict[bytes, Head] = {}
        """Those that were let in."""
        self.closing = False
        """Whether clients are told not to use a connection again."""
        self.tasks = Tasks()
        self.probes = {"/v2/health/live": _live, "/v2/health/ready": self.answering(_TEXT, self._ready)}

    async def _ready(self) -> tuple[int, bytes]:
        return 200 if await self.gate.gateway.call("ready") else 400, b""

    def judge(self, raw: bytes) -> Head:
        head = Head(raw)
        try:
            self.route(head)
            if head.length > self.max_body:
                raise self.too_large(head.length)
        except Refusal as refusal:
            head.refusal = refusal.with_traceback(None)
        except Error as error:
            head.refusal = Refusal.of(error)
        else:
            # A head with a trace context never comes twice.
            if len(raw) <= MAX_REMEMBERED_SIZE and not head.trace:
                remember(self.heads, raw, head)
        return head

    @abc.abstractmethod
    def route(self, head: Head) -> None:
        """Give the head its action, or raise."""

    def too_large(self, size: int) -> Refusal:
        return Refusal(400, f"Request size of {size} bytes exceeds the maximum of {self.max_body} bytes; {RAISE_LIMIT}")

    def error_body(self, head: Head | None, refusal: Refusal) -> bytes:
        return error_body(refusal.message)

    def answering(
        self, headers: bytes, produce: Callable[[], Awaitable[tuple[int, bytes]]]
    ) -> Callable[[Connection, Head, Buffer], None]:
        """An action that replies with the status and body that `produce` gives."""

        async def answer(connection: Connection) -> None:
            try:
                status, body = await produce()
            except Exception as error:
                connection.refuse(Refusal.of(explained(error)))
            else:
                connection.reply(status, headers, body)

        return lambda connection, head, body: self.tasks.spawn(answer(connection))

    def close(self) -> None:
        self.tasks.cancel()


def _live(connection: Connection, head: Head, body: Buffer) -> None:
    connection.reply(200, _TEXT, b"")


class MetricsPort(Port):
    """It answers probes too, since an orchestrator may be unable to pass the other ports' TLS."""

    def __init__(self, gate: Gate, content_type: str, render: Callable[[], Awaitable[bytes]]) -> None:
        super().__init__(gate)

        async def produce() -> tuple[int, bytes]:
            return 200, await render()

        scrape = self.answering(f"Content-Type: {content_type}\r\n".encode(), produce)
        self._actions = {"/metrics": scrape, "/metrics/": scrape, **self.probes}

    def route(self, head: Head) -> None:
        if head.path not in self._actions:
            raise Refusal(404, "Not Found; this port has /metrics and the health probes")
        if head.method not in ("GET", "HEAD"):
            raise Refusal(405, "Method Not Allowed")
        if head.path not in self.probes:
            try:
                self.gate.access.check_metrics(head.headers)
            except Denied as denied:
                self.gate.refused["http", "access"] += 1
                raise Refusal(401, f"{denied.message}; --allow-anonymous-metrics=true opens the metrics") from None
        head.action, head.counted = self._actions[head.path], False
