"""Which models stay in memory: unloads the idle ones, and the least recently used when room is needed."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator, Mapping
from time import monotonic, monotonic_ns

from despina.base.errors import Unavailable
from despina.engine.models.loader import Build
from despina.engine.models.parameters import declared_memory
from despina.engine.models.registry import ModelRecord, ModelRegistry
from despina.engine.models.snapshot import Reading
from despina.engine.models.unloader import Unloader
from despina.engine.settings import RepositorySettings
from despina.repository.plan import Recipe

MB = 1_000_000

_PATIENCE = 10.0  # Seconds that a load waits for a busy model to fall idle.


class MemoryBudget:
    def __init__(self, settings: RepositorySettings, registry: ModelRegistry, retirement: Unloader) -> None:
        self._budget = settings.model_memory_budget_mb * MB
        self._idle_secs = settings.model_idle_secs
        self._pinned = frozenset(settings.pin_model)
        self._registry = registry
        self._retirement = retirement
        self._sizes: dict[ModelRecord, int] = {}
        """What each model takes as it was last loaded. It counts until the model has closed."""
        self._reserved: dict[ModelRecord, int] = {}
        """What each load in progress will take."""
        self._measured: dict[ModelRecord, tuple[Mapping[int, Recipe], int]] = {}
        self._waiting: set[ModelRecord] = set()
        self._held: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def hold(self, name: str) -> Iterator[None]:
        """Keep a model from going between its load and the requests that wait for it."""
        self._held[name] += 1
        try:
            yield
        finally:
            self._held -= collections.Counter([name])

    async def expect(self, entry: ModelRecord, reading: Reading, recipes: Mapping[int, Recipe]) -> None:
        """Make room for a model before it is built."""
        if self._budget and not reading.steps:
            known, size = self._measured.get(entry, ({}, 0))
            await self._reserve(entry, size if known == recipes else sum(_estimate(reading, v) for v in recipes))

    async def confirm(
        self, entry: ModelRecord, reading: Reading, recipes: Mapping[int, Recipe], builds: Mapping[int, Build]
    ) -> None:
        """Make room for what it turned out to take."""
        if self._budget and not reading.steps:
            size, declared = 0, declared_memory(reading.file.config)
            for version, build in builds.items():
                size += max(_estimate(reading, version), 0 if declared else await build.worker_memory())
            self._measured[entry] = recipes, size
            await self._reserve(entry, size)
            self._sizes[entry] = self._reserved.pop(entry)

    def restore(self, entry: ModelRecord) -> None:
        """Its load has failed."""
        self._reserved.pop(entry, None)

    def _claims(self) -> dict[ModelRecord, int]:
        self._sizes = {e: size for e, size in self._sizes.items() if e.serving or e.retiring or e.lock.locked()}
        return {e: max(self._sizes.get(e, 0), self._reserved.get(e, 0)) for e in self._sizes | self._reserved}

    async def _reserve(self, entry: ModelRecord, size: int) -> None:
        if not entry.serving and not entry.retiring:
            self._sizes.pop(entry, None)
        deadline = monotonic() + _PATIENCE
        self._waiting.add(entry)
        try:
            while True:
                claims = self._claims()
                claims.pop(entry, None)
                if (over := sum(claims.values()) + size - self._budget) <= 0:
                    break
                pinned = sum(claim for other, claim in claims.items() if other.name in self._pinned)
                if pinned + size > self._budget:
                    raise self._refusal(size, f"pinned models take {pinned / MB:,.0f} MB" if pinned else "")
                over -= sum(claim for other, claim in claims.items() if other.retiring and not other.serving)
                victims = self._victims(claims, over)
                for victim in victims:
                    self._evict(victim, f"evicted to make room for '{entry.name}'")
                if victims or (self._reserved.keys() - self._waiting and not entry.needed.is_set()):
                    deadline = monotonic() + _PATIENCE
                if monotonic() > deadline:
                    raise self._refusal(size, "the models that fill it are busy, pinned or steps of a loaded ensemble")
                await asyncio.sleep(0.02)
        finally:
            self._waiting.remove(entry)
        self._reserved[entry] = size

    def _refusal(self, size: int, why: str) -> Unavailable:
        budget = f"--model-memory-budget-mb is {self._budget // MB}"
        return Unavailable(f"it needs {size / MB:,.0f} MB, but {budget}{' and ' * bool(why)}{why}")

    def _victims(self, claims: Mapping[ModelRecord, int], needed: int) -> list[ModelRecord]:
        """The least recently used that free this much, or none if there are not enough."""
        candidates = sorted(filter(self._free, {*claims, *self._registry.ensembles}), key=_last_used)
        chosen: list[ModelRecord] = []
        while needed > 0:
            # An ensemble goes before its members can.
            victim = next((each for each in candidates if set(self._registry.users(each)) <= set(chosen)), None)
            if victim is None:
                return []
            candidates.remove(victim)
            chosen.append(victim)
            needed -= claims.get(victim, 0)
        return chosen

    def _free(self, entry: ModelRecord) -> bool:
        busy = any(model.leases or model.open_sequences for model in entry.serving.values())
        spared = entry.name in self._pinned or entry.name in self._held or entry.lock.locked()
        return bool(entry.serving) and not busy and not spared

    def _evict(self, entry: ModelRecord, reason: str) -> None:
        """Unlike an unload, this keeps its override and its rollout for the next request."""
        entry.wanted, entry.failure = False, ""
        self._retirement.withdraw(entry, reason)

    async def unload_idle(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(min(self._idle_secs / 4, 5))
            since = monotonic_ns() - self._idle_secs * 1e9
            for entry in list(self._registry.entries.values()):
                if self._free(entry) and _last_used(entry) < since and not self._registry.users(entry):
                    self._evict(entry, f"idle for {self._idle_secs:g} s")


def _last_used(entry: ModelRecord) -> int:
    return max([entry.changed, *(model.statistics.last for model in entry.serving.values())])


def _estimate(reading: Reading, version: int) -> int:
    declared = declared_memory(reading.file.config) * MB
    return int(declared) or sum(max(size, 0) for _, size, _ in reading.files[version])
