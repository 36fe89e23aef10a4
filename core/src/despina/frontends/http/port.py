"""What the connections of one port share, and the choice of what to do with each request."""

import abc
import functools
from collections.abc import Awaitable, Callable

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from despina.base.caching import NotKept
from despina.base.control import ServerReady
from despina.base.errors import Error, explained
from despina.base.tasks import Tasks
from despina.frontends.access import Denied
from despina.frontends.gate import AdmissionController
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import ROUTING_HEADERS, Head, Route, line_splitter, not_http
from despina.frontends.http.origins import Origins
from despina.frontends.http.replies import Refusal, error_body
from despina.protocol.compression import RAISE_LIMIT
from despina.protocol.plan import Buffer

_TEXT = b"Content-Type: text/plain\r\n"
_MAX_ROUTES = 4096
_LONGEST_KEPT = 1024  # Bytes of a first line and its routing headers.


class Port(abc.ABC):
    max_body = 0

    def __init__(self, gate: AdmissionController) -> None:
        self.gate = gate
        self.connections: set[Connection] = set()
        self.closing = False
        """Whether clients are told not to use a connection again."""
        self.tasks = Tasks()
        self.probes = {"/v2/health/live": _live, "/v2/health/ready": self.answering(_TEXT, self._ready)}
        self._split = line_splitter((*ROUTING_HEADERS, *gate.access.credentials("http")))
        self._find_route = functools.lru_cache(_MAX_ROUTES)(self._make_route)

    async def _ready(self) -> tuple[int, bytes]:
        return 200 if await self.gate.gateway.call(ServerReady()) else 400, b""

    def parse_and_route(self, raw: bytes) -> Head:
        """Raise if the head is so faulty that the request's end cannot be found. `raw` ends with the empty line."""
        try:
            HttpRequestParser(None).feed_data(raw)
        except HttpParserUpgrade:
            pass
        except HttpParserError as error:
            raise not_http(error) from None
        parts = self._split(raw)
        try:
            route = self._find_route(parts[0].partition(b"\n")[0], *parts[1::3])
        except NotKept as outcome:
            route = outcome.result
        head = Head(raw, parts, route)
        if head.refusal is None and not 0 <= head.length <= route.max_body:
            head.refusal = self.check_long_body(head)
        return head

    def _make_route(self, first_line: bytes, *keys: bytes) -> Route:
        route = Route(first_line, keys)
        route.max_body = self.max_body
        try:
            self.route(route)
        except Refusal as refusal:
            route.refusal = refusal.with_traceback(None)
        except Error as error:
            route.refusal = Refusal.of(error)
        # Each refusal is counted, and a caller without a key should not push out the routes of others.
        if route.refusal is not None or route.is_anonymous or len(first_line) + sum(map(len, keys)) > _LONGEST_KEPT:
            raise NotKept(route)
        return route

    def forget_routes(self) -> None:
        """The keys have changed, so access must be checked again."""
        self._find_route.cache_clear()

    @abc.abstractmethod
    def route(self, route: Route) -> None:
        """Give the route its action, or raise."""

    def check_long_body(self, head: Head) -> Refusal | None:
        """Judge a body that is chunked, or longer than its route's `max_body`."""
        return self.too_large(head.length) if head.length > self.max_body else None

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

        def action(connection: Connection, head: Head, body: Buffer) -> None:
            self.tasks.spawn(answer(connection))

        return action

    def close(self) -> None:
        self.tasks.cancel()


def _live(connection: Connection, head: Head, body: Buffer) -> None:
    connection.reply(200, _TEXT, b"")


class MetricsPort(Port):
    """It answers probes too, since an orchestrator may be unable to pass the other ports' TLS."""

    def __init__(
        self, gate: AdmissionController, origins: Origins, content_type: str, render: Callable[[], Awaitable[bytes]]
    ) -> None:
        super().__init__(gate)
        self._origins = origins

        async def produce() -> tuple[int, bytes]:
            return 200, await render()

        scrape = self.answering(f"Content-Type: {content_type}\r\n".encode(), produce)
        self._actions = {"/metrics": scrape, "/metrics/": scrape, **self.probes}

    def route(self, route: Route) -> None:
        if route.path not in self._actions:
            raise Refusal(404, "Not Found; this port has /metrics and the health probes")
        if route.method not in ("GET", "HEAD"):
            raise Refusal(405, "Method Not Allowed")
        if route.path not in self.probes:
            self._origins.check_host(route)
            try:
                self.gate.access.check_metrics(route.headers)
            except Denied as denied:
                self.gate.refused["http", "access"] += 1
                raise Refusal(401, f"{denied.message}; --allow-anonymous-metrics=true opens the metrics") from None
        route.action, route.counted = self._actions[route.path], False
