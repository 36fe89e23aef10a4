"""Chooses what to do with each request of an HTTP port, and remembers the choice."""

import abc
import functools

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from despina.base.caching import NotKept
from despina.base.errors import Error
from despina.base.tasks import Tasks
from despina.frontends.http.head import ROUTING_HEADERS, Head, Route, line_splitter, not_http
from despina.frontends.http.replies import Refusal, error_body
from despina.frontends.net.access import Denied
from despina.frontends.net.port import PortContext
from despina.protocol.compression import RAISE_LIMIT

_MAX_ROUTES = 4096
_LONGEST_KEPT = 1024  # Bytes of a first line and its routing headers.


class Router(abc.ABC):
    """What the connections of one port share. They give it each head, and it calls `route` for those that are new."""

    max_body = 0
    routing_headers: tuple[bytes, ...] = ()
    """Further headers that `route` reads, in lower case."""

    def __init__(self, context: PortContext) -> None:
        self.admission = context.admission
        self.connections = context.connections
        self.closing = False
        """Whether clients are told not to use a connection again."""
        self.tasks = Tasks()
        """They are cancelled when the port closes."""
        access = context.admission.access
        self._split = line_splitter((*ROUTING_HEADERS, *self.routing_headers, *access.credentials("http")))
        self._find_route = functools.lru_cache(_MAX_ROUTES)(self._make_route)
        access.on_change.append(self.forget_routes)

    def forget_routes(self) -> None:
        """Call this when `route` would now choose otherwise."""
        self._find_route.cache_clear()

    def check_access(self, group: str, route: Route) -> None:
        """Raise a `Refusal` unless the caller may use this group."""
        try:
            self.admission.access.check("http", group, route.headers)
        except Denied as denied:
            self.admission.refused["http", "access"] += 1
            raise Refusal(401 if denied.reason == "unauthenticated" else 403, denied.message) from None

    def allows(self, group: str, route: Route) -> bool:
        """The same question, for a request that is served either way."""
        try:
            self.admission.access.check("http", group, route.headers)
        except Denied:
            return False
        return True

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

    @abc.abstractmethod
    def route(self, route: Route) -> None:
        """Give the route its action, or raise."""

    def check_long_body(self, head: Head) -> Refusal | None:
        """Judge a body that is chunked, or longer than its route's `max_body`."""
        return self.too_large(head.length) if head.length > self.max_body else None

    def too_large(self, size: int) -> Refusal:
        return Refusal(400, f"Request size of {size} bytes exceeds the maximum of {self.max_body} bytes; {RAISE_LIMIT}")

    def status_of(self, head: Head | None, refusal: Refusal) -> int:
        """For a port whose clients expect other statuses."""
        return refusal.status

    def error_body(self, head: Head | None, refusal: Refusal) -> bytes:
        return error_body(refusal.message)
