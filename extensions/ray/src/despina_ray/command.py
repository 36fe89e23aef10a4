"""`despina ray`: the core's ports in this process, and the models wherever Ray places them."""

import os
from collections.abc import Sequence

from despina.base.errors import InvalidArgument
from despina.cli.serve import run
from despina.server.frontends import FrontendManager
from despina.server.logs import Logs
from despina.server.options import Options
from despina_ray.flags import USAGE, Flags, read_flags
from despina_ray.placement import Plan, make_plan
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
    from despina_ray.applications import connect
    from despina_ray.frontend import ClusterFrontage

    def assemble(paths: Sequence[str], options: Options, logs: Logs) -> FrontendManager:
        return ClusterFrontage(flags, plan, logs)

    # Before the server takes the signals, since Ray sets handlers too.
    connect(flags.address)
    return run("ray", flags.line, assemble)


def plan_for(flags: Flags) -> Plan:
    settings = flags.options.repository
    needs = survey(flags.line.paths, settings, flags.options.hosting.device)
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
