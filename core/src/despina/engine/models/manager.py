"""Loads and unloads models in the right order: one change to a model at a time, and members before ensembles."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from despina.base.errors import Code, Error, InvalidArgument, Unavailable, as_error, error_for, quote
from despina.base.tasks import Tasks
from despina.base.timers import SECOND, Timer
from despina.config.file import config_text, parse_text
from despina.engine.execution.ensemble import Ensemble
from despina.engine.models.loader import LoaderContext
from despina.engine.models.operation import FilesChangingError, LoadRequest, Operation, RepositoryAccess
from despina.engine.models.overrides import standing_override
from despina.engine.models.registry import ModelRegistry
from despina.engine.models.snapshot import ModelSnapshot, take_snapshot
from despina.engine.models.states import UNPUBLISHED, ModelRecord
from despina.engine.models.transaction import LoadTransaction
from despina.engine.models.unloader import UNLOADED, Unloader
from despina.repository.advice import fatal_fault
from despina.repository.local import LocalModel

log = logging.getLogger("despina")

FORGET_AFTER = 60  # Seconds for which the index still says what became of a model whose folder has gone.


class ModelManager:
    """The only way to change what is loaded.

    Control calls and plugins say which models they want, with `load`, `unload` and `evict`. The manager
    reads each model's files, loads an ensemble's members first, and runs a `LoadTransaction` under the model's lock.
    """

    def __init__(self, registry: ModelRegistry, context: LoaderContext) -> None:
        self.access = RepositoryAccess(context.repository)
        self.lazy = False
        """Whether models wait to be asked for, instead of loading at start or when a poll finds them."""
        self.polled = False
        """Set by the plugin that follows the repositories. Without one, poll mode is refused."""
        self.pinned: frozenset[str] = frozenset()
        """The names of the models that load at start, and stay, even so."""
        self._registry = registry
        self._context = context
        self._clock = context.clock
        self._unloader = Unloader(registry, context.clock)
        self._build_slots = asyncio.Semaphore(context.repository.model_load_thread_count)
        # Apart from the build slots, so that a change that builds nothing does not wait for those that do.
        self._read_slots = asyncio.Semaphore(context.repository.model_load_thread_count)
        self._tasks = Tasks()
        self._forget_timer = Timer(lambda: self._tasks.spawn(self._forget_gone()), context.clock)
        self._closed = False

    def operation(self, members: Literal["all", "missing", "none"], *, demanded: bool = False) -> Operation:
        return Operation(members, self._clock.now(), demanded)

    async def resolve(self, operation: Operation, name: str) -> list[LoadRequest]:
        """What a name means. Raises if that is nothing, and a repository that could not be read may be why."""
        listing = await self.access.find(name, operation)
        requests = {request.key: request for request in self.access.requests_for(name, listing)}
        for record in self._registry.named(name):
            if record.override is not None and record.override.upload is not None:
                requests.setdefault(record.key, LoadRequest(record.key, record.name, None))
        if not requests and listing.outages:
            raise Unavailable(f"failed to load {quote(name)}, {next(iter(listing.outages.values())).message}")
        return list(requests.values())

    async def versions_to_load(self, request: LoadRequest) -> list[int]:
        """The versions that a load would serve, found without loading any. Raises if the load would not get so far."""
        # Reading leaves notes on a record, which polling and the unloader must not find on the model's own.
        draft = ModelRecord(request.key, request.name)
        if (record := self._registry.records.get(request.key)) is not None:
            draft.override, draft.selection = record.override, record.selection

        def read() -> list[int]:
            try:
                return list(self._take_snapshot(draft, request).folders)
            finally:
                for folder in draft.scratch.keys() - {draft.override and draft.override.upload}:
                    shutil.rmtree(folder, ignore_errors=True)

        return await self.access.run(read)

    # Loading.

    async def load(self, operation: Operation, requests: Iterable[LoadRequest]) -> dict[str, Error]:
        """Load or reload these models and the members that they need. Returns the failures, by key."""
        if self._closed:
            raise Unavailable("Server is stopping")
        # A caller that hangs up must not leave a load half done.
        task = self._tasks.spawn(self._load_all(operation, list(requests)))
        await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable("Server is stopping")
        return task.result()

    async def _load_all(self, operation: Operation, requests: list[LoadRequest]) -> dict[str, Error]:
        tasks = {request.key: self._load_once(operation, request) for request in requests}
        records = [self._registry.records[key] for key in tasks]
        if tasks:
            await asyncio.wait(tasks.values())
        for record in records:
            record.implicit = False
        if operation.demanded:
            # An ensemble that is loading may be waiting, through a warm-up, for the requests that wait for this.
            self._tasks.spawn(self._rebuild_ensembles(operation))
        else:
            await self._rebuild_ensembles(operation)
        return {key: as_error(error) for key, task in tasks.items() if (error := task.exception()) is not None}

    def _load_once(self, operation: Operation, request: LoadRequest) -> asyncio.Task[None]:
        if request.key not in operation.loads:
            record = self._registry.add(request.key, request.name, request.stored.namespace if request.stored else "")
            operation.loads[request.key] = self._start_load(operation, record, request)
        return operation.loads[request.key]

    def _start_load(self, operation: Operation, record: ModelRecord, request: LoadRequest | None) -> asyncio.Task[None]:
        def ended(_: object) -> None:
            record.loads_queued -= 1
            self._changed(record)

        record.loads_queued += 1
        task = self._tasks.spawn(self._load(operation, record, request))
        task.add_done_callback(ended)
        return task

    async def _load(self, operation: Operation, record: ModelRecord, request: LoadRequest | None) -> None:
        """With no request, an ensemble is built again from its last snapshot, to follow its members."""
        async with record.lock:
            if request is None and not (record.wanted and record.ensemble_snapshot):
                return
            before, was_wanted = (record.serving, record.live), record.wanted
            record.wanted = True
            if request is not None and request.expected_stamp is None:
                record.demanded = operation.demanded
            reason = ""
            try:
                snapshot = record.ensemble_snapshot if request is None else await self._read(operation, record, request)
                assert snapshot is not None
                async with self._yielding_to_unload(record):
                    await self._apply(operation, record, snapshot, request)
            except FilesChangingError:
                record.stamp = None
            except Exception as exception:
                if request is not None and request.change is not None:
                    record.wanted = was_wanted
                code, reason = self._record_failure(record, request, exception)
                if any(isinstance(each, Ensemble) and not each.outputs_still_fit() for each in record.serving.values()):
                    self._unloader.withdraw(record, reason, keep_selection=True)
                raise error_for(code, f"failed to load '{record.name}', {reason}") from None
            finally:
                record.abandon(record.in_state(*UNPUBLISHED), reason)
                record.awaited_members, record.changed_at = frozenset(), self._clock.now()
                record.needed.clear()
                self._unloader.tidy(record)
        if (record.serving, record.live) != before:
            operation.changed.add(record.name)

    @contextlib.asynccontextmanager
    async def _yielding_to_unload(self, record: ModelRecord) -> AsyncIterator[None]:
        """Nothing tells a slow load from one that hangs. But an unload need not wait for the end of either."""
        limit, tasks = self._context.hangs.limit(0), Tasks()

        async def interrupt() -> None:
            log.warning("model '%s' has been loading for %g s; unloading it ends the load", record.name, limit)
            await record.unload_waits.wait()
            scope.reschedule(0)

        timer = Timer(lambda: tasks.spawn(interrupt()), self._clock)
        if limit:
            timer.start(limit)
        try:
            async with asyncio.timeout(None) as scope:
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise Unavailable("it was unloaded before it had finished loading") from None
        finally:
            timer.cancel()
            tasks.cancel()

    async def _read(self, operation: Operation, record: ModelRecord, request: LoadRequest) -> ModelSnapshot:
        if request.override is not None and request.override.upload is not None:
            record.scratch[request.override.upload] = None
        stored = request.stored
        if stored is not None and record.changed_at > operation.started:
            # What was looked up before another load ended could undo that load, so look again.
            found = (await self.access.find(record.name)).models.get(record.name, ())
            stored = next((each for each in found if each.place == stored.place), None)
        async with self._read_slots:
            snapshot = await self.access.run(self._take_snapshot, record, request._replace(stored=stored))
        if snapshot.steps:
            self._registry.ensembles.add(record)
            # What the repository holds may load once a member arrives. What a call asked for gets one chance.
            if request.override is None and request.change is None:
                record.ensemble_snapshot = snapshot
        if not record.serving:
            for number in snapshot.folders:
                record.begin_loading(number)
        return snapshot

    def _take_snapshot(self, record: ModelRecord, request: LoadRequest) -> ModelSnapshot:
        """It blocks."""
        context = self._context
        stamp = record.stamp = None if request.stored is None else request.stored.stamp()
        if request.expected_stamp is not None and stamp != request.expected_stamp:
            raise FilesChangingError
        if request.conflict:
            raise InvalidArgument(request.conflict)
        override = standing_override(request.override, record.override, stamp)
        uploaded = None if override is None else override.stored(record.name)
        stored = uploaded or request.stored
        if stored is None:
            raise InvalidArgument("failed to poll from model repository: its folder has gone")
        source = stored.open()
        if source.scratch is not None:
            record.scratch[source.scratch] = None
        path = source.config_path(context.repository.model_config_name)
        text = config_text(path) if override is None else ""
        if isinstance(stored, LocalModel):
            directory = Path(context.hosting.backend_directory)
            if fault := fatal_fault(source, path, text, context.backends, directory, bool(context.gpus)):
                raise InvalidArgument(fault)
        return take_snapshot(
            stored,
            source,
            parse_text(text, str(path)) if override is None else override.file,
            context.plugins,
            override=override,
            current=record.selection,
            change=request.change,
            serving=bool(record.serving),
        )

    async def _apply(
        self, operation: Operation, record: ModelRecord, snapshot: ModelSnapshot, request: LoadRequest | None
    ) -> None:
        members = await self._load_members(operation, record, snapshot)
        self._refuse_cycle(record, lambda each: each.awaited_members | (each.members if each.serving else frozenset()))
        transaction = LoadTransaction(
            record,
            snapshot,
            members,
            context=self._context,
            registry=self._registry,
            access=self.access,
            unloader=self._unloader,
        )
        slot = contextlib.nullcontext() if members else self._build_slot(record)
        await transaction.run(slot, None if request is None else request.expected_stamp)
        record.members, record.failure = frozenset(members), ""
        record.ensemble_snapshot = snapshot if members else None

    @contextlib.asynccontextmanager
    async def _build_slot(self, record: ModelRecord) -> AsyncIterator[None]:
        """One of `--model-load-thread-count` turns to build. A model that another load needs does not wait for one."""
        taking, needed = asyncio.create_task(self._build_slots.acquire()), asyncio.create_task(record.needed.wait())
        try:
            await asyncio.wait([taking, needed], return_when=asyncio.FIRST_COMPLETED)
            yield
        finally:
            needed.cancel()
            if not taking.cancel():
                self._build_slots.release()

    def _record_failure(
        self, record: ModelRecord, request: LoadRequest | None, exception: Exception
    ) -> tuple[Code, str]:
        """Returns the code and the reason for the caller."""
        if not isinstance(exception, (Error, OSError)):
            log.exception("loading model '%s' raised", record.name)
        error = as_error(exception)
        message = error.message
        place = request.stored.place if request and request.stored and not request.override else record.name
        for scratch in record.scratch:
            message = message.replace(str(scratch / record.name), place)
        if message != record.failure or request is not None:
            log.error("failed to load '%s': %s", record.name, message)
        refused_change = request is not None and request.change is not None
        if not refused_change:
            record.failure = message
        if refused_change or error.code is Code.UNAVAILABLE:
            record.stamp = None  # The same files may load next time, so a poll should try them again.
        # Whatever else a model raises, the fault is in what was asked to be loaded.
        return error.code if error.code in (Code.UNSUPPORTED, Code.UNAVAILABLE) else Code.INVALID_ARG, message

    # Ensembles and their members.

    async def _load_members(self, operation: Operation, record: ModelRecord, snapshot: ModelSnapshot) -> list[str]:
        """Returns the key of each step's model."""
        serves = self._registry.serves
        requests = [await self._resolve_member(operation, record, step) for step in snapshot.steps]
        record.awaited_members = frozenset(request.key for request in requests)
        # Two ensembles that contain each other would wait for each other's lock.
        self._refuse_cycle(record, lambda each: each.awaited_members)
        tasks = {
            request.key: self._load_once(operation, request)
            for request in requests
            if request.key in operation.loads
            or operation.members == "all"
            or (operation.members == "missing" and not serves(request.key))
        }
        if tasks:
            await asyncio.wait(tasks.values())
        for request in requests:
            if not serves(request.key):
                error = tasks[request.key].exception() if request.key in tasks else None
                message = f"ensemble '{record.name}' depends on '{request.name}', which is not loaded"
                kind = Unavailable if isinstance(error, Unavailable) else InvalidArgument
                raise kind(f"{message}: {error}" if error else message)
        return [request.key for request in requests]

    async def _resolve_member(self, operation: Operation, record: ModelRecord, step: dict[str, Any]) -> LoadRequest:
        name = step["model_name"]
        # A model goes on serving while its folder is away.
        known = {each.key: LoadRequest(each.key, name, None) for each in self._registry.named(name) if each.serving}
        try:
            known |= {request.key: request for request in await self.resolve(operation, name)}
        except Unavailable:
            if not known:
                raise
        for namespace in (step["model_namespace"].rstrip("/"), record.namespace):
            if namespace and (key := f"{namespace}::{name}") in known:
                return known[key]
        if len(known) != 1:
            where = f"{len(known)} other repositories have; set model_namespace" if known else "no repository has"
            raise InvalidArgument(f"ensemble '{record.name}' depends on {quote(name)}, which {where}")
        return known.popitem()[1]

    def _refuse_cycle(self, start: ModelRecord, members_of: Callable[[ModelRecord], Iterable[str]]) -> None:
        chains, seen = [[start]], {start}
        for chain in chains:
            for member in filter(None, map(self._registry.records.get, members_of(chain[-1]))):
                if member is start:
                    names = " -> ".join(each.name for each in (*chain, start))
                    raise InvalidArgument(f"circular dependency between ensembles: {names}")
                if member not in seen:
                    seen.add(member)
                    chains.append([*chain, member])

    async def _rebuild_ensembles(self, operation: Operation) -> None:
        """Check again the ensembles whose members have changed, and bring back those that were waiting for one."""
        done = set(operation.loads)
        while operation.changed:
            stale = [each for each in self._registry.ensembles if each.key not in done and self._stale(each, operation)]
            operation, done = self.operation("none"), set()
            if stale:
                await asyncio.wait([self._start_load(operation, ensemble, None) for ensemble in stale])

    def _stale(self, ensemble: ModelRecord, operation: Operation) -> bool:
        if not ensemble.wanted or ensemble.ensemble_snapshot is None:
            return False
        # One that lost members to an unload is not at fault, and waits quietly until it has them all.
        if not (ensemble.failure or ensemble.changing or all(map(self._registry.serves, ensemble.members))):
            return False
        return any(step["model_name"] in operation.changed for step in ensemble.ensemble_snapshot.steps)

    # Unloading.

    async def unload(self, record: ModelRecord, *, dependents: bool = False, still_wanted: bool = False) -> None:
        """New requests are refused from here on. Those that were accepted finish in the background.

        Ensembles that use the model go with it, but are `still_wanted`, and so return when it does.
        """
        record.unload_waits.set()
        async with record.lock:
            record.unload_waits.clear()
            record.wanted, record.failure, record.changed_at = still_wanted, "", self._clock.now()
            if not still_wanted:
                record.override = record.ensemble_snapshot = record.stamp = None
                record.implicit = True
            self._unloader.withdraw(record, UNLOADED, keep_selection=still_wanted)
        self._changed(record)
        for ensemble in self._registry.ensembles_using(record):
            await self.unload(ensemble, still_wanted=True)
        if dependents:
            for member in filter(None, map(self._registry.records.get, record.members)):
                if member.implicit and not self._registry.ensembles_using(member):
                    await self.unload(member, dependents=True)

    def evict(self, record: ModelRecord, reason: str) -> None:
        """Unload a model that is not `changing`, but keep its override and its selection for its next load."""
        assert not record.changing
        record.wanted, record.failure, record.changed_at = False, "", self._clock.now()
        self._unloader.withdraw(record, reason, keep_selection=True)
        self._changed(record)

    def _changed(self, record: ModelRecord) -> None:
        self._registry.changes.notify()
        if not record.serving and self._forget_timer.when is None and not self._closed:
            self._forget_timer.start(FORGET_AFTER)

    async def _forget_gone(self) -> None:
        """Free the records of models that are not loaded, and that no repository has any more."""
        if any(record.is_vacant for record in self._registry.records.values()):
            listing = await self.access.scan()
            present = {each.key for name in listing.models for each in self.access.requests_for(name, listing)}
            for record in list(self._registry.records.values()):
                if not record.is_vacant or record.key in present:
                    continue
                overdue = self._clock.now() - record.changed_at >= FORGET_AFTER * SECOND
                if overdue and listing.covers(record.namespace):
                    self._registry.forget(record)
                else:
                    self._changed(record)
        for record in self._registry.records.values():
            if record.versions and not record.serving:
                self._changed(record)  # It is still draining, so look again later.

    async def close(self, timeout: float) -> None:
        """Abandon loads in progress, and close every model without waiting for its requests."""
        self._closed = True
        self._forget_timer.cancel()
        self.access.stop()
        while self._tasks:
            self._tasks.cancel()
            await asyncio.wait(self._tasks)
        await self._unloader.close(timeout)
        await self.access.close()
