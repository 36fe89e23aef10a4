"""`despina ray`: the core's ports in this process, and the models wherever Ray places them."""

import os
from collections.abc import Sequence

from despina.plugins.commands import PluginManager, run_server
from despina.plugins.errors import InvalidArgument
from despina.plugins.frontends import FrontendManager, Logs
from despina.plugins.settings import HostingSettings, Options, RepositorySettings
from despina_ray.flags import USAGE, RayFlags, read_flags
from despina_ray.placement import ClusterPlan, make_plan
from despina_ray.survey import survey


def main(arguments: list[str]) -> int:
    if "--help" in arguments or "-h" in arguments:
        print(USAGE)
        return 0
    flags = read_flags(arguments)
    plan = plan_for(flags)

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # At exit, a thread of Serve's would connect again, or start a cluster. Ray reads this as it is imported.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    # Mistakes in the flags and the configs have been reported by now, without the wait for Ray.
    from despina_ray.applications import Applications, connect
    from despina_ray.cluster import Cluster
    from despina_ray.gateway import ClusterGateway

    def assemble(paths: Sequence[str], options: Options, plugins: PluginManager, logs: Logs) -> FrontendManager:
        cluster = Cluster(Applications(flags.name), plan, paths, flags.replica_options, join=flags.join)
        strict = options[RepositorySettings].strict_readiness
        gateway = ClusterGateway(cluster, plugins, strict_readiness=strict, report_replicas=not flags.join)
        return FrontendManager(options, plugins, logs, cluster, gateway)

    # Ray sets signal handlers as it connects, so it goes first and the server's replace them.
    connect(flags.address)
    return run_server("ray", flags.line, assemble)


def plan_for(flags: RayFlags) -> ClusterPlan:
    """Read the repositories, and divide the models that the flags ask for into units."""
    settings = flags.options[RepositorySettings]
    needs = survey(flags.line.paths, settings, flags.line.plugins, flags.options[HostingSettings].device)
    everything = settings.model_control_mode != "explicit" or settings.load_model == ("*",)
    wanted = list(needs) if everything else settings.load_model
    if not wanted:
        lack = "the repository has no model" if everything else "--model-control-mode=explicit needs --load-model"
        raise InvalidArgument(f"nothing to serve: {lack}, and none can be loaded into a Ray cluster later")
    plan = make_plan(needs, wanted, flags.placement)
    if plan.faults and settings.exit_on_error:
        faults = "; ".join(dict.fromkeys(fault.message for fault in plan.faults.values()))
        raise InvalidArgument(f"{faults} (with --exit-on-error=false the server starts all the same)")
    return plan
