"""Poll mode: follows the repositories, and acts on a change only once it has stopped changing."""

import logging
from dataclasses import dataclass

from despina.plugins import hookimpl
from despina.plugins.engine import Engine, LoadRequest, ModelRecord, Operation, Sample
from despina.plugins.errors import Error, InvalidArgument, Unavailable
from despina.plugins.gateway import PollRepositories
from despina.plugins.repository import Listing
from despina.plugins.settings import Options, setting
from despina.plugins.tasks import Tasks

log = logging.getLogger("despina")

_SECOND_LOOK = 5.0  # Seconds between the two looks that must agree, if the poll interval is longer.
_RELOAD_INTERVAL = 0.15  # Seconds.

Changes = dict[str, LoadRequest | None]
"""By key, a model that is not as it was last loaded, or None for one that has gone."""


@dataclass(frozen=True)
class ReloadSettings:
    """Development"""

    reload: bool = setting(False, "load a model again as soon as its files are edited")


@hookimpl
def despina_settings() -> list[type]:
    return [ReloadSettings]


@hookimpl
def despina_configure(engine: Engine, options: Options) -> object:
    mode = engine.repository.model_control_mode
    if options[ReloadSettings].reload:
        if mode != "none":
            raise InvalidArgument(f"--reload decides what is loaded, so it cannot go with --model-control-mode={mode}")
        return Poller(engine, _RELOAD_INTERVAL)
    return Poller(engine, engine.repository.repository_poll_secs) if mode == "poll" else None


class Poller:
    """Compares the repositories with the registry, and tells the manager what to load and unload."""

    def __init__(self, engine: Engine, interval: float) -> None:
        engine.models.polled = True
        self._engine = engine
        self._manager = engine.models
        self._registry = engine.registry
        self._interval = interval
        self._outages: dict[str, str] = {}
        """The last error of each repository that cannot be read."""
        self._tasks = Tasks()
        engine.handle(PollRepositories, self._poll_now)

    @hookimpl
    def despina_started(self) -> None:
        if self._interval:
            self._engine.run_in_background(self._run())

    @hookimpl
    def despina_metrics(self) -> list[Sample]:
        meaning = "Repositories that the last poll could not read, or found wholly empty"
        return [Sample("despina_repository_outages", "gauge", meaning, len(self._outages))]

    async def _run(self) -> None:
        """Runs until it is cancelled."""
        unconfirmed: dict[str, object] = {}
        while True:
            await self._engine.clock.sleep(min(self._interval, _SECOND_LOOK) if unconfirmed else self._interval)
            try:
                unconfirmed = await self._poll(unconfirmed)
            except Exception:
                log.exception("polling the model repository failed")

    async def _poll_now(self, call: PollRepositories) -> None:
        """The caller says that the files are whole, so the two looks need no time between them."""
        await self._poll(await self._poll({}))
        await self._tasks.wait()

    async def _poll(self, before: dict[str, object]) -> dict[str, object]:
        """Act on the changes that look as they did at the last poll, and return how the others look."""
        manager = self._manager
        operation = manager.operation("missing" if manager.lazy else "none")
        operation.listing, requests = await manager.access.run(self._scan, self._followed())
        self._suspect_empty(operation.listing, requests)
        self._report(operation.listing.outages)
        unconfirmed: dict[str, object] = {}
        loads = []
        for key, change in self._changes(operation, operation.listing, requests).items():
            look = None if change is None else (change.expected_stamp, change.conflict)
            if key not in before or before[key] != look:
                unconfirmed[key] = look
            elif change is not None:
                loads.append(change)
            else:
                log.info("model '%s' has gone from the repository", key)
                self._tasks.spawn(manager.unload(self._registry.records[key]))
        if loads:
            # Not awaited: one slow load must not hold up the other models' changes.
            self._tasks.spawn(manager.load(operation, loads))
        return unconfirmed

    def _followed(self) -> set[str] | None:
        """The names to look at, if not all. A model that waits for its first request is read when that comes."""
        if not self._manager.lazy:
            return None
        return {record.name for record in self._registry.records.values() if record.wanted} | self._manager.pinned

    def _scan(self, names: set[str] | None) -> tuple[Listing, list[LoadRequest]]:
        access = self._manager.access
        listing = access.repositories.scan()
        return listing, [
            request._replace(expected_stamp=request.stored.stamp() if request.stored else None)
            for name in listing.models
            if names is None or name in names
            for request in access.requests_for(name, listing)
        ]

    def _suspect_empty(self, listing: Listing, requests: list[LoadRequest]) -> None:
        """A lost mount looks like an empty folder. So one that served models until now is an outage."""
        if not listing.empty:
            return
        present = {request.key for request in requests}
        for record in self._registry.records.values():
            if record.wanted and record.key not in present and record.namespace in listing.empty:
                listing.outages[record.namespace] = Unavailable(
                    f"the model repository {record.namespace} is wholly empty, as when a mount is lost"
                )

    def _changes(self, operation: Operation, listing: Listing, requests: list[LoadRequest]) -> Changes:
        records = self._registry.records
        changes: Changes = {}
        for request in requests:
            record = records.get(request.key)
            if record is None or (_at_rest(record, operation) and self._differs(record, request, listing)):
                changes[request.key] = request
        present = {request.key for request in requests}
        for record in records.values():
            gone = record.wanted and record.key not in present
            if gone and _at_rest(record, operation) and listing.covers(record.namespace):
                changes[record.key] = None
        return changes

    def _differs(self, record: ModelRecord, request: LoadRequest, listing: Listing) -> bool:
        if request.conflict:
            return record.failure != request.conflict
        evicted = not record.wanted and self._manager.lazy and record.name not in self._manager.pinned
        return record.stamp != request.expected_stamp and not evicted and listing.covers(record.namespace)

    def _report(self, outages: dict[str, Error]) -> None:
        for name, error in outages.items():
            # Each new fault in a file is worth a line. A store's errors may differ at every try.
            new_fault = isinstance(error, InvalidArgument) and error.message != self._outages.get(name)
            if new_fault or name not in self._outages:
                log.error("%s; its loaded models go on serving", error.message)
        for name in self._outages.keys() - outages.keys():
            log.info("the model repository %s can be read again", name)
        self._outages = {name: error.message for name, error in outages.items()}


def _at_rest(record: ModelRecord, operation: Operation) -> bool:
    """Whether it has not changed since before this poll's scan, which would otherwise be out of date for it."""
    return not record.changing and record.changed_at < operation.started
