"""Registers the routes under `/v1`, and the few that lie outside it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from despina.plugins import RoutesSpec, hookimpl
from despina.plugins.gateway import ControlCall

if TYPE_CHECKING:
    from despina.plugins.engine import Engine
    from despina.plugins.routes import Routes
    from despina.plugins.settings import Options


@dataclass(frozen=True)
class SharesMetrics(ControlCall[bool]):
    """Whether the HTTP port may show the metrics. It may not if they are off, or have an address of their own."""


@hookimpl
def despina_configure(engine: "Engine", options: "Options") -> None:
    shares = bool(options.get("allow_metrics", False)) and not options.get("metrics_address", "")
    engine.handle(SharesMetrics, lambda call: shares)


@hookimpl
def despina_routes() -> list[RoutesSpec]:
    return [RoutesSpec("/v1", "despina_openai.routes:router", group="inference", errors="despina_openai.errors:body")]


@hookimpl
def despina_api_routes(routes: "Routes") -> None:
    from despina_openai.operations import add_operations
    from despina_openai.routes import add_second_rerank

    add_second_rerank(routes)
    add_operations(routes)
