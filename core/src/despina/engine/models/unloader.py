"""Takes retired versions from DRAINING to CLOSED, and gives back their memory and their temporary folders."""

import asyncio
import logging
import shutil

from despina.base.memory import trim_heap
from despina.base.tasks import Tasks
from despina.base.timers import Clock, Timer
from despina.engine.models.registry import ModelRegistry
from despina.engine.models.states import Event, LoadedVersion, ModelRecord

log = logging.getLogger("despina")

UNLOADED = "unloaded"
"""The reason in the index for a version that was unloaded or replaced."""

# All in seconds.
_CLOSE_TIMEOUT = 30.0  # For an idle model's own clean-up.
_BUSY_CLOSE_TIMEOUT = 1.0  # For one that still has requests at shutdown.
_TRIM_DELAY = 0.5  # So that models which close together share one trim of the heap.


class Unloader:
    """Owns the background tasks that close versions. `LoadTransaction` and `ModelManager` hand it what they retire."""

    def __init__(self, registry: ModelRegistry, clock: Clock) -> None:
        self._registry = registry
        self._tasks = Tasks()
        self._timeout = _CLOSE_TIMEOUT
        self._closing = False
        self._trim = Timer(lambda: self._tasks.spawn(asyncio.to_thread(trim_heap)), clock)

    def withdraw(self, record: ModelRecord, reason: str, *, keep_selection: bool) -> None:
        """Take all of a model's versions out of service."""
        selection = record.selection if keep_selection else None
        for version in self._registry.publish(record, (), selection, reason):
            self.close_when_idle(record, version)
        self.tidy(record)

    def close_when_idle(self, record: ModelRecord, version: LoadedVersion) -> None:
        self._tasks.spawn(self._close(record, version))

    async def _close(self, record: ModelRecord, version: LoadedVersion) -> None:
        model = version.model
        model.stop_delaying()
        await model.activity.wait_until(lambda: self._closing or not model.busy)
        record.apply(version, Event.DRAINED)
        try:
            await model.close(_BUSY_CLOSE_TIMEOUT if model.leases else self._timeout)
        finally:
            record.apply(version, Event.RELEASED)
            if all(other.number != version.number for other in record.versions):
                why = "" if version.reason == UNLOADED else f": {version.reason}"
                log.info("unloaded '%s' version %d%s", model.name, version.number, why)
            self.tidy(record)
            self._registry.changes.notify()
            if self._trim.when is None and not self._closing:
                self._trim.start(_TRIM_DELAY)

    def tidy(self, record: ModelRecord) -> None:
        """Remove the temporary folders that the model no longer needs."""
        if record.scratch:
            self._tasks.spawn(self._tidy(record))

    async def _tidy(self, record: ModelRecord) -> None:
        async with record.lock:
            # A worker that restarts reads its files again, so a version needs its folder until it has closed.
            used = {model.source.scratch for model in record.built()}
            if record.override is not None:
                used.add(record.override.upload)
            if record.ensemble_snapshot is not None:
                used.add(record.ensemble_snapshot.source.scratch)
            for folder in record.scratch.keys() - used:
                try:
                    if (cleanup := record.scratch[folder]) is not None:
                        await cleanup()
                    else:
                        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
                except Exception:
                    log.exception("the temporary folder %s of model '%s' could not be removed", folder, record.name)
                del record.scratch[folder]
        self._registry.changes.notify()

    async def close(self, timeout: float) -> None:
        """Close every version, without waiting for its requests."""
        self._timeout, self._closing = timeout, True
        self._trim.cancel()
        for record in self._registry.records.values():
            record.override = record.ensemble_snapshot = None
            self.withdraw(record, UNLOADED, keep_selection=True)
            for model in record.retiring():
                model.activity.notify()
        await self._tasks.wait()
