"""Registers the routes under `/v1`."""

from despina.plugins import RoutesSpec, hookimpl


@hookimpl
def despina_routes() -> list[RoutesSpec]:
    return [RoutesSpec("/v1", "despina_openai.routes:router", group="inference", errors="despina_openai.errors:body")]
