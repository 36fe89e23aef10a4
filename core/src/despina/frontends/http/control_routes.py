"""Serves the table of control calls over HTTP."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import Request, Response

from despina.base.control import ControlCall, ServerLive, ServerReady
from despina.frontends.endpoints import Endpoint, HttpRoute
from despina.frontends.http.routing import Routes, read_body
from despina.protocol.json_values import dumps
from despina.protocol.plan import Buffer


def add_routes(routes: Routes, endpoints: Iterable[Endpoint]) -> None:
    # The port answers these two itself. They are here so that the API's description has them.
    @routes.route("GET", "/v2/health/live", "health")
    async def server_live(request: Request) -> Response:
        """200 while the server runs, and 400 once only a restart can help it."""
        return Response(status_code=200 if await routes.call(ServerLive()) else 400)

    @routes.route("GET", "/v2/health/ready", "health")
    async def server_ready(request: Request) -> Response:
        """200 if the server can take requests, else 400."""
        return Response(status_code=200 if await routes.call(ServerReady()) else 400)

    for endpoint in endpoints:
        for route in endpoint.http:
            _add_route(routes, endpoint, route)


def _add_route(routes: Routes, endpoint: Endpoint, route: HttpRoute) -> None:
    def read(path: Mapping[str, str], body: Buffer) -> ControlCall[Any]:
        return route.read(path, None if route.body is None else read_body(body, route.body))

    async def answer(request: Request) -> Response:
        body = b"" if route.body is None else request.state.take_body()
        call = await routes.decode(request, len(body), read, request.path_params, body)
        result = route.write(await routes.call(call))
        return Response(b"" if result is None else dumps(result), headers={"Content-Type": route.content_type})

    answer.__name__, answer.__doc__ = endpoint.name, route.description
    routes.route(route.method, route.paths, endpoint.group, body=route.body)(answer)
