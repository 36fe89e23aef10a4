"""The models on a Ray cluster, in place of an engine: starts them, follows their state, and stops them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ray.serve.exceptions import RayServeException

from despina.plugins.commands import table
from despina.plugins.errors import Error, NotFound, Unavailable, error_for, quote, suggest
from despina.plugins.gateway import ControlCall
from despina.plugins.tasks import Signal, Tasks
from despina_ray.applications import Applications, ApplicationState
from despina_ray.placement import ClusterPlan, Unit
from despina_ray.relay import Relay, call_error

log = logging.getLogger("despina")

R = TypeVar("R")

_POLL_SECS = 1.0  # Serve has no way to announce a change of state.
_REPORT_TIMEOUT = 8.0  # Prometheus waits for 10 s by default.
_ABSENT = ApplicationState(fault="its application is not on the cluster")


class Deployment:
    """One unit's replicas, as a frontend sees them: their last known state, and the ways to call them."""

    def __init__(self, unit: Unit, handle: Any, activity: Signal) -> None:
        self.unit = unit
        self.state = ApplicationState()
        self.relay = Relay(handle, activity)
        self._handle = handle

    @property
    def ready(self) -> bool:
        """A unit that has scaled to zero is ready, since its next request starts it again."""
        return self.state.replicas > 0 or not (self.unit.placement.min_replicas or self.state.fault)

    def index_row(self, model: str) -> dict[str, str]:
        """The repository index's row for a model that no replica has listed."""
        row = {"name": model, "state": "READY" if self.ready else "UNAVAILABLE"}
        if self.state.fault or not self.state.replicas:
            row["reason"] = self.state.fault or "it has no replica now"
        return row

    async def ask_one(self, call: ControlCall[R], model: str) -> R:
        """Make a control call about a model in any one replica, which is started if there is none."""
        result: R
        try:
            result, failure = await self._handle.call.remote(call)
        except Exception as error:
            raise call_error(model, error) from None
        if failure is not None:
            raise error_for(*failure)
        return result

    async def ask_all(self, call: ControlCall[R]) -> dict[str, R]:
        """A control call's result by replica, from those that answer in time. This starts none."""
        results: list[Any] = []
        if self.state.replicas:
            try:
                asked = self._handle.broadcast("report", call)
                # The async form gives up on all replicas if one of them is slow.
                results = await asyncio.to_thread(asked.results, timeout_s=_REPORT_TIMEOUT, return_exceptions=True)
            except (RayServeException, TimeoutError) as error:
                log.warning("no replica of model '%s' answered %s: %r", self.unit.name, type(call).__name__, error)
        return dict(result for result in results if not isinstance(result, BaseException))


class Cluster:
    """Owns a frontend's `Deployment`s and, unless it has joined another's, their applications on Ray.

    The core's `FrontendManager` starts and stops it as it would an engine, and `ClusterGateway` routes by it.
    """

    def __init__(
        self,
        applications: Applications,
        plan: ClusterPlan,
        paths: Sequence[str],
        replica_options: Mapping[str, Any],
        *,
        join: bool,
    ) -> None:
        self._applications = applications
        self._units = plan.units
        self._paths = paths
        self._replica_options = replica_options
        self._join = join
        self._deploying: asyncio.Future[None] | None = None
        self._background = Tasks()
        self._activity = Signal()
        self.faults = plan.faults
        self.deployments: list[Deployment] = []
        self.routes: dict[str, Deployment] = {}
        """Where each model's own requests go. A step of several ensembles has a copy in each, and the first counts."""
        self.unready = False
        self.stopping = False

    async def start(self) -> dict[str, Error]:
        """Returns the failures, once every unit has its first replicas or has failed."""
        if self._join:
            await self._check_deployed()
        else:
            await self._deploy()
        for unit in self._units:
            deployment = Deployment(unit, await asyncio.to_thread(self._applications.handle, unit), self._activity)
            self.deployments.append(deployment)
            for model in unit.models:
                self.routes.setdefault(model, deployment)
        await self._refresh_states()
        failures = dict(self.faults)
        # A frontend that joins takes the models as they are, since it may be replacing another in an outage.
        if not self._join:
            while not all(each.state.running or each.state.fault for each in self.deployments):
                await asyncio.sleep(_POLL_SECS / 4)
                await self._refresh_states()
            failures |= {each.unit.name: Unavailable(each.state.fault) for each in self.deployments if each.state.fault}
        self._background.spawn(self._poll_states())
        return failures

    async def _check_deployed(self) -> None:
        states = await asyncio.to_thread(self._applications.states)
        for unit in self._units:
            if self._applications.name_of(unit) not in states:
                raise NotFound(
                    f"no `despina ray` serves '{unit.name}' under --ray-name={self._applications.name}; "
                    "start it first, and give --join the same repository and --placement flags"
                )

    async def _deploy(self) -> None:
        await asyncio.to_thread(self._applications.claim)
        log.info("Placing the models", extra={"block": _placement_table(self._units)})
        deploy = asyncio.to_thread(self._applications.deploy, self._units, self._paths, self._replica_options)
        # A thread cannot be cancelled, so `close` waits for it before it removes what it has made.
        self._deploying = asyncio.ensure_future(deploy)
        await asyncio.shield(self._deploying)

    async def _refresh_states(self) -> None:
        states = await asyncio.to_thread(self._applications.states)
        for deployment in self.deployments:
            was, now = deployment.state, states.get(self._applications.name_of(deployment.unit), _ABSENT)
            deployment.state, name = now, deployment.unit.name
            if now.replicas != was.replicas:
                log.info("model '%s' has %d %s", name, now.replicas, "replica" if now.replicas == 1 else "replicas")
            if now.fault and now.fault != was.fault:
                log.error("model '%s': %s", name, now.fault)
            elif now.note and now.note != was.note:
                log.info("model '%s': %s", name, now.note)

    async def _poll_states(self) -> None:
        failing = False
        while True:
            await asyncio.sleep(_POLL_SECS)
            try:
                await self._refresh_states()
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("Ray Serve's controller does not answer; the known replicas go on serving: %r", error)
                failing = True

    def find(self, model: str, sequence_id: int | str = 0) -> Deployment:
        """Raises for a model that no replica can be expected to answer for."""
        if (deployment := self.routes.get(model)) is None:
            unknown = f"Request for unknown model: {quote(model, 260)}"
            if model in self.faults:
                raise NotFound(f"{unknown} has no available versions: {self.faults[model].message}")
            raise NotFound(f"{unknown} is not found{suggest(model, list(self.routes)[:100])}")
        # A replica that is on its way out is not counted, and still holds its sequences.
        state = deployment.state
        if state.fault and not state.replicas and sequence_id not in deployment.relay.sequences:
            raise Unavailable(f"model '{model}' has no replica: {state.fault}")
        return deployment

    def turn_unready(self) -> None:
        self.unready = True

    async def wind_down(self, deadline: float) -> None:
        self.stopping = True
        await self._wait_until(lambda: not any(each.relay.sequences for each in self.deployments), deadline)

    async def drain(self, deadline: float) -> None:
        await self._wait_until(lambda: not any(each.relay.open for each in self.deployments), deadline)

    async def _wait_until(self, condition: Callable[[], bool], deadline: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._activity.wait_until(condition)

    async def close(self, timeout: float) -> None:
        self._background.cancel()
        await asyncio.gather(*(each.relay.close() for each in self.deployments))
        if self._deploying is not None:
            await asyncio.wait((self._deploying,))
            await asyncio.to_thread(self._applications.remove, map(self._applications.name_of, self._units))


def _placement_table(units: Sequence[Unit]) -> str:
    rows = [("Model", "CPUs", "GPUs", "Replicas", "With")]
    for unit in units:
        each = unit.placement
        replicas = f"{each.min_replicas} to {each.max_replicas}"
        rows.append((unit.name, f"{each.cpus:g}", f"{each.gpus:g}", replicas, ", ".join(unit.models[1:])))
    return table(rows)
