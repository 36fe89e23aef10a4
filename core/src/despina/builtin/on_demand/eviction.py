"""Which models may be unloaded, and in what order."""

from collections.abc import Mapping

from despina.plugins.engine import Engine, ModelRecord
from despina.plugins.tasks import SECOND


class Evictor:
    """Unloads idle models on a timer, and chooses those that `MemoryBudget` evicts to make room."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = engine.registry

    def _may_go(self, record: ModelRecord) -> bool:
        """Whether it is loaded, unpinned and idle. The callers also check that no ensemble uses it."""
        engine = self._engine
        if (
            not record.serving
            or record.changing
            or record.name in engine.models.pinned
            or record.name in engine.pending
        ):
            return False
        return not any(model.busy for model in record.serving.values())

    def choose(self, sizes: Mapping[ModelRecord, int], needed: int) -> list[ModelRecord]:
        """The least recently used models that free `needed` bytes, or none if there are not enough."""
        candidates = sorted(filter(self._may_go, {*sizes, *self._registry.ensembles}), key=_last_used)
        chosen: list[ModelRecord] = []
        while needed > 0:
            # An ensemble goes before its members can.
            unused = (each for each in candidates if set(self._registry.ensembles_using(each)) <= set(chosen))
            if (victim := next(unused, None)) is None:
                return []
            candidates.remove(victim)
            chosen.append(victim)
            needed -= sizes.get(victim, 0)
        return chosen

    async def evict_idle(self, idle_secs: float) -> None:
        """Runs until it is cancelled."""
        while True:
            await self._engine.clock.sleep(min(idle_secs / 4, 5))
            self._evict_unused_for(idle_secs)

    def _evict_unused_for(self, idle_secs: float) -> None:
        since = self._engine.clock.now() - idle_secs * SECOND
        for record in list(self._registry.records.values()):
            if self._may_go(record) and _last_used(record) < since and not self._registry.ensembles_using(record):
                self._engine.models.evict(record, f"idle for {idle_secs:g} s")


def _last_used(record: ModelRecord) -> int:
    return max([record.changed_at, *(model.statistics.last for model in record.serving.values())])
