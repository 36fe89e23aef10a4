"""Adds the routes. They need FastAPI, so they are imported only when an HTTP port opens."""

from typing import TYPE_CHECKING

from despina.builtin.generate.orca import KvCacheLoad, kv_cache_load
from despina.plugins import hookimpl
from despina.plugins.engine import Engine

if TYPE_CHECKING:
    from despina.plugins.routes import Routes


@hookimpl
def despina_configure(engine: Engine) -> None:
    engine.handle(KvCacheLoad, lambda call: kv_cache_load(engine, call.model))


@hookimpl
def despina_api_routes(routes: "Routes") -> None:
    from despina.builtin.generate.routes import add_routes

    add_routes(routes)
