"""Poll mode: follows the repositories, and acts on a change only once it has stopped changing."""

import asyncio
import logging
from typing import Any

from despina.base.errors import Error
from despina.engine.models.manager import ModelManager
from despina.engine.models.operation import Operation, Target, targets_of
from despina.engine.models.registry import ModelRecord
from despina.engine.models.unloader import spawn
from despina.repository.repositories import Listing

log = logging.getLogger("despina")

_QUIET = 5.0  # Seconds between the two looks that must agree, if the poll interval is longer.

Changes = dict[str, Target | None]
"""By key, a model that is not as it was last loaded, or None for one that has gone."""


class Poller:
    def __init__(self, lifecycle: ModelManager) -> None:
        self._lifecycle = lifecycle
        self._engine = lifecycle.engine
        self._settings = lifecycle.engine.repository
        self._outages: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        interval = self._settings.repository_poll_secs
        seen: dict[str, object] = {}
        while True:
            await asyncio.sleep(min(interval, _QUIET) if seen else interval)
            try:
                seen = await self._poll(seen)
            except Exception:
                log.exception("polling the model repository failed")

    async def _poll(self, before: dict[str, object]) -> dict[str, object]:
        """Act on the changes that look as they did before, and return the rest."""
        operation = Operation("missing" if self._settings.load_on_demand else "none")
        operation.listing, targets = await self._lifecycle.blocking(self._scan, self._followed())
        self._report(operation.listing.outages)
        changes = self._changes(operation, operation.listing, targets)
        now: dict[str, object] = {key: change and (change.settled, change.conflict) for key, change in changes.items()}
        settled = {key: changes[key] for key in list(now) if key in before and before[key] == now[key]}
        for key, change in settled.items():
            del now[key]
            if change is None:
                log.info("model '%s' has gone from the repository", key)
                spawn(self._tasks, self._lifecycle.unload(self._engine.registry.entries[key]))
        # Not awaited: one slow load must not hold up the other models' changes.
        if loads := [change for change in settled.values() if change is not None]:
            spawn(self._tasks, self._lifecycle.load(operation, loads))
        return now

    def _followed(self) -> set[str] | None:
        """The names to look at, if not all. A model that waits for its first request is read when that comes."""
        if not self._settings.load_on_demand:
            return None
        wanted = {each.name for each in self._engine.registry.entries.values() if each.wanted}
        return wanted.union(self._settings.pin_model)

    def _scan(self, names: set[str] | None) -> tuple[Listing, list[Target]]:
        listing = self._engine.repositories.scan()
        return listing, [
            target._replace(settled=target.stored.stamp() if target.stored else None)
            for name in listing.models
            if names is None or name in names
            for target in targets_of(name, listing, self._settings.model_namespacing)
        ]

    def _changes(self, operation: Operation, listing: Listing, targets: list[Target]) -> Changes:
        entries = self._engine.registry.entries
        changes: Changes = {}
        for target in targets:
            entry = entries.get(target.key)
            if entry is None or (_at_rest(entry, operation) and self._differs(entry, target, listing)):
                changes[target.key] = target
        present = {target.key for target in targets}
        for entry in entries.values():
            if entry.wanted and entry.key not in present and _at_rest(entry, operation) and _seen(entry, listing):
                changes[entry.key] = None
        return changes

    def _differs(self, entry: ModelRecord, target: Target, listing: Listing) -> bool:
        if target.conflict:
            return entry.failure != target.conflict
        evicted = not entry.wanted and self._settings.load_on_demand and entry.name not in self._settings.pin_model
        return entry.stamp != target.settled and not evicted and _seen(entry, listing)

    def _report(self, outages: dict[str, Error]) -> None:
        for name in outages.keys() - self._outages:
            log.error("%s; its loaded models go on serving", outages[name].message)
        for name in self._outages - outages.keys():
            log.info("the model repository %s can be read again", name)
        self._outages = set(outages)


def _at_rest(entry: ModelRecord, operation: Operation) -> bool:
    return not entry.lock.locked() and entry.changed < operation.started


def _seen(entry: ModelRecord, listing: Listing) -> bool:
    """Whether this listing can be trusted about the model."""
    return entry.namespace not in listing.outages if entry.namespace else not listing.outages
