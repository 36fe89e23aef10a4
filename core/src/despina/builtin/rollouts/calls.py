"""The calls that move a model's rollout. Each loads what it needs first, and a failure changes nothing."""

import dataclasses
from collections.abc import Callable
from typing import Any

from despina.base.errors import InvalidArgument, NotFound, error_for, quote
from despina.builtin.on_demand.loading import Demand
from despina.builtin.rollouts.canary import renaming
from despina.builtin.rollouts.rollout import Rollout, check_version
from despina.engine.models.manager import ModelManager
from despina.engine.models.operation import Operation
from despina.engine.models.registry import ModelRecord, ModelRegistry
from despina.engine.models.snapshot import Move

Status = dict[str, Any]


class Rollouts:
    def __init__(
        self, lifecycle: ModelManager, registry: ModelRegistry, demand: Demand | None, check: Callable[[], None]
    ) -> None:
        """`check` raises if the server takes no changes."""
        self._check = check
        self._demand = demand
        self._lifecycle = lifecycle
        self._registry = registry

    async def status(self, name: str) -> Status:
        entry = await self._entry(name)
        assert entry.live is not None
        kept = "none" if entry.rollout is None else "repository" if entry.choice is None else "memory"
        status = {
            "name": entry.name,
            **dataclasses.asdict(entry.rollout or Rollout(entry.live)),
            "versions": sorted(entry.serving),
            "kept": kept,
            "mirrored": dict(entry.trial.mirrored) if entry.trial else {"sent": 0, "failed": 0, "skipped": 0},
        }
        if entry.trial and (change := renaming(entry.serving[entry.live], entry.trial.staged)):
            status["warning"] = f"version {entry.trial.staged.version} differs from the live one: {change}"
        return status

    async def stage(self, name: str, version: int, share: float, mirror: float, persist: bool | None) -> Status:
        return await self._move(name, version, lambda now: now.stage(version, share, mirror), persist)

    async def promote(self, name: str, version: int | None, persist: bool | None) -> Status:
        return await self._move(name, version, lambda now: now.promote(version), persist)

    async def roll_back(self, name: str, version: int | None, persist: bool | None) -> Status:
        return await self._move(name, version, lambda now: now.roll_back(version), persist)

    async def clear(self, name: str, persist: bool | None) -> Status:
        return await self._move(name, None, lambda now: None, persist)

    async def _entry(self, name: str) -> ModelRecord:
        if self._demand is not None and all(entry.live is None for entry in self._registry.named(name)):
            await self._demand.warm(name)
        entry = self._registry.entry(name)
        if entry is None or entry.live is None:
            self._registry.find(name)
            raise NotFound(f"Request for unknown model: {quote(name)}")
        return entry

    async def _move(
        self, name: str, version: int | None, change: Callable[[Rollout], Rollout | None], persist: bool | None
    ) -> Status:
        self._check()
        if version is not None:
            check_version("version", version)
        entry = await self._entry(name)

        def apply(rollout: Rollout | None) -> Rollout | None:
            if entry.live is None:
                raise InvalidArgument("it has been unloaded")
            return change(rollout or Rollout(entry.live))

        # Kept by default: else a restart would make the highest version live, even one that was withdrawn.
        move = Move(apply, persist is not False)
        operation = Operation("missing")
        targets = [each for each in await self._lifecycle.targets(operation, entry.name) if each.key == entry.key]
        if not targets:
            raise InvalidArgument(f"cannot change the rollout of '{entry.name}': its folder has gone")
        for error in (await self._lifecycle.load(operation, [targets[0]._replace(move=move)])).values():
            cause = error.message.removeprefix(f"failed to load '{entry.name}', ")
            raise error_for(error.code, f"cannot change the rollout of '{entry.name}': {cause}")
        return await self.status(entry.key)
