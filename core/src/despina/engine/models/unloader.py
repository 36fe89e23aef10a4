"""Closes a model that no longer takes requests once it has answered the last, and gives back its memory and disk."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from despina.base.errors import Error
from despina.base.memory import trim_heap
from despina.builtin.private_copies import Copies
from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.registry import ModelRecord, ModelRegistry

log = logging.getLogger("despina")

T = TypeVar("T")

_LOOK_FOR_WRITES = 1.0  # Seconds.


class Unloader:
    def __init__(self, registry: ModelRegistry, copies: Copies) -> None:
        self._registry = registry
        self._copies = copies
        self._tasks: set[asyncio.Task[Any]] = set()
        self._timeout = 30.0  # Seconds for an idle model's own clean-up.
        self._closing = asyncio.Event()
        self._following: asyncio.Task[None] | None = None
        self._trim: asyncio.TimerHandle | None = None

    def withdraw(self, entry: ModelRecord, reason: str) -> None:
        """Take all of a model's versions out of service."""
        old, entry.copies = entry.serving, {}
        self._registry.publish(entry, {})
        entry.others = {v: row if row[0] == "UNLOADING" else ("UNAVAILABLE", reason) for v, row in entry.others.items()}
        for model in old.values():
            self.retire(entry, model, reason)
        self.tidy(entry)

    def retire(self, entry: ModelRecord, model: ModelVersion, reason: str) -> None:
        if int(model.version) not in entry.serving:
            entry.others[int(model.version)] = ("UNLOADING", "")
        entry.retiring.append(model)
        spawn(self._tasks, self._retire(entry, model, reason))

    async def _retire(self, entry: ModelRecord, model: ModelVersion, reason: str) -> None:
        model.hurry()
        while (model.leases or model.open_sequences) and not self._closing.is_set():
            await asyncio.sleep(0.01)
        try:
            await model.close(1.0 if model.leases else self._timeout)
        finally:
            entry.retiring.remove(model)
            version = int(model.version)
            last = all(other.version != model.version for other in entry.retiring)
            if last and entry.others.get(version, ("",))[0] == "UNLOADING":
                entry.others[version] = ("UNAVAILABLE", reason)
                log.info("unloaded '%s' version %d%s", model.name, version, f": {reason}" * (reason != "unloaded"))
            self.tidy(entry)
            if self._trim is None and not self._closing.is_set():
                self._trim = asyncio.get_running_loop().call_later(0.5, self._release_memory)

    def tidy(self, entry: ModelRecord) -> None:
        """Remove the temporary folders that the model no longer needs."""
        if entry.scratch:
            spawn(self._tasks, self._tidy(entry))

    async def return_writes(self, entry: ModelRecord, *, retry: bool = True) -> None:
        """Put what the model has written in its private copies into the repository."""
        if not entry.scratch:
            return
        async with entry.returning:
            known = entry.stamp
            stamp = await asyncio.to_thread(self._copies.return_writes, list(entry.scratch), known, retry=retry)
            if entry.stamp is known:
                entry.stamp = stamp  # To poll mode, its own writes are no change.
        if self._following is None:
            self._following = spawn(self._tasks, self._follow_writes())

    async def _follow_writes(self) -> None:
        """While models serve, since a container that is killed takes its copies with it."""
        while not self._closing.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _LOOK_FOR_WRITES)
            for entry in list(self._registry.entries.values()):
                if not entry.lock.locked() and any(map(self._copies.due, entry.scratch)):
                    await self.return_writes(entry, retry=False)

    async def _tidy(self, entry: ModelRecord) -> None:
        async with entry.lock:
            # A worker that restarts reads its files again.
            used = {model.source.scratch for model in (*entry.serving.values(), *entry.retiring)}
            used.add(entry.override.upload if entry.override else None)
            used.add(entry.reading.source.scratch if entry.reading else None)
            unused = entry.scratch - used
            if unused:
                await self.return_writes(entry)
            entry.scratch -= unused
        for scratch in unused:
            await asyncio.to_thread(self._copies.remove, scratch)

    def _release_memory(self) -> None:
        self._trim = None
        spawn(self._tasks, asyncio.to_thread(trim_heap))

    async def close(self, timeout: float) -> None:
        self._timeout = timeout
        self._closing.set()
        if self._trim is not None:
            self._trim.cancel()
        for entry in self._registry.entries.values():
            entry.override = entry.reading = None
            self.withdraw(entry, "unloaded")
        while self._tasks:
            await asyncio.wait(self._tasks)


def spawn(tasks: set[asyncio.Task[Any]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that is in `tasks` while it runs. An `Error` is its caller's to report."""

    def done(task: asyncio.Task[T]) -> None:
        tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), Error | None):
            log.error("a model's lifecycle failed", exc_info=error)

    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(done)
    return task
