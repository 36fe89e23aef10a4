"""`--model-memory-budget-mb`: a load waits until the least recently used models have made room for it."""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import Iterable, Mapping

import psutil

from despina.builtin.on_demand.eviction import Evictor
from despina.plugins.config import number_parameter
from despina.plugins.engine import Engine, Load, LoadObserver, ModelRecord, ModelVersion
from despina.plugins.errors import ConfigError, Unavailable
from despina.plugins.tasks import SECOND, Signal, Timer, wait_for_any

MEMORY_PARAMETER = "despina.memory_mb"

_MB = 1_000_000
_PATIENCE = 10.0  # Seconds that a load waits for a busy model to fall idle.


class MemoryBudget:
    """Keeps an estimate of what each model takes, in bytes. A load reserves its share before it builds anything."""

    def __init__(self, engine: Engine, evictor: Evictor, megabytes: int) -> None:
        self._engine = engine
        self._evictor = evictor
        self._budget = megabytes * _MB
        self._loaded: weakref.WeakKeyDictionary[ModelRecord, int] = weakref.WeakKeyDictionary()
        """What each model takes as it was last loaded. It counts until the model has closed."""
        self._reserved: dict[ModelRecord, int] = {}
        """What each load in progress will take."""
        self._waiting: set[ModelRecord] = set()
        self.measured: weakref.WeakKeyDictionary[ModelRecord, tuple[object, int]] = weakref.WeakKeyDictionary()
        """What a model turned out to take, with the recipes that it was built from."""

    def observe(self, load: Load) -> LoadObserver | None:
        changes = load.plan.build or load.plan.resize or load.plan.drop
        return _BudgetedLoad(self, load) if self._budget and changes and not load.snapshot.steps else None

    async def reserve(self, record: ModelRecord, size: int) -> None:
        """Evict others until this much is free, or raise."""
        if not record.serving and not record.retiring():
            self._loaded.pop(record, None)
        clock = self._engine.clock
        deadline = clock.now() + int(_PATIENCE * SECOND)
        others_were_building = False
        self._waiting.add(record)
        self._engine.registry.changes.notify()  # Other loads may be waiting for this one's build to end.
        try:
            while not self._fits(record, size):
                # Patience counts only while nothing is happening that could make room.
                others_building = bool(self._reserved.keys() - self._waiting) and not record.needed.is_set()
                if self._evict_for(record, size) or others_building or others_were_building:
                    deadline = clock.now() + int(_PATIENCE * SECOND)
                elif clock.now() >= deadline:
                    raise self._refusal(size, "the models that fill it are busy, pinned or steps of a loaded ensemble")
                others_were_building = others_building
                await self._wait_for_change(deadline)
        finally:
            self._waiting.remove(record)
        self._reserved[record] = size

    def confirm(self, record: ModelRecord) -> None:
        """Its reservation is what it takes from now on."""
        self._loaded[record] = self._reserved.pop(record)

    def release(self, record: ModelRecord) -> None:
        self._reserved.pop(record, None)

    def _claims(self, but: ModelRecord) -> dict[ModelRecord, int]:
        records = {*(record for record in self._loaded if record.built()), *self._reserved} - {but}
        return {record: max(self._loaded.get(record, 0), self._reserved.get(record, 0)) for record in records}

    def _fits(self, record: ModelRecord, size: int) -> bool:
        return sum(self._claims(but=record).values()) + size <= self._budget

    def _evict_for(self, record: ModelRecord, size: int) -> bool:
        """Returns whether it has evicted anything. Raises if there can never be room."""
        claims = self._claims(but=record)
        pinned = sum(claim for other, claim in claims.items() if other.name in self._engine.models.pinned)
        if pinned + size > self._budget:
            raise self._refusal(size, f"pinned models take {pinned / _MB:,.0f} MB" if pinned else "")
        leaving = sum(claim for other, claim in claims.items() if other.retiring() and not other.serving)
        victims = self._evictor.choose(claims, sum(claims.values()) - leaving + size - self._budget)
        for victim in victims:
            self._engine.models.evict(victim, f"evicted to make room for '{record.name}'")
        return bool(victims)

    async def _wait_for_change(self, deadline: int) -> None:
        """Until a load ends, a version closes or falls idle, or the deadline comes."""
        registry, timed_out = self._engine.registry, Signal()
        timer = Timer(timed_out.notify, self._engine.clock)
        timer.start_at(deadline)
        try:
            await wait_for_any([timed_out, registry.changes, *(model.activity for model in registry if model.busy)])
        finally:
            timer.cancel()

    def _refusal(self, size: int, why: str) -> Unavailable:
        message = f"it needs {size / _MB:,.0f} MB, but --model-memory-budget-mb is {self._budget // _MB}"
        return Unavailable(f"{message} and {why}" if why else message)


class _BudgetedLoad(LoadObserver):
    """Reserves an estimate before the build, and what the model turned out to take after it."""

    def __init__(self, budget: MemoryBudget, load: Load) -> None:
        self._budget = budget
        self._load = load
        self._declared = 0
        with contextlib.suppress(ConfigError):  # The check of its config reports that.
            self._declared = int(number_parameter(load.snapshot.file.config, MEMORY_PARAMETER) * _MB)

    def _estimate(self, version: int) -> int:
        return self._declared or sum(max(size, 0) for _, size, _ in self._load.snapshot.files[version])

    async def before_build(self) -> None:
        load = self._load
        recipes, size = self._budget.measured.get(load.record, (None, 0))
        if recipes != load.recipes:
            size = sum(map(self._estimate, load.recipes))
        await self._budget.reserve(load.record, size)

    async def before_commit(self, versions: Mapping[int, ModelVersion]) -> None:
        record, size = self._load.record, 0
        for number, model in versions.items():
            in_workers = 0 if self._declared else await asyncio.to_thread(_memory_of, model.worker_pids())
            size += max(self._estimate(number), in_workers)
        self._budget.measured[record] = self._load.recipes, size
        await self._budget.reserve(record, size)
        self._budget.confirm(record)

    def finished(self) -> None:
        self._budget.release(self._load.record)


def _memory_of(pids: Iterable[int]) -> int:
    """Bytes that would be freed if these processes and their children ended."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            total += sum(map(_own_memory, (parent, *parent.children(recursive=True))))
    return total


def _own_memory(process: psutil.Process) -> int:
    # macOS tells only root which of a process's pages are private, so there the shared ones count too.
    return process.memory_full_info().uss if sys.platform == "linux" else process.memory_info().rss
