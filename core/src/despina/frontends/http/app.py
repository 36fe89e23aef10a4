"""The FastAPI application, which has every route."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Match, Route

from despina.base.errors import Error, explained
from despina.base.version import __version__
from despina.discovery.manager import PluginManager
from despina.frontends.endpoints import PUBLIC, Endpoint
from despina.frontends.http import control_routes, inference_routes
from despina.frontends.http.extensions import Extension, refusal_body
from despina.frontends.http.replies import ADVICE, Refusal
from despina.frontends.http.router import Router
from despina.frontends.http.routing import Routes


def build_app(
    port: Router, endpoints: Sequence[Endpoint], extensions: Sequence[Extension], plugins: PluginManager
) -> tuple[FastAPI, Routes]:
    app = FastAPI(
        title="Despina",
        version=__version__,
        description="The KServe v2 inference protocol, with Triton's extensions.",
        # FastAPI's own pages load their scripts from another host.
        docs_url=None,
        openapi_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    routes = Routes(app, port, [extension.spec.prefix for extension in extensions])
    inference_routes.add_routes(routes)
    control_routes.add_routes(routes, endpoints)
    for method in ("GET", "HEAD"):
        routes.route(method, "/openapi.json", PUBLIC)(routes.openapi)
    plugins.collect_by_plugin("despina_api_routes", routes=routes)
    # The port guards these by their prefix, so that a mounted application is guarded too.
    for extension in extensions:
        app.include_router(extension.router, prefix=extension.spec.prefix, tags=[extension.spec.group])

    async def answer(request: Request, exception: Exception) -> Response:
        headers: dict[str, str] = {}
        if isinstance(exception, HTTPException):
            refusal, headers = Refusal(exception.status_code, str(exception.detail)), dict(exception.headers or {})
            if refusal.status == 404 and "endpoint" not in request.scope:
                refusal.message += plugins.absent()
            # Starlette names the methods of one route, and a path may have several.
            if refusal.status == 405 and (methods := _methods_of(app, request)):
                headers["Allow"] = ", ".join(methods)
        else:
            refusal = exception if isinstance(exception, Refusal) else Refusal.of(explained(exception))
        headers |= ADVICE.get(refusal.status, {})
        body = refusal_body(extensions, request.state.head.route.path, refusal)
        return Response(body, port.status_of(request.state.head, refusal), headers, "application/json")

    for kind in (Error, Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, answer)
    return app, routes


def _methods_of(app: FastAPI, request: Request) -> list[str]:
    routes = [it for it in app.routes if isinstance(it, Route) and it.matches(request.scope)[0] is Match.PARTIAL]
    return sorted({method for route in routes for method in route.methods or ()})
