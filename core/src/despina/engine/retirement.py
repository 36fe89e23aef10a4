"""Closes a model that no longer takes requests once it has answered the last, and gives back its memory and disk."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from despina.base.errors import Error
from despina.engine.catalog import Catalog, Entry
from despina.engine.memory import trim_heap
from despina.engine.served import Served
from despina.repository.copies import Copies

log = logging.getLogger("despina")

T = TypeVar("T")


class Retirement:
    def __init__(self, catalog: Catalog, copies: Copies) -> None:
        self._catalog = catalog
        self._copies = copies
        self._tasks: set[asyncio.Task[Any]] = set()
        self._timeout = 30.0  # Seconds for an idle model's own clean-up.
        self._closing = False
        self._trim: asyncio.TimerHandle | None = None

    def withdraw(self, entry: Entry, reason: str) -> None:
        """Take all of a model's versions out of service."""
        old, entry.copies = entry.serving, {}
        self._catalog.publish(entry, {})
        entry.others = {v: row if row[0] == "UNLOADING" else ("UNAVAILABLE", reason) for v, row in entry.others.items()}
        for model in old.values():
            self.retire(entry, model, reason)
        self.tidy(entry)

    def retire(self, entry: Entry, model: Served, reason: str) -> None:
        if int(model.version) not in entry.serving:
            entry.others[int(model.version)] = ("UNLOADING", "")
        entry.retiring.append(model)
        spawn(self._tasks, self._retire(entry, model, reason))

    async def _retire(self, entry: Entry, model: Served, reason: str) -> None:
        model.hurry()
        while (model.leases or model.open_sequences) and not self._closing:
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
            if self._trim is None and not self._closing:
                self._trim = asyncio.get_running_loop().call_later(0.5, self._release_memory)

    def tidy(self, entry: Entry) -> None:
        """Remove the temporary folders that the model no longer needs."""
        if entry.scratch:
            spawn(self._tasks, self._tidy(entry))

    async def return_writes(self, entry: Entry) -> None:
        """Put what the model has written in its private copies into the repository. The caller holds its lock."""
        for scratch in list(entry.scratch):
            returned = await asyncio.to_thread(self._copies.return_writes, scratch)
            if entry.stamp is not None:
                entry.stamp = entry.stamp | returned  # To poll mode, they are no change.

    async def _tidy(self, entry: Entry) -> None:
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
        self._timeout, self._closing = timeout, True
        if self._trim is not None:
            self._trim.cancel()
        for entry in self._catalog.entries.values():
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
