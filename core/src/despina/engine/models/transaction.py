"""One load of one model: it builds new versions beside the old, then changes every version at once, or none."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from despina.base.errors import ConfigError, Error, InvalidArgument, as_error, error_for
from despina.config import check_file_names
from despina.discovery.manager import blame, survive
from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.config_checks import check_agents
from despina.engine.models.loader import LoaderContext, VersionLoader
from despina.engine.models.names import renaming
from despina.engine.models.observer import Load, LoadObserver
from despina.engine.models.operation import FilesChangingError, RepositoryAccess
from despina.engine.models.registry import ModelRegistry
from despina.engine.models.resizing import Resize
from despina.engine.models.snapshot import ModelSnapshot
from despina.engine.models.states import Event, LoadedVersion, ModelRecord, State
from despina.engine.models.unloader import UNLOADED, Unloader
from despina.engine.statistics.counters import Statistics
from despina.repository.advice import stand_ins, unread_config, with_stand_ins
from despina.repository.files import Stamp
from despina.repository.plan import Recipe, plan_load

log = logging.getLogger("despina")


_ROLLBACK_TIMEOUT = 30.0  # Seconds for a version that was built in vain to close.


class LoadTransaction:
    """Takes a model's wanted versions from LOADING to SERVING. `ModelManager` runs it under the model's lock.

    Until `_commit`, which cannot fail, nothing that it does is visible to a request. If it raises, it has closed all
    that it built, and the manager abandons those versions.
    """

    def __init__(
        self,
        record: ModelRecord,
        snapshot: ModelSnapshot,
        members: Sequence[str],
        *,
        context: LoaderContext,
        registry: ModelRegistry,
        access: RepositoryAccess,
        unloader: Unloader,
    ) -> None:
        """`members` has the key of each step's model."""
        self._record = record
        self._snapshot = snapshot
        self._members = members
        self._context = context
        self._registry = registry
        self._access = access
        self._unloader = unloader
        self._source = snapshot.source
        """The files to build from. An observer may replace them."""
        self._old = {version.number: version for version in record.in_state(State.SERVING)}
        self._resizes: list[Resize] = []
        # An ensemble is built again whenever a version of one of its members is.
        records = [registry.records[key] for key in members]
        wired = [(model.serial, member.live) for member in records for model in member.serving.values()]
        recipes = {
            number: Recipe.of(snapshot.file.config, (snapshot.stored.place, files, *wired))
            for number, files in snapshot.files.items()
        }
        loaded = {number: None if old.model.broken else old.recipe for number, old in self._old.items()}
        self._load = Load(record, snapshot, recipes, plan_load(recipes, loaded))
        self._observers = context.plugins.collect_by_plugin("despina_load", load=self._load)

    async def run(self, slot: contextlib.AbstractAsyncContextManager[None], expected_stamp: Stamp | None) -> None:
        """It builds inside `slot`, and only if the model's files still have `expected_stamp`."""
        plan, selection = self._load.plan, self._snapshot.selection
        try:
            if plan.build or plan.resize:
                await self._tell_observers(lambda observer: observer.before_build())
                async with slot:
                    await self._build(expected_stamp)
            warm = {version.number: version for version in self._record.in_state(State.WARM)}
            versions = {number: each for number, each in (self._old | warm).items() if number in self._load.recipes}
            models = {number: version.model for number, version in versions.items()}
            with blame(selection.plugin, "despina_select_versions"):
                selection.verify(models)
            await self._tell_observers(lambda observer: observer.before_commit(models))
            with blame(selection.plugin, "despina_select_versions"):
                await self._access.run(selection.save)
        except BaseException as error:
            await self._roll_back(_ROLLBACK_TIMEOUT if isinstance(error, Exception) else 0)
            if isinstance(error, (Error, OSError)):
                raise self._explained(as_error(error)) from None
            raise
        else:
            self._commit(list(versions.values()))
        finally:
            for plugin, observer in self._observers:
                with survive(plugin, "despina_load"):
                    observer.finished()

    async def _tell_observers(self, step: Callable[[LoadObserver], Awaitable[None]]) -> None:
        for plugin, observer in self._observers:
            with blame(plugin, "despina_load"):
                await step(observer)

    def _explained(self, error: Error) -> Error:
        if isinstance(error, ConfigError):
            error = InvalidArgument(self._snapshot.file.explain(error))
        message = error.message
        for plugin, observer in self._observers:
            with survive(plugin, "despina_load"):
                message = observer.explain(message)
        return error_for(error.code, message)

    async def _roll_back(self, timeout: float) -> None:
        closing = [version.model.close(timeout) for version in self._record.in_state(State.WARM)]
        await asyncio.gather(*closing, *(resize.abandon() for resize in self._resizes))

    async def _build(self, expected_stamp: Stamp | None) -> None:
        record, selection = self._record, self._snapshot.selection
        numbers = list(self._load.plan.build)
        for number in self._load.plan.resize:
            resize = await Resize.prepare(self._old[number].loader, self._snapshot.file)
            if resize is None:
                numbers.append(number)
            else:
                self._resizes.append(resize)
        if not numbers:
            return
        if expected_stamp is not None and await self._access.run(self._snapshot.stored.stamp) != expected_stamp:
            raise FilesChangingError  # A copy began while this load waited for its turn.
        await self._prepare_files(numbers)
        for number in numbers:
            version = record.begin_loading(number)
            try:
                await self._build_version(version)
            except Error as error:
                if not (number == selection.on_trial and selection.trial_may_fail and version.state is State.LOADING):
                    raise
                message = self._explained(error).message
                log.error("failed to load '%s' version %d, which is staged: %s", record.name, number, message)
                record.abandon([version], message)
        built = {version.number: version.model for version in record.in_state(State.WARM)}
        await self._tell_observers(lambda observer: observer.after_build(built))

    async def _prepare_files(self, numbers: list[int]) -> None:
        snapshot = self._snapshot
        config = snapshot.file.config
        if faults := [*check_file_names(config), *check_agents(config, self._context.plugins)]:
            raise faults[0]
        await self._access.run(snapshot.stored.fetch, snapshot.source, numbers)

        async def prepare(observer: LoadObserver) -> None:
            self._source = await observer.prepare_files(self._source, numbers)

        await self._tell_observers(prepare)

    async def _build_version(self, version: LoadedVersion) -> None:
        record, snapshot, number = self._record, self._snapshot, version.number
        # Statistics outlast a reload.
        statistics = self._old[number].model.statistics if number in self._old else Statistics()
        missing_files = await self._access.run(self._missing_files, number)
        folder = self._source.folder / snapshot.folders[number].relative_to(snapshot.source.folder)
        retries = self._context.repository.model_load_retry_count
        while True:
            loader = VersionLoader(
                self._context, record.key, self._source, snapshot.file, number, folder, statistics, self._members
            )
            try:
                model = await loader.run()
                break
            except Error as error:
                if not retries:
                    raise with_stand_ins(error, missing_files) from None
                retries -= 1
                log.warning("loading '%s' failed, and is tried again: %s", record.name, error.message)
        version.model, version.loader, version.recipe = model, loader, self._load.recipes[number]
        record.apply(version, Event.BUILT)
        if missing_files:
            log.warning("model '%s' has loaded, but %s", record.name, missing_files)
        if self._context.repository.model_namespacing:
            model.metric_labels["namespace"] = record.namespace
        await self._context.plugins.notify("despina_model_loaded", model=model)
        intercept(model, self._context)

    def _missing_files(self, number: int) -> str:
        """A clause about files that only stand for real ones, such as Git LFS pointers, or nothing."""
        snapshot = self._snapshot
        clause = stand_ins(snapshot.source.folder, snapshot.files[number])
        if not clause and snapshot.override is None:
            return unread_config(snapshot.source, snapshot.folders[number])
        return clause

    def _commit(self, versions: list[LoadedVersion]) -> None:
        record, snapshot = self._record, self._snapshot
        for resize in self._resizes:
            resize.commit()
        policy = snapshot.file.config.get("version_policy") or {"latest": {"num_versions": 1}}
        for version in versions:
            version.model.config["version_policy"] = policy
            version.recipe = self._load.recipes[version.number]
        was_live = None if record.live is None else record.serving.get(record.live)
        new = record.in_state(State.WARM)
        record.override = snapshot.override
        record.namespace = snapshot.stored.namespace or record.namespace
        for version in self._registry.publish(record, versions, snapshot.selection, UNLOADED):
            self._unloader.close_when_idle(record, version)
        for version in versions:
            meets_clients = version in new or version.number == record.live
            if was_live is not None and meets_clients and (change := renaming(was_live, version.model)):
                log.warning("model '%s' version %d differs from what was live: %s", record.name, version.number, change)
        for version in new:
            log.info("loaded '%s' version %d", record.name, version.number)
        for number in sorted(set(policy.get("specific", {}).get("versions", ())) - snapshot.folders.keys()):
            log.warning("model '%s' asks for version %d, which has no folder", record.name, number)


def intercept(model: ModelVersion, context: LoaderContext) -> None:
    """Put the plugins' interceptors before a version's queue, in place of any earlier ones."""
    model.entry_point = context.plugins.wrap("despina_intercept", model.enqueue, model=model)
