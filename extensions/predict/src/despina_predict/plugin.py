"""Adds the routes. Every `despina` command imports this, so they are imported only when an HTTP port opens."""

from typing import TYPE_CHECKING

from despina.plugins import hookimpl

if TYPE_CHECKING:
    from despina.plugins.routes import Routes


@hookimpl
def despina_api_routes(routes: "Routes") -> None:
    from despina_predict.routes import add_routes

    add_routes(routes)
