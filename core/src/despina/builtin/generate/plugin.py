"""Adds the routes. They need FastAPI, so they are imported only when an HTTP port opens."""

from typing import TYPE_CHECKING

from despina.plugins import hookimpl

if TYPE_CHECKING:
    from despina.plugins.routes import Routes


@hookimpl
def despina_api_routes(routes: "Routes") -> None:
    from despina.builtin.generate.routes import add_routes

    add_routes(routes)
