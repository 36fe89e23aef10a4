"""Each model's histogram of latencies, from which the console works out percentiles. Triton's statistics have none."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from despina.plugins.endpoints import Endpoint, HttpRoute
from despina.plugins.gateway import ControlCall

if TYPE_CHECKING:
    from despina.plugins.engine import Engine


@dataclass(frozen=True)
class LatencyHistograms(ControlCall[list[dict[str, Any]]]):
    """Those of every loaded version."""


def endpoint() -> Endpoint:
    description = (
        "For the console: how many of each loaded version's requests succeeded within each of `bounds_ns`, "
        "and then in all."
    )
    route = HttpRoute("GET", ["/ui/api/stats"], description, lambda path, body: LatencyHistograms())
    return Endpoint("LatencyHistograms", "statistics", [route])


def histograms(engine: "Engine") -> list[dict[str, Any]]:
    return [
        {
            "name": model.name,
            "version": model.version,
            "bounds_ns": list(model.statistics.latency.bounds),
            "counts": list(model.statistics.latency.cumulative()),
        }
        for model in engine.registry
    ]
