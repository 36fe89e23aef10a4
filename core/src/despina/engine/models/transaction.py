"""Carries out one model's plan: builds beside the old copies, then changes every version at once, or none."""

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING, NamedTuple

from despina.base.errors import ConfigError, Error, InvalidArgument, Unsupported, error_for
from despina.builtin.checksum.plugin import checked_versions, verify_checksums
from despina.builtin.rollouts.canary import check_trial, renaming
from despina.config import check_file_names
from despina.config.agents import check_agents
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.loader import Build
from despina.engine.models.operation import UnsettledError
from despina.engine.models.registry import ModelRecord
from despina.engine.models.resizing import Resize
from despina.engine.models.snapshot import Reading
from despina.engine.statistics.counters import Statistics
from despina.repository.files import Stamp, fingerprint
from despina.repository.plan import Plan, Recipe, plan
from despina.repository.source import ROLLOUT
from despina.repository.stand_ins import stand_ins, unread_config, with_stand_ins

if TYPE_CHECKING:
    from despina.engine.models.manager import ModelManager

log = logging.getLogger("despina")


class Copy(NamedTuple):
    recipe: Recipe
    build: Build


class LoadTransaction:
    def __init__(
        self,
        lifecycle: "ModelManager",
        entry: ModelRecord,
        reading: Reading,
        members: list[str],
        settled: Stamp | None,
    ) -> None:
        """`members` has the key of each step's model."""
        self._lifecycle = lifecycle
        self._engine = lifecycle.engine
        self._entry = entry
        self._reading = reading
        self._source = reading.source
        """The files to build from, which `_fetch` makes private."""
        self._members = members
        self._slot = contextlib.nullcontext() if members else lifecycle.slot(entry)
        self._settled = settled
        entries = self._engine.registry.entries
        wired = [(model.serial, entries[key].live) for key in members for model in entries[key].serving.values()]
        self._recipes = {
            version: Recipe.of(reading.file.config, (reading.stored.place, files, *wired))
            for version, files in reading.files.items()
        }
        self._built: dict[int, ModelVersion] = {}
        self._builds = {version: copy.build for version, copy in entry.copies.items()}
        self._resizes: list[Resize] = []

    async def run(self) -> None:
        entry, reading, residency = self._entry, self._reading, self._lifecycle.residency
        loaded = {v: None if model.broken else entry.copies[v].recipe for v, model in entry.serving.items()}
        steps = plan(self._recipes, loaded)
        try:
            if steps.build or steps.resize:
                await residency.expect(entry, reading, self._recipes)
                async with self._slot:
                    await self._prepare(steps)
            serving = {v: model for v, model in (entry.serving | self._built).items() if v in self._recipes}
            if (rollout := reading.rollout) is not None and rollout.staged is not None and rollout.staged in serving:
                check_trial(rollout, serving[rollout.live], serving[rollout.staged])
            if steps.build or steps.resize or steps.drop:
                await residency.confirm(entry, reading, self._recipes, {v: self._builds[v] for v in serving})
            if reading.persist and rollout != reading.filed:
                await self._lifecycle.blocking(self._write_rollout)
        except BaseException as error:
            timeout = 30 if isinstance(error, Exception) else 0
            await asyncio.gather(
                *(model.close(timeout) for model in self._built.values()), *(each.abandon() for each in self._resizes)
            )
            residency.restore(entry)
            raise
        self._commit(serving)

    def _write_rollout(self) -> None:
        reading = self._reading
        try:
            if reading.override is not None and reading.override.upload is not None:
                raise Unsupported(f"an uploaded model has no folder in the repository to keep {ROLLOUT} in")
            reading.stored.write(ROLLOUT, None if reading.rollout is None else reading.rollout.encode())
        except Error as error:
            advice = 'send "persist": false to make the change on this server alone, until it restarts'
            raise error_for(error.code, f"{error.message}; {advice}") from None

    async def _prepare(self, steps: Plan) -> None:
        entry, versions = self._entry, list(steps.build)
        for version in steps.resize:
            if (resize := await Resize.prepare(entry.copies[version].build, self._reading.file)) is None:
                versions.append(version)
            else:
                self._resizes.append(resize)
        if versions:
            await self._lifecycle.blocking(self._check_settled)
            await self._lifecycle.retirement.return_writes(entry)
            await self._lifecycle.blocking(self._fetch, versions)
        staged = self._reading.rollout and self._reading.rollout.staged
        for version in versions:
            try:
                self._built[version] = await self._build(version)
            except Error as error:
                # A replica that starts during a rollout must serve, whatever is wrong with the version on trial.
                if version != staged or entry.serving or self._reading.rollout != self._reading.filed:
                    raise
                message = self._lifecycle.copies.explain(error.message)
                log.error("failed to load '%s' version %d, which is staged: %s", entry.name, version, message)
                entry.others[version] = ("UNAVAILABLE", message)
        if versions:
            await self._lifecycle.retirement.return_writes(entry)

    def _check_settled(self) -> None:
        if self._settled is not None and self._reading.stored.stamp() != self._settled:
            raise UnsettledError  # A copy began while this load waited for its turn.

    def _fetch(self, versions: list[int]) -> None:
        reading, config = self._reading, self._reading.file.config
        in_place = not {"*", self._entry.name}.isdisjoint(self._engine.repository.load_in_place)
        try:
            for fault in (*check_file_names(config), *check_agents(config)):
                raise fault
            reading.stored.fetch(reading.source, {*versions, *checked_versions(config)})
            # A download or an upload is private already, and an ensemble reads nothing once it has loaded.
            if reading.source.scratch is None and not reading.steps and not in_place:
                self._source = self._lifecycle.copies.make(reading.source, versions, config, self._entry.scratch)
                assert self._source.scratch is not None
                self._entry.scratch.add(self._source.scratch)
            verify_checksums(self._source.folder, config)
        except ConfigError as error:
            raise InvalidArgument(reading.file.explain(error)) from None

    async def _build(self, version: int) -> ModelVersion:
        engine, entry, reading = self._engine, self._entry, self._reading
        statistics = entry.serving[version].statistics if version in entry.serving else Statistics()
        retries = engine.repository.model_load_retry_count
        absent = await self._lifecycle.blocking(stand_ins, reading.source.folder, reading.files[version])
        if not absent and reading.override is None:
            absent = await self._lifecycle.blocking(unread_config, reading.source, reading.folders[version])
        source = self._source
        folder = source.folder / reading.folders[version].relative_to(reading.source.folder)
        while True:
            build = VersionLoader(engine, source, reading.file, version, folder, statistics, self._members)
            files = None if source.scratch else await self._lifecycle.blocking(fingerprint, source, version)
            try:
                model = self._built[version] = await build.run()
                break
            except Error as error:
                if not retries:
                    raise with_stand_ins(error, absent) from None
                retries -= 1
                log.warning("loading '%s' failed, and is tried again: %s", entry.name, error.message)
        self._builds[version] = build
        if isinstance(model, BackendModel):
            model.drift.files = files
        if absent:
            log.warning("model '%s' has loaded, but %s", entry.name, absent)
        if engine.repository.model_namespacing:
            model.metric_labels["namespace"] = entry.namespace
        if engine.cache is not None:
            await engine.cache.attach(model)
        for observe in engine.registry.observers:
            observe(model)
        return model

    def _commit(self, serving: dict[int, ModelVersion]) -> None:
        entry, reading, old = self._entry, self._reading, self._entry.serving
        for resize in self._resizes:
            resize.commit()
        policy = reading.file.config.get("version_policy") or {"latest": {"num_versions": 1}}
        for model in serving.values():
            model.config["version_policy"] = policy
        rollout = reading.rollout
        if rollout != entry.rollout:
            log.info("model '%s': %s", entry.name, rollout or "its version_policy chooses the live version")
        entry.override, entry.choice, entry.rollout = reading.override, reading.choice, rollout
        entry.namespace = reading.stored.namespace or entry.namespace
        entry.copies = {version: Copy(self._recipes[version], self._builds[version]) for version in serving}
        entry.others = {version: row for version, row in entry.others.items() if version not in serving}
        was_live = None if entry.live is None else old.get(entry.live)
        self._engine.registry.publish(entry, serving)
        for version, model in serving.items():
            arrives = version in self._built or version == entry.live
            if was_live is not None and arrives and (change := renaming(was_live, model)):
                log.warning("model '%s' version %d differs from what was live: %s", entry.name, version, change)
        for version in self._built:
            log.info("loaded '%s' version %d", entry.name, version)
        asked = set(policy.get("specific", {}).get("versions", ()))
        asked.update([rollout.staged] if rollout is not None and rollout.staged is not None else [])
        for version in sorted(asked - reading.folders.keys()):
            log.warning("model '%s' asks for version %d, which has no folder", entry.name, version)
        for version, model in old.items():
            if serving.get(version) is not model:
                self._lifecycle.retirement.retire(entry, model, "unloaded")
