"""Wires a cluster to its ports."""

from typing import Any

from despina.server.frontends import FrontendManager
from despina.server.logs import Logs
from despina_ray.applications import Applications
from despina_ray.cluster import Cluster
from despina_ray.flags import Flags
from despina_ray.gateway import ClusterGateway
from despina_ray.metrics import ClusterMetrics
from despina_ray.placement import Plan


class ClusterFrontage(FrontendManager):
    def __init__(self, flags: Flags, plan: Plan, logs: Logs) -> None:
        options = flags.options
        cluster = Cluster(
            Applications(flags.name),
            plan,
            flags.line.paths,
            flags.replica_options,
            join=flags.join,
        )
        methods: dict[str, Any] = {"log_settings": logs.settings, "refused": self._count_refusals}
        gateway = ClusterGateway(cluster, options.repository.strict_readiness, methods)
        # Only one frontend reports the replicas, or a sum over all frontends would count each several times.
        super().__init__(options, cluster, gateway, ClusterMetrics(cluster, with_replicas=not flags.join))
