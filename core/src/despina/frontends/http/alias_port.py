"""The base of a port that offers some of the HTTP port's routes under other paths, as a cloud platform demands."""

import re
from collections.abc import Awaitable, Callable

from despina.base.control import RepositoryIndex
from despina.base.errors import explained, quote
from despina.frontends.http.api_port import ApiPort
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import Head, Route
from despina.frontends.http.replies import JSON, Refusal, error_body
from despina.frontends.net.port import PortContext
from despina.frontends.settings import SettingGroups
from despina.protocol.plan import Buffer


class AliasPort(ApiPort):
    """A subclass writes `route`, which ends in `forward` or `handle`. Both apply keys, limits and the web's origins."""

    def __init__(self, context: PortContext, options: SettingGroups, binary_type: bytes) -> None:
        """Platforms drop headers that they do not know, `Inference-Header-Content-Length` among them. So here
        `Content-Type: BINARY_TYPE;json-header-size=N` may stand for it."""
        assert context.plugins is not None
        super().__init__(context, options, context.plugins)
        self.page = ""
        pattern = rb"\ncontent-type:[ \t]*" + re.escape(binary_type) + rb"[ \t]*;[ \t]*json-header-size=([^\r;]*)"
        self._find_header_size = re.compile(pattern, re.IGNORECASE).search

    def forward(self, route: Route, method: str, path: str) -> None:
        """Serve the request as the HTTP port would serve this one. The answer is never compressed."""
        route.method, route.path = method, path
        super().route(route)
        route.coding = ""

    def handle(
        self, route: Route, group: str, answer: Callable[[Head, Buffer], Awaitable[bytes]], headers: bytes = JSON
    ) -> None:
        """Serve the request with a function that returns the body, or raises an `Error` or a `Refusal`."""
        self._check_caller(route)
        self._origins.check_host(route)
        self.check_access(group, route)

        async def run(connection: Connection, head: Head, body: Buffer) -> None:
            try:
                content = await answer(head, body)
            except Exception as error:
                connection.refuse(error if isinstance(error, Refusal) else Refusal.of(explained(error)))
            else:
                connection.reply(200, headers, content)

        def action(connection: Connection, head: Head, body: Buffer) -> None:
            self.tasks.spawn(run(connection, head, body))

        route.action = action

    async def ready_models(self) -> list[str]:
        """The names of the models that can take requests."""
        return sorted({row["name"] for row in await self.admission.gateway.call(RepositoryIndex(only_ready=True))})

    def error_body(self, head: Head | None, refusal: Refusal) -> bytes:
        """A platform's path may begin as an extension's does, whose errors have a form of their own."""
        return error_body(refusal.message)

    def parse_and_route(self, raw: bytes) -> Head:
        head = super().parse_and_route(raw)
        if head.route.takes_tensors and (found := self._find_header_size(raw)):
            size = found[1].strip()
            if size.isdigit() and len(size) < 19:
                head.header_size = int(size)
            elif head.refusal is None:
                shown = quote(size.decode("latin-1"))
                head.refusal = Refusal(400, f"Unable to parse inference header size: {shown} is not a length")
        return head
