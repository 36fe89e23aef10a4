"""The metrics port. It counts refusals itself, and asks the gateway for the rest, so it needs no engine behind it."""

import collections
import itertools

from despina.plugins.gateway import LocalGateway
from despina.plugins.http import Origins, Port, Refusal, Route
from despina.plugins.metrics import (
    CONTENT_TYPE,
    CountDroppedLogLines,
    CountRefusals,
    Family,
    MetricsPage,
    Page,
    label_text,
)
from despina.plugins.ports import AccessSettings, PortContext

_REFUSED = Family("despina_requests_refused_total", "counter", "Requests turned away before they reached a model")
_DROPPED = Family("despina_log_lines_dropped_total", "counter", "Lines that the log could not write in time")
_REFUSALS = list(itertools.product(("http", "grpc"), ("overload", "access", "connections")))


class MetricsPort(Port):
    """It answers probes too, since an orchestrator may be unable to pass the other ports' TLS."""

    def __init__(self, context: PortContext, settings: AccessSettings) -> None:
        super().__init__(context)
        self._origins = Origins(settings.cors_origin, settings.allowed_host, loopback=context.loopback)
        # They start at 0, because Prometheus would miss a series' first rise.
        self._refused: collections.Counter[tuple[str, str]] = collections.Counter(dict.fromkeys(_REFUSALS, 0))
        gateway = context.admission.gateway
        assert isinstance(gateway, LocalGateway), "this port is not served by frontend processes"
        gateway.handle(CountRefusals, self._count)
        scrape = self.answering(f"Content-Type: {CONTENT_TYPE}\r\n".encode(), self._scrape)
        self._actions = {"/metrics": scrape, "/metrics/": scrape, **self.probes}

    def _count(self, call: CountRefusals) -> None:
        for protocol, reason, count in call.counts:
            self._refused[protocol, reason] += count

    async def _scrape(self) -> tuple[int, bytes]:
        models = await self.admission.gateway.call(MetricsPage())
        page = Page()
        for (protocol, reason), count in sorted(self._refused.items()):
            page.sample(_REFUSED, label_text({"protocol": protocol, "reason": reason}), count)
        page.sample(_DROPPED, "", await self.admission.gateway.call(CountDroppedLogLines()))
        return 200, models + page.text()

    def route(self, route: Route) -> None:
        if route.path not in self._actions:
            raise Refusal(404, "Not Found; this port has /metrics and the health probes")
        if route.method not in ("GET", "HEAD"):
            raise Refusal(405, "Method Not Allowed")
        if route.path not in self.probes:
            self._origins.check_host(route)
            self.check_access("metrics", route)
        route.action, route.counted = self._actions[route.path], False
