"""A version's instances: which of them take requests, which are being removed, and how healthy they are together."""

import asyncio

from despina.base.errors import Error, Unavailable
from despina.base.tasks import Signal
from despina.engine.execution.instance import Instance
from despina.engine.execution.limiter import InstanceLimiter
from despina.engine.execution.model_version import Health, Readiness
from despina.scheduling.scheduler import Scheduler

_CLOSE_TIMEOUT = 30.0  # Seconds for a removed instance's own clean-up.


class InstanceSet:
    """Its lists are changed in place and never replaced, since its `BackendModel` reads them for every batch."""

    def __init__(self, scheduler: Scheduler, limiter: InstanceLimiter | None, activity: Signal) -> None:
        """`activity` is notified when a request, a batch or a sequence ends."""
        self._scheduler = scheduler
        self._limiter = limiter
        self._activity = activity
        self.active: list[Instance] = []
        """Those that take requests. The scheduler knows each by its `index`, which is never used again."""
        self.idle: list[Instance] = []
        """The active ones that are free for a batch."""
        self.leaving: dict[Instance, asyncio.Task[None]] = {}
        """Those that are being removed, each with the task that waits for it to finish its work."""
        self._passive: list[Instance] = []
        self._next_index = 0

    def add(self, instance: Instance) -> None:
        instance.index = self._next_index
        if instance.group["passive"]:
            self._passive.append(instance)
        else:
            self._next_index += 1
            self.active.append(instance)

    def remove(self, instance: Instance) -> None:
        """It first finishes its batch, its streams and its sequences."""
        self.leaving[instance] = asyncio.create_task(self._remove_when_idle(instance))

    async def _remove_when_idle(self, instance: Instance) -> None:
        def is_idle() -> bool:
            needed = instance in self.active and self._scheduler.needs_instance(instance.index)
            return not (instance.batch or instance.open or needed)

        await self._activity.wait_until(is_idle)
        for group in (self.active, self._passive, self.idle):
            if instance in group:
                group.remove(instance)
        if self._limiter is not None:
            self._limiter.remove([instance])
        try:
            await instance.stop(Unavailable(f"instance '{instance.name}' was removed"), _CLOSE_TIMEOUT)
        finally:
            del self.leaving[instance]

    def staying(self) -> list[Instance]:
        """All that are not being removed, passive ones included."""
        return [instance for instance in (*self.active, *self._passive) if instance not in self.leaving]

    async def health(self, notice: str) -> Health:
        """`notice` is what to say beside READY if no instance is in trouble."""
        troubles = [instance.trouble for instance in self.active if not instance.working]
        if len(troubles) == len(self.active) > 0:
            return Health(Readiness.LOADING, troubles[0])
        troubles += [instance.watch.stuck for instance in self.active if instance.watch.stuck]
        if checked := [each for each in self.active if each.working and each.has_readiness_check]:
            for complaint in await asyncio.gather(*(each.readiness.complaint(each.host) for each in checked)):
                if complaint:
                    return Health(Readiness.UNAVAILABLE, complaint)
        return Health(Readiness.READY, troubles[0] if troubles else notice)

    async def close(self, error: Error, timeout: float) -> None:
        """Stop them all, and fail the requests that they still hold with `error`."""
        instances = self.active + self._passive
        for instance, task in list(self.leaving.items()):
            if instance in instances:
                task.cancel()
        if self._limiter is not None:
            self._limiter.remove(self.active)
        await asyncio.gather(*(instance.stop(error, timeout) for instance in instances))
        await asyncio.gather(*self.leaving.values(), return_exceptions=True)
        self.active.clear()
        self._passive.clear()
