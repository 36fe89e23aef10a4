"""Serves the console's files. They hold no data: the page gets that from /v2, under the visitor's own key."""

import functools
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from despina import Client
from despina.plugins.access import PUBLIC
from despina.plugins.routes import Routes

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types make the browser refuse any string that is about to become markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "media-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    return {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in _STATIC.iterdir() if path.suffix in _TYPES}


def add_home(routes: Routes) -> None:
    @routes.route("GET", "/", PUBLIC)
    async def home(request: Request) -> Response:
        return RedirectResponse("ui/")


def router(client: Client) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("")
    async def redirect() -> Response:
        # Relative, like every address in the page, so that it works under a proxy's prefix.
        return RedirectResponse("ui/")

    @routes.get("/{name:path}")
    async def file(name: str) -> Response:
        if (found := _files().get(name or "index.html")) is None:
            raise HTTPException(404, "Not Found")
        return Response(found[0], headers=_HEADERS, media_type=found[1])

    return routes
