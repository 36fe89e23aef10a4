"""The models on a Ray cluster, in place of an engine: starts them, follows their state, and stops them."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ray.serve.exceptions import RayServeException

from despina.base.errors import Error, NotFound, Unavailable, quote, suggest
from despina.cli.tables import table
from despina.ipc.frames import unpack_error
from despina_ray.applications import Applications, State
from despina_ray.placement import Plan, Unit
from despina_ray.relay import Relay, trouble

log = logging.getLogger("despina")

_POLL = 1.0
_REPORT_TIMEOUT = 8.0  # Prometheus waits for 10 s by default.
_ABSENT = State(fault="its application is not on the cluster")


class Service:
    """One unit, as a frontend sees it."""

    def __init__(self, unit: Unit, handle: Any) -> None:
        self.unit = unit
        self.state = State()
        self.relay = Relay(handle)
        self._handle = handle

    @property
    def ready(self) -> bool:
        """One that has scaled to zero starts again at its next request."""
        return self.state.replicas > 0 or not (self.unit.placement.min_replicas or self.state.fault)

    async def call(self, method: str, model: str, version: str) -> Any:
        try:
            result, packed = await self._handle.call.remote(method, model, version)
        except Exception as error:
            raise trouble(model, error) from None
        if (refusal := unpack_error(packed)) is not None:
            raise refusal
        return result

    async def reports(self, method: str) -> dict[str, Any]:
        """By replica, from those that answer in time. This starts none."""
        results: list[Any] = []
        if self.state.replicas:
            try:
                asked = self._handle.broadcast("report", method)
                # The async form gives up on all replicas if one of them is slow.
                results = await asyncio.to_thread(asked.results, timeout_s=_REPORT_TIMEOUT, return_exceptions=True)
            except (RayServeException, TimeoutError) as error:
                log.warning("no replica of model '%s' gave its %s: %r", self.unit.name, method, error)
        return dict(result for result in results if not isinstance(result, BaseException))


class Cluster:
    def __init__(
        self,
        applications: Applications,
        plan: Plan,
        paths: Sequence[str],
        options: Mapping[str, Any],
        *,
        join: bool,
    ) -> None:
        """`options` are those of each replica's server. With `join`, another process owns the applications."""
        self._applications = applications
        self._plan = plan
        self._replica = paths, options
        self._join = join
        self._deploying: asyncio.Future[None] | None = None
        self._follower: asyncio.Task[None] | None = None
        self.faults = plan.faults
        self.services: list[Service] = []
        self.homes: dict[str, Service] = {}
        """Where each model's own requests go. A step of several ensembles has a copy in each."""
        self.leaving = self.stopping = False

    async def start(self) -> dict[str, Error]:
        applications, units = self._applications, self._plan.units
        if self._join:
            states = await asyncio.to_thread(applications.states)
            for unit in (unit for unit in units if applications.name_of(unit) not in states):
                raise NotFound(
                    f"no `despina ray` serves '{unit.name}' under --ray-name={applications.name}; "
                    "start it first, and give --join the same repository and --placement flags"
                )
        else:
            await asyncio.to_thread(applications.claim)
            log.info("Placing the models", extra={"block": _describe(units)})
            self._deploying = asyncio.ensure_future(asyncio.to_thread(applications.deploy, units, *self._replica))
            await asyncio.shield(self._deploying)
        for unit in units:
            self.services.append(service := Service(unit, await asyncio.to_thread(applications.handle, unit)))
            self.homes = dict.fromkeys(unit.models, service) | self.homes
        await self._look()
        # One that joins takes the models as they are, since it may be replacing a frontend in an outage.
        while not (self._join or all(each.state.settled or each.state.fault for each in self.services)):
            await asyncio.sleep(_POLL / 4)
            await self._look()
        self._follower = asyncio.create_task(self._follow())
        failed = [each for each in self.services if each.state.fault and not self._join]
        return self.faults | {each.unit.name: Unavailable(each.state.fault) for each in failed}

    async def _look(self) -> None:
        states = await asyncio.to_thread(self._applications.states)
        for service in self.services:
            was, now = service.state, states.get(self._applications.name_of(service.unit), _ABSENT)
            service.state, name = now, service.unit.name
            if now.replicas != was.replicas:
                log.info("model '%s' has %d %s", name, now.replicas, "replica" if now.replicas == 1 else "replicas")
            if now.fault and now.fault != was.fault:
                log.error("model '%s': %s", name, now.fault)
            elif now.note and now.note != was.note:
                log.info("model '%s': %s", name, now.note)

    async def _follow(self) -> None:
        failing = False
        while True:
            await asyncio.sleep(_POLL)
            try:
                await self._look()
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("Ray Serve's controller does not answer; the known replicas go on serving: %r", error)
                failing = True

    def find(self, model: str, sequence_id: int | str = 0) -> Service:
        """Raises for a model that no replica can be expected to answer for."""
        unknown = f"Request for unknown model: {quote(model, 260)}"
        if (service := self.homes.get(model)) is None:
            if model in self.faults:
                raise NotFound(f"{unknown} has no available versions: {self.faults[model].message}")
            raise NotFound(f"{unknown} is not found{suggest(model, list(self.homes)[:100])}")
        # A replica that is on its way out is not counted, and still holds its sequences.
        if service.state.fault and not service.state.replicas and sequence_id not in service.relay.sequences:
            raise Unavailable(f"model '{model}' has no replica: {service.state.fault}")
        return service

    def turn_unready(self) -> None:
        self.leaving = True

    async def wind_down(self, deadline: float) -> None:
        self.stopping = True
        while time.monotonic() < deadline and any(each.relay.sequences for each in self.services):
            await asyncio.sleep(0.01)

    async def drain(self, deadline: float) -> None:
        while time.monotonic() < deadline and any(each.relay.open for each in self.services):
            await asyncio.sleep(0.01)

    async def close(self, timeout: float) -> None:
        if self._follower is not None:
            self._follower.cancel()
        await asyncio.gather(*(each.relay.close() for each in self.services))
        if self._deploying is not None:
            await asyncio.wait((self._deploying,))
            await asyncio.to_thread(self._applications.remove, map(self._applications.name_of, self._plan.units))


def _describe(units: Sequence[Unit]) -> str:
    rows = [("Model", "CPUs", "GPUs", "Replicas", "With")]
    for unit in units:
        each = unit.placement
        replicas = f"{each.min_replicas} to {each.max_replicas}"
        rows.append((unit.name, f"{each.cpus:g}", f"{each.gpus:g}", replicas, ", ".join(unit.models[1:])))
    return table(rows)
