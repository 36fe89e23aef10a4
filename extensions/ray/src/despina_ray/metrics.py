"""The metrics port: every replica's series, and the frontend's own."""

import asyncio
import collections

from despina.builtin.metrics.port import _REFUSALS, _REFUSED
from despina.protocol.prometheus import Family, Page, label_text
from despina_ray.cluster import Cluster
from despina_ray.totals import join_pages

_REPLICAS = Family("despina_ray_replicas", "gauge", "Running replicas of a model that Ray scales")


class ClusterMetrics:
    def __init__(self, cluster: Cluster, *, with_replicas: bool) -> None:
        self.refused: collections.Counter[tuple[str, str]] = collections.Counter(dict.fromkeys(_REFUSALS, 0))
        self._cluster = cluster
        self._with_replicas = with_replicas

    async def render(self) -> bytes:
        page = Page()
        for (protocol, reason), count in sorted(self.refused.items()):
            page.sample(_REFUSED, label_text({"protocol": protocol, "reason": reason}), count)
        services = self._cluster.services if self._with_replicas else []
        for service in services:
            page.sample(_REPLICAS, label_text({"model": service.unit.name}), service.state.replicas)
        reports = await asyncio.gather(*(service.reports("metrics") for service in services))
        pages = {replica: text for report in reports for replica, text in report.items()}
        return page.text() + await asyncio.to_thread(join_pages, pages, _REFUSED.name.encode())
