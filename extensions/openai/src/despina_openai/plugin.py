"""Registers the routes under `/v1`, and `/v2/rerank`."""

from typing import TYPE_CHECKING

from despina.plugins import RoutesSpec, hookimpl

if TYPE_CHECKING:
    from despina.plugins.routes import Routes


@hookimpl
def despina_routes() -> list[RoutesSpec]:
    return [RoutesSpec("/v1", "despina_openai.routes:router", group="inference", errors="despina_openai.errors:body")]


@hookimpl
def despina_api_routes(routes: "Routes") -> None:
    from despina_openai.routes import add_second_rerank

    add_second_rerank(routes)
