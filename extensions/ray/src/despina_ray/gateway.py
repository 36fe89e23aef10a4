"""What the core's frontends ask of an engine, answered by a cluster."""

import asyncio
import copy
import functools
import time
from typing import Any

from despina.plugins.commands import PluginManager
from despina.plugins.endpoints import Endpoint
from despina.plugins.errors import Error, InvalidArgument, Unavailable, Unsupported, quote
from despina.plugins.gateway import (
    Callback,
    ControlCall,
    LocalGateway,
    ModelConfig,
    ModelDescription,
    ModelMetadata,
    ModelReady,
    ModelStatistics,
    RepositoryIndex,
    Request,
    ServerReady,
)
from despina.plugins.metrics import Family, MetricsPage, Page, label_text
from despina.plugins.schema import message_class
from despina_ray.cluster import Cluster
from despina_ray.totals import add_statistics, join_pages

_Question = ModelMetadata | ModelConfig | ModelDescription

_CACHE_SECS = 10.0  # How long metadata and configs are reused. Each `generate` asks for them.
_REPLICAS = Family("despina_ray_replicas", "gauge", "Running replicas of a model that Ray scales")

_NO_SHARED_MEMORY = "shared memory is not available on a Ray cluster, where a model may run on another node"
_NO_TRACE_SETTINGS = "on a Ray cluster, tracing is set by --trace-config alone"


class ClusterGateway(LocalGateway):
    """Routes each request to its model's replicas, and answers control calls for the cluster as a whole."""

    def __init__(
        self, cluster: Cluster, plugins: PluginManager, *, strict_readiness: bool, report_replicas: bool
    ) -> None:
        """Only one frontend is to `report_replicas`, or a sum over all frontends' metrics would count each twice."""
        super().__init__()
        self._cluster = cluster
        self._strict_readiness = strict_readiness
        self._report_replicas = report_replicas
        self._cache: dict[_Question, tuple[float, dict[str, Any]]] = {}
        """Each call's result, after the time at which it expires."""
        self.handle(ServerReady, self._server_ready)
        self.handle(ModelReady, self._model_ready)
        self.handle(ModelMetadata, self._describe)
        self.handle(ModelConfig, self._describe)
        self.handle(ModelDescription, self._describe)
        self.handle(RepositoryIndex, self._index)
        self.handle(ModelStatistics, self._statistics)
        self.handle(MetricsPage, self._metrics)
        for _, endpoint in plugins.specs("despina_endpoints", Endpoint):
            self._handle_unsupported(endpoint)

    def _handle_unsupported(self, endpoint: Endpoint) -> None:
        """Answer for shared memory and tracing. Their calls' types are a plugin's own, so an empty one is made."""
        method = endpoint.grpc
        if method is None or not ("SharedMemory" in method.name or method.name == "TraceSetting"):
            return
        kind = type(method.read(message_class(f"{method.name}Request")()))
        if method.name == "TraceSetting":
            self.handle(kind, functools.partial(_refuse, _NO_TRACE_SETTINGS))
        elif method.name.endswith("Status"):
            self.handle(kind, lambda call: [])
        else:
            self.handle(kind, functools.partial(_refuse, _NO_SHARED_MEMORY))

    def unhandled(self, call: ControlCall[Any]) -> Error:
        return Unsupported(
            f"a Ray cluster does not answer {type(call).__name__} calls. Its models are fixed at its start; "
            "to change them, change the repository and start `despina ray` again"
        )

    def submit(self, request: Request, callback: Callback) -> None:
        if request.shared_memory is not None:
            raise Unsupported(_NO_SHARED_MEMORY)
        if request.sequence_start and self._cluster.stopping:
            raise Unavailable("Server is stopping, and starts no new sequence")
        self._cluster.find(request.model, request.sequence_id).relay.submit(request, callback)

    def cancel(self, request: Request) -> None:
        if (deployment := self._cluster.routes.get(request.model)) is not None:
            deployment.relay.cancel(request)

    def pause(self, request: Request, paused: bool) -> None:
        if (deployment := self._cluster.routes.get(request.model)) is not None:
            deployment.relay.pause(request, paused)

    def _server_ready(self, call: ServerReady) -> bool:
        cluster = self._cluster
        if cluster.unready:
            return False
        return not self._strict_readiness or (not cluster.faults and all(each.ready for each in cluster.deployments))

    async def _model_ready(self, call: ModelReady) -> bool:
        deployment = self._cluster.routes.get(call.model)
        if deployment is None or not deployment.ready:
            return False
        if call.version:
            try:
                await self._describe(ModelMetadata(call.model, call.version))
            except Error:
                return False
        return True

    async def _describe(self, call: _Question) -> dict[str, Any]:
        """An expired result still serves while the model has no replica, since asking would start one."""
        deployment = self._cluster.find(call.model)
        if call not in self._cache or (deployment.state.replicas and self._cache[call][0] < time.monotonic()):
            result = await deployment.ask_one(call, call.model)
            self._cache[call] = time.monotonic() + _CACHE_SECS, result
        return copy.deepcopy(self._cache[call][1])

    async def _index(self, call: RepositoryIndex) -> list[dict[str, str]]:
        cluster = self._cluster
        rows = [{"name": name, "state": "UNAVAILABLE", "reason": why.message} for name, why in cluster.faults.items()]
        reports = await asyncio.gather(*(each.ask_all(RepositoryIndex()) for each in cluster.deployments))
        for deployment, report in zip(cluster.deployments, reports, strict=True):
            listed: list[dict[str, str]] = next(iter(report.values()), [])
            for name in deployment.unit.models:
                if cluster.routes[name] is deployment:
                    rows += [row for row in listed if row["name"] == name] or [deployment.index_row(name)]
        if call.only_ready:
            rows = [row for row in rows if row.get("state") == "READY"]
        return sorted(rows, key=lambda row: row["name"])

    async def _statistics(self, call: ModelStatistics) -> list[dict[str, Any]]:
        model = call.model
        if model and model not in self._cluster.routes:
            raise InvalidArgument(f"requested model {quote(model)} is not available")
        deployments = [each for each in self._cluster.deployments if not model or model in each.unit.models]
        reports = await asyncio.gather(*(each.ask_all(ModelStatistics()) for each in deployments))
        rows = [row for report in reports for rows in report.values() for row in rows if model in ("", row["name"])]
        chosen = [row for row in rows if call.version in ("", row["version"])]
        if rows and not chosen:
            raise InvalidArgument(f"requested model version is not available for model '{model}'")
        return add_statistics(chosen)

    async def _metrics(self, call: MetricsPage) -> bytes:
        if not self._report_replicas:
            return b""
        own, deployments = Page(), self._cluster.deployments
        for deployment in deployments:
            own.sample(_REPLICAS, label_text({"model": deployment.unit.name}), deployment.state.replicas)
        reports = await asyncio.gather(*(each.ask_all(call) for each in deployments))
        pages = {replica: page for report in reports for replica, page in report.items()}
        return own.text() + await asyncio.to_thread(join_pages, pages)


def _refuse(reason: str, call: ControlCall[Any]) -> None:
    raise Unsupported(reason)
