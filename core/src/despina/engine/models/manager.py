"""Loads and unloads models in the right order: one change to a model at a time, and members before ensembles."""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, TypeVar

from despina.base.errors import Code, Error, InvalidArgument, Unavailable, as_error, error_for, quote
from despina.builtin.on_demand.budget import MemoryBudget
from despina.builtin.private_copies import Copies
from despina.engine.models.operation import Operation, Target, UnsettledError, targets_of
from despina.engine.models.registry import ModelRecord
from despina.engine.models.snapshot import Reading, read, standing
from despina.engine.models.transaction import LoadTransaction
from despina.engine.models.unloader import Unloader, spawn
from despina.repository.foreign import never_loads
from despina.repository.local import LocalModel
from despina.repository.repositories import Listing

if TYPE_CHECKING:
    from despina.engine.engine import Engine

log = logging.getLogger("despina")

T = TypeVar("T")


class ModelManager:
    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._settings = settings = engine.repository
        self._registry = engine.registry
        self._slots = asyncio.Semaphore(settings.model_load_thread_count)
        # Apart from the slots, so that a change that builds nothing does not wait for those that do.
        self._readers = asyncio.Semaphore(settings.model_load_thread_count)
        # Apart from the loop's own pool, which a few slow downloads would fill.
        self._pool = concurrent.futures.ThreadPoolExecutor(2 * settings.model_load_thread_count + 4, "repository")
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False
        self.copies = Copies()
        self.retirement = Unloader(engine.registry, self.copies)
        self.residency = MemoryBudget(settings, engine.registry, self.retirement)

    async def blocking(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._closed:
            raise Unavailable("Server is stopping")
        return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    @contextlib.asynccontextmanager
    async def slot(self, entry: ModelRecord) -> AsyncIterator[None]:
        """A turn to build. A model that another load needs does not wait for one."""
        taking, needed = asyncio.create_task(self._slots.acquire()), asyncio.create_task(entry.needed.wait())
        try:
            await asyncio.wait([taking, needed], return_when=asyncio.FIRST_COMPLETED)
            yield
        finally:
            needed.cancel()
            if not taking.cancel():
                self._slots.release()

    async def find(self, name: str) -> Listing:
        return await self.blocking(self.engine.repositories.find, name)

    async def targets(self, operation: Operation, name: str) -> list[Target]:
        """What a name means. Raises if that is nothing, and a repository that could not be read may be why."""
        listing = await operation.look_up(name, self.find)
        targets = {target.key: target for target in targets_of(name, listing, self._settings.model_namespacing)}
        for entry in self._registry.named(name):
            if entry.override is not None and entry.override.upload is not None:
                targets.setdefault(entry.key, Target(entry.key, entry.name, None))
        for outage in () if targets else listing.outages.values():
            raise Unavailable(f"failed to load {quote(name)}, {outage.message}")
        return list(targets.values())

    async def load(self, operation: Operation, targets: Iterable[Target]) -> dict[str, Error]:
        """Load these models and the members that they need. Returns the failures."""
        if self._closed:
            raise Unavailable("Server is stopping")
        # A caller that hangs up must not leave a load half done.
        task = spawn(self._tasks, self._load_all(operation, list(targets)))
        await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable("Server is stopping")
        return task.result()

    async def _load_all(self, operation: Operation, targets: list[Target]) -> dict[str, Error]:
        tasks = {target.key: self._once(operation, target) for target in targets}
        if tasks:
            await asyncio.wait(tasks.values())
        for key in tasks:
            self._registry.entries[key].implicit = False
        if operation.demanded:
            # An ensemble that is loading may be waiting, through a warm-up, for the requests that wait for this.
            spawn(self._tasks, self._follow(operation))
        else:
            await self._follow(operation)
        return {key: as_error(error) for key, task in tasks.items() if (error := task.exception()) is not None}

    def _once(self, operation: Operation, target: Target) -> asyncio.Task[None]:
        if target.key not in operation.loads:
            entry = self._registry.enter(target.key, target.name, target.stored.namespace if target.stored else "")
            operation.loads[target.key] = spawn(self._tasks, self._load(operation, entry, target))
        return operation.loads[target.key]

    async def _load(self, operation: Operation, entry: ModelRecord, target: Target | None) -> None:
        """With no target, an ensemble is only wired again."""
        async with entry.lock:
            if target is None and not (entry.wanted and entry.reading):
                return
            before, wanted, entry.wanted = (entry.serving, entry.live), entry.wanted, True
            try:
                if target is not None and target.settled is None:
                    entry.demanded = operation.demanded
                reading = entry.reading if target is None else await self._read(operation, entry, target)
                assert reading is not None
                await self._change(operation, entry, reading, target)
            except UnsettledError:
                entry.stamp = None
                entry.others = {version: row for version, row in entry.others.items() if row[0] != "LOADING"}
            except Exception as exception:
                if target is not None and target.move is not None:
                    entry.wanted = wanted
                raise self._failed(entry, target, exception) from None
            finally:
                entry.awaits, entry.changed = frozenset(), monotonic_ns()
                entry.needed.clear()
                self.retirement.tidy(entry)
        if (entry.serving, entry.live) != before:
            operation.changed.add(entry.name)

    async def _read(self, operation: Operation, entry: ModelRecord, target: Target) -> Reading:
        if target.override is not None and target.override.upload is not None:
            entry.scratch.add(target.override.upload)
        stored = target.stored
        if stored is not None and entry.changed > operation.started:
            # What was looked up before another load ended could undo that load.
            found = (await self.find(entry.name)).models.get(entry.name, ())
            stored = next((each for each in found if each.place == stored.place), None)
        async with self._readers:
            reading = await self.blocking(self._look, entry, target._replace(stored=stored))
        if reading.steps:
            self._registry.ensembles.add(entry)
            # What the repository holds may load once a member arrives. What a call asked for gets one chance.
            entry.reading = entry.reading if target.override or target.move else reading
        if not entry.serving:
            entry.others |= dict.fromkeys(reading.folders, ("LOADING", ""))
        return reading

    def _look(self, entry: ModelRecord, target: Target) -> Reading:
        stamp = entry.stamp = None if target.stored is None else target.stored.stamp()
        if target.settled is not None and stamp != target.settled:
            raise UnsettledError
        if target.conflict:
            raise InvalidArgument(target.conflict)
        override = standing(target.override, entry.override, stamp)
        stored = (override and override.stored(entry.name)) or target.stored
        if stored is None:
            raise InvalidArgument("failed to poll from model repository: its folder has gone")
        source = stored.open()
        if source.scratch is not None:
            entry.scratch.add(source.scratch)
        if override is None and isinstance(stored, LocalModel):
            engine, path = self.engine, source.config_path(self._settings.model_config_name)
            directory = Path(engine.hosting.backend_directory)
            if fault := never_loads(source, path, engine.backends, directory, bool(engine.gpus)):
                raise InvalidArgument(fault)
        return read(stored, source, self._settings.model_config_name, override, entry.choice, target.move)

    async def _change(self, operation: Operation, entry: ModelRecord, reading: Reading, target: Target | None) -> None:
        members = await self._load_members(operation, entry, reading)
        self._refuse_cycle(entry, lambda each: each.awaits | (each.members if each.serving else frozenset()))
        await LoadTransaction(self, entry, reading, members, target and target.settled).run()
        entry.members, entry.failure = frozenset(members), ""
        entry.reading = reading.applied() if members else None

    async def _load_members(self, operation: Operation, entry: ModelRecord, reading: Reading) -> list[str]:
        """The key of each step's model."""
        targets = [await self._member(operation, entry, step) for step in reading.steps]
        entry.awaits = frozenset(target.key for target in targets)
        # Two ensembles that contain each other would wait for each other's lock.
        self._refuse_cycle(entry, lambda each: each.awaits)
        tasks = {
            target.key: self._once(operation, target)
            for target in targets
            if target.key in operation.loads
            or operation.members == "all"
            or (operation.members == "missing" and not self._serves(target.key))
        }
        if tasks:
            await asyncio.wait(tasks.values())
        for target in targets:
            if not self._serves(target.key):
                error = tasks[target.key].exception() if target.key in tasks else None
                message = f"ensemble '{entry.name}' depends on '{target.name}', which is not loaded"
                kind = Unavailable if isinstance(error, Unavailable) else InvalidArgument
                raise kind(f"{message}: {error}" if error else message)
        return [target.key for target in targets]

    def _serves(self, key: str) -> bool:
        return key in self._registry.entries and bool(self._registry.entries[key].serving)

    async def _member(self, operation: Operation, entry: ModelRecord, step: dict[str, Any]) -> Target:
        name = step["model_name"]
        # A model goes on serving while its folder is away.
        known = {each.key: Target(each.key, name, None) for each in self._registry.named(name) if each.serving}
        try:
            known |= {target.key: target for target in await self.targets(operation, name)}
        except Unavailable:
            if not known:
                raise
        for namespace in (step["model_namespace"].rstrip("/"), entry.namespace):
            if namespace and (key := f"{namespace}::{name}") in known:
                return known[key]
        if len(known) != 1:
            where = f"{len(known)} other repositories have; set model_namespace" if known else "no repository has"
            raise InvalidArgument(f"ensemble '{entry.name}' depends on {quote(name)}, which {where}")
        return known.popitem()[1]

    def _refuse_cycle(self, start: ModelRecord, edges: Callable[[ModelRecord], Iterable[str]]) -> None:
        chains, seen = [[start]], {start}
        for chain in chains:
            for member in filter(None, map(self._registry.entries.get, edges(chain[-1]))):
                if member is start:
                    names = " -> ".join(each.name for each in (*chain, start))
                    raise InvalidArgument(f"circular dependency between ensembles: {names}")
                if member not in seen:
                    seen.add(member)
                    chains.append([*chain, member])

    def _failed(self, entry: ModelRecord, target: Target | None, exception: Exception) -> Error:
        if not isinstance(exception, (Error, OSError)):
            log.exception("loading model '%s' raised", entry.name)
        error = as_error(exception)
        message = self.copies.explain(error.message)
        for scratch in entry.scratch:
            place = target.stored.place if target and target.stored and not target.override else entry.name
            message = message.replace(str(scratch / entry.name), place)
        moved = target is not None and target.move is not None
        if message != entry.failure or target is not None:
            log.error("failed to load '%s': %s", entry.name, message)
        # A rollout that is refused changes nothing.
        entry.failure = entry.failure if moved else message
        if moved or error.code is Code.UNAVAILABLE:
            entry.stamp = None  # The same files may load next time.
        for version, (state, _) in entry.others.items():
            if state == "LOADING":
                entry.others[version] = ("UNAVAILABLE", message)
        # Whatever else a model raises, the fault is in what was asked to be loaded.
        code = error.code if error.code in (Code.UNSUPPORTED, Code.UNAVAILABLE) else Code.INVALID_ARG
        return error_for(code, f"failed to load '{entry.name}', {message}")

    async def _follow(self, operation: Operation) -> None:
        """Check again the ensembles whose members have changed, and bring back those that were waiting for one."""
        done = set(operation.loads)
        while operation.changed:
            users = [user for user in self._registry.ensembles if user.key not in done and self._stale(user, operation)]
            operation, done = Operation("none"), set()
            if users:
                await asyncio.wait([spawn(self._tasks, self._load(operation, user, None)) for user in users])

    def _stale(self, user: ModelRecord, operation: Operation) -> bool:
        steps = user.reading.steps if user.reading and user.wanted else ()
        # One that lost members to an unload is not at fault, and waits quietly until it has them all.
        complete = bool(user.failure) or user.lock.locked() or all(map(self._serves, user.members))
        return complete and any(step["model_name"] in operation.changed for step in steps)

    async def unload(self, entry: ModelRecord, *, dependents: bool = False, wanted: bool = False) -> None:
        """New requests are refused from here on. Those accepted finish in the background."""
        async with entry.lock:
            entry.wanted, entry.failure, entry.changed = wanted, "", monotonic_ns()
            if not wanted:
                entry.override = entry.choice = entry.reading = entry.stamp = entry.live = entry.rollout = None
                entry.implicit = True
            self.retirement.withdraw(entry, "unloaded")
        for user in self._registry.users(entry):
            await self.unload(user, wanted=True)
        for member in map(self._registry.entries.__getitem__, entry.members if dependents else ()):
            if member.implicit and not self._registry.users(member):
                await self.unload(member, dependents=True)

    async def close(self, timeout: float) -> None:
        """Abandon loads in progress, and close every model without waiting for its requests."""
        self._closed = True
        self.copies.stop()
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        await self.retirement.close(timeout)
        await asyncio.to_thread(self.copies.close)
        self._pool.shutdown(wait=False, cancel_futures=True)
