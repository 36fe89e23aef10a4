"""Runs each unit as a Ray Serve application. Every function here blocks."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import ray
from ray import serve
from ray.exceptions import RaySystemError
from ray.serve.handle import DeploymentHandle
from ray.util.placement_group import placement_group

from despina.plugins.errors import Code, Error, InvalidArgument, Unavailable
from despina_ray.placement import Unit
from despina_ray.replica import FAULT_MARK, Replica

_DEPLOYMENT = "Replica"
# Requests wait in a replica's own scheduler, where they are batched and ranked, and can time out.
_MAX_ONGOING = 16384
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class ApplicationState(NamedTuple):
    """An application, as Serve's controller last saw it."""

    replicas: int = 0
    running: bool = False
    """Whether Serve has started all the replicas that it wants."""
    fault: str = ""
    """Why it has failed, or is going away."""
    note: str = ""
    """Serve's latest message, such as what a replica is waiting for."""


def connect(address: str) -> None:
    """Join a running cluster. Starting one, which opens many ports, is left to `ray start`."""
    if "://" in address or address == "local":
        raise InvalidArgument(f"--ray-address is '{address}' but takes HOST:PORT or auto; run this on a cluster's node")
    try:
        ray.init(address, namespace="despina", logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise Unavailable(
            f"cannot join a Ray cluster at '{address}'; start one with `ray start --head --disable-usage-stats`, "
            f"or give --ray-address ({error})"
        ) from None


@dataclasses.dataclass(frozen=True)
class Applications:
    """The Serve applications under one `--ray-name`. `Cluster` calls it, in threads."""

    name: str

    def name_of(self, unit: Unit) -> str:
        return f"{self.name}.{quote(unit.name, safe='')}"

    def claim(self) -> None:
        """Become the name's owner. A named placement group is a lock that Ray releases however this process ends."""
        try:
            placement_group([{"memory": 1}], name=f"{self.name}.owner")
        except RaySystemError:
            raise Error(
                f"another `despina ray` serves '{self.name}' on this cluster; "
                "add --join to share its models, or choose another --ray-name",
                Code.ALREADY_EXISTS,
            ) from None

    def deploy(self, units: Sequence[Unit], paths: Sequence[str], options: Mapping[str, Any]) -> None:
        """Returns before the replicas have started. Applications that a killed command left are replaced."""
        serve.start(proxy_location="Disabled")
        names = {self.name_of(unit): unit for unit in units}
        self.remove(self.states().keys() - names)
        targets = [
            serve.RunTarget(_deployment(unit).bind(paths, unit.models, options), name=name, route_prefix=None)
            for name, unit in names.items()
        ]
        if targets:
            serve.run_many(targets, wait_for_ingress_deployment_creation=True, wait_for_applications_running=False)

    def handle(self, unit: Unit) -> DeploymentHandle[Any]:
        return serve.get_deployment_handle(_DEPLOYMENT, self.name_of(unit))

    def states(self) -> dict[str, ApplicationState]:
        applications = serve.status().applications.items()
        return {name: _state(status) for name, status in applications if name.startswith(f"{self.name}.")}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            serve.delete(name, _blocking=False)


def _deployment(unit: Unit) -> Any:
    placement = unit.placement
    resources: dict[str, Any] = {"num_cpus": placement.cpus, "num_gpus": placement.gpus}
    if placement.memory_mb:
        resources["memory"] = placement.memory_mb << 20
    if placement.accelerator:
        resources["accelerator_type"] = placement.accelerator
    # Serve averages load over this window. A much longer one than the scaling delay would delay scaling further.
    window = min(max(placement.upscale_delay_secs, 2.0), 30.0)
    decorate: Any = serve.deployment(
        name=_DEPLOYMENT,
        ray_actor_options=resources,
        autoscaling_config={
            "min_replicas": placement.min_replicas,
            # Even a model that may scale to zero starts once, so that its faults show.
            "initial_replicas": max(placement.min_replicas, 1),
            "max_replicas": placement.max_replicas,
            "target_ongoing_requests": placement.target_requests,
            "upscale_delay_s": placement.upscale_delay_secs,
            "downscale_delay_s": placement.downscale_delay_secs,
            "look_back_period_s": window,
            "metrics_interval_s": window / 4,
        },
        max_ongoing_requests=_MAX_ONGOING,
        max_constructor_retry_count=2,  # The first attempt may have gone to a node that was dying.
        graceful_shutdown_timeout_s=placement.drain_secs,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    return decorate(Replica)


def _state(status: Any) -> ApplicationState:
    deployment = status.deployments.get(_DEPLOYMENT)
    replicas = 0 if deployment is None else deployment.replica_states.get("RUNNING", 0)
    note = _COLOURS.sub("", (deployment and deployment.message) or status.message).strip()
    if FAULT_MARK in note:
        note = note.rpartition(FAULT_MARK)[2]
    fault = ""
    if status.status in ("DEPLOY_FAILED", "UNHEALTHY", "DELETING"):
        fault = note or f"its application is {status.status.lower()}"
    return ApplicationState(replicas, status.status == "RUNNING", fault, note)
