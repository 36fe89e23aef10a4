"""The engine's face: what frontends and clients can ask of it. Everything here runs on its loop."""

import asyncio
import copy
import functools
import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from despina.backend.names import as_properties
from despina.base.datatypes import BY_CONFIG_NAME
from despina.base.errors import Error, InvalidArgument, NotFound, Unavailable, error_for, quote, suggest
from despina.base.records import Callback, Request
from despina.base.settings import scoped_pairs
from despina.base.shapes import client_shape
from despina.base.timers import Clock
from despina.builtin.cache.responses import ResponseCache
from despina.builtin.cache.stores import open_store
from despina.builtin.on_demand.loading import Demand
from despina.builtin.rate_limiter.plugin import InstanceRateLimiter
from despina.builtin.rollouts.calls import Rollouts
from despina.builtin.shared_memory.regions import Regions
from despina.discovery.backends import discover
from despina.discovery.first_party import FIRST_PARTY
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.deadlocks import Deadlocks
from despina.engine.execution.model_version import ModelVersion
from despina.engine.gpus import discover_gpus
from despina.engine.models.load_deadlocks import check_loads
from despina.engine.models.manager import ModelManager
from despina.engine.models.operation import Operation, Target, key_of, targets_of
from despina.engine.models.overrides import read_override
from despina.engine.models.polling import Poller
from despina.engine.models.registry import ModelRecord, ModelRegistry
from despina.engine.models.unloader import spawn
from despina.engine.settings import HostingSettings, RepositorySettings, SharingSettings
from despina.engine.statistics.custom_metrics import Family
from despina.repository.repositories import Listing, Repositories
from despina.repository.scanning import printable
from despina.repository.source import is_model_name

log = logging.getLogger("despina")


class Engine:
    def __init__(
        self, paths: Sequence[str], repository: RepositorySettings, hosting: HostingSettings, sharing: SharingSettings
    ) -> None:
        """Each of `paths` is a repository, a model's folder or a model file."""
        self._paths = list(map(str, paths))
        self.repository = repository
        self.hosting = hosting
        self.backends = discover()
        self.gpus = () if hosting.device == "cpu" else discover_gpus()
        self.registry = ModelRegistry()
        store = open_store(sharing.cache_config)
        self.cache = None if store is None else ResponseCache(store, self.registry)
        self.turns = None if sharing.rate_limit == "off" else InstanceRateLimiter(sharing.capacities())
        self.regions = Regions(sharing.allow_client_shm)
        self.custom_metrics: dict[str, Family] = {}
        self.deadlocks = Deadlocks(functools.partial(check_loads, self.registry))
        self.clock = Clock()
        self.repositories = Repositories(())
        self._lifecycle = ModelManager(self)
        self._demand = Demand(self._lifecycle, self.registry) if repository.load_on_demand else None
        self.rollouts = Rollouts(self._lifecycle, self.registry, self._demand, self._check_rollouts)
        self._route = self.registry.route if self._demand is None else self._demand.route
        self._chores: set[asyncio.Task[None]] = set()
        self._overriding: set[asyncio.Task[Any]] = set()
        self._leaving = self._stopping = False

    async def start(self) -> dict[str, Error]:
        """Load what the settings ask for, and return the failures."""
        settings, lifecycle = self.repository, self._lifecycle
        self.repositories = await lifecycle.blocking(Repositories, settings.model_repository, self._paths)
        operation = Operation("all")
        listing = operation.listing = await lifecycle.blocking(self.repositories.scan)
        for outage in listing.outages.values():
            if settings.exit_on_error or settings.model_control_mode == "none":
                raise outage
            log.error("%s", outage.message)
        self._warn_of_strangers(listing)
        everything = settings.model_control_mode != "explicit" and not settings.load_on_demand
        names = listing.models if everything or settings.load_model == ("*",) else settings.load_model
        targets, failures = [], {}
        for name in dict.fromkeys([*names, *settings.pin_model]):
            targets += (found := targets_of(name, listing, settings.model_namespacing))
            if not found:
                failures[name] = _unknown(name, listing)
                log.error("%s", failures[name].message)
        failures |= await lifecycle.load(operation, targets)
        if settings.model_control_mode == "poll" and settings.repository_poll_secs:
            spawn(self._chores, Poller(lifecycle).run())
        if settings.model_idle_secs:
            spawn(self._chores, lifecycle.residency.unload_idle())
        return failures

    def _warn_of_strangers(self, listing: Listing) -> None:
        for flag, items in (("--hosting", self.hosting.hosting), ("--numpy", self.hosting.numpy)):
            for item in items:
                if (name := item.rpartition("=")[0]) and name not in listing.models:
                    log.warning("%s names model %s, which no repository has", flag, quote(name))
        for name in sorted({*self.repository.load_in_place} - {"*", *listing.models}):
            log.warning("--load-in-place names model %s, which no repository has", quote(name))
        for name in scoped_pairs("--backend-config", self.hosting.backend_config, "[BACKEND,]KEY=VALUE"):
            if name and name not in self.backends.found and not Path(self.hosting.backend_directory, name).is_dir():
                hint = "" if name in FIRST_PARTY else suggest(name, self.backends.found)
                log.warning("--backend-config names backend %s, which is not installed%s", quote(name), hint)

    def submit(self, request: Request, callback: Callback) -> None:
        """Raise, or call `callback` later with each response, of which exactly one is final and comes last."""
        if self._stopping and request.sequence_start and not request.inner:
            raise Unavailable("Server is stopping, and starts no new sequence")
        self._route(request).submit(request, callback)

    async def ready(self, name: str = "", version: str = "") -> bool:
        if name and self._demand is not None and self._demand.cold(name):
            return await self._demand.loadable(name, version)
        if name:
            try:
                return await _is_ready(self.registry.find(name, version))
            except NotFound:
                return False
        if self._leaving or not self.repository.strict_readiness:
            return not self._leaving
        entries = self.registry.entries.values()
        # No client can take the server out of service by asking for a broken model, and no version on trial can.
        if any(entry.failure and not entry.serving and not entry.demanded for entry in entries):
            return False
        staged = {entry.trial.staged for entry in entries if entry.trial is not None}
        return await _all_ready([m for entry in entries for m in entry.serving.values() if m not in staged])

    async def _find(self, name: str, version: str) -> ModelVersion:
        if self._demand is not None:
            await self._demand.warm(name)
        return self.registry.find(name, version)

    async def metadata(self, name: str, version: str = "") -> dict[str, Any]:
        model, entry = await self._find(name, version), self.registry.entry(name)
        assert entry is not None
        config = model.config
        properties = copy.deepcopy(model.properties) | as_properties(model.names)

        def tensor(entry: Mapping[str, Any]) -> dict[str, Any]:
            shape = client_shape(entry, config["max_batch_size"] > 0)
            return {"name": entry["name"], "datatype": BY_CONFIG_NAME[entry["data_type"]].name, "shape": list(shape)}

        return {
            "name": name,
            "versions": [model.version] if version else list(map(str, sorted(entry.serving))),
            "platform": config["platform"] or config["backend"],
            "inputs": list(map(tensor, config["input"])),
            "outputs": list(map(tensor, config["output"])),
            **({"properties": properties} if properties else {}),
        }

    async def config(self, name: str, version: str = "") -> dict[str, Any]:
        return copy.deepcopy((await self._find(name, version)).config)

    def statistics(self, name: str = "", version: str = "") -> list[dict[str, Any]]:
        entry = self.registry.entry(name)
        if name and not (entry and entry.serving):
            raise InvalidArgument(f"requested model {quote(name)} is not available")
        models = self.registry if entry is None else entry.serving.values()
        chosen = [model for model in models if version in ("", model.version)]
        if name and not chosen:
            raise InvalidArgument(f"requested model version is not available for model '{name}'")
        return [{"name": model.name, "version": model.version, **model.statistics.report()} for model in chosen]

    async def index(self, ready: bool = False) -> list[dict[str, str]]:
        entries = dict(self.registry.entries)
        listing = Listing() if ready else await self._lifecycle.blocking(self.repositories.scan)
        for outage in listing.outages.values():
            log.warning("the index lists only the models that have been loaded from there: %s", outage.message)
        for stored in itertools.chain.from_iterable(listing.models.values()):
            key = key_of(name := printable(stored.name), stored.namespace, self.repository.model_namespacing)
            entries[key] = self.registry.entries.get(key) or ModelRecord(key, name)
        models = await asyncio.gather(*(self.registry.rows(entries[key]) for key in sorted(entries)))
        return [row for rows in models for row in rows if not ready or row.get("state") == "READY"]

    async def load(self, name: str, config: str = "", files: Mapping[str, bytes | str] | None = None) -> None:
        """Text in `files` is Latin-1 that stands for bytes."""
        self._check_control()
        if not is_model_name(name):
            raise InvalidArgument(f"failed to load {quote(name)}, that is not the name of a folder")
        lifecycle, operation = self._lifecycle, Operation("all")
        targets = await lifecycle.targets(operation, name)
        if files and not targets:
            targets = [Target(key_of(name, "", self.repository.model_namespacing), name, None)]
        if not targets:
            raise _unknown(name, await lifecycle.blocking(self.repositories.scan))
        if config or files:
            # Once files are stored, only a load sees to their removal.
            work = self._load_override(operation, targets, config, files or {})
            failures = await asyncio.shield(spawn(self._overriding, work))
        else:
            failures = await lifecycle.load(operation, targets)
        for failure in failures.values():
            raise failure

    async def _load_override(
        self, operation: Operation, targets: list[Target], config: str, files: Mapping[str, bytes | str]
    ) -> dict[str, Error]:
        target, settings = targets[0], self.repository
        try:
            if len(targets) > 1:
                raise InvalidArgument(f"{len(targets)} repositories have it, so an override is ambiguous")
            arguments = target.stored, settings.model_config_name, settings.allow_model_upload
            override = await self._lifecycle.blocking(read_override, target.name, config, files, *arguments)
        except Error as error:
            raise error_for(error.code, f"failed to load '{target.name}', {error.message}") from None
        return await self._lifecycle.load(operation, [target._replace(override=override)])

    async def unload(self, name: str, dependents: bool = False) -> None:
        self._check_control()
        for entry in list(self.registry.named(name)):
            await asyncio.shield(self._lifecycle.unload(entry, dependents=dependents))

    def _check_control(self) -> None:
        if self._stopping:
            raise Unavailable("Server is stopping")
        if self.repository.model_control_mode == "poll":
            raise Unavailable("explicit model load / unload is not allowed if polling is enabled")
        if self.repository.model_control_mode != "explicit":
            raise Unavailable(
                "explicit model load / unload is not allowed; start the server with --model-control-mode=explicit"
            )

    def _check_rollouts(self) -> None:
        if self._stopping:
            raise Unavailable("Server is stopping")
        if self.repository.model_control_mode == "none":
            raise Unavailable("changing a rollout needs --model-control-mode=explicit or --model-control-mode=poll")

    def _stop_chores(self) -> None:
        self._stopping = True
        for chore in self._chores:
            chore.cancel()

    def _loading_on_demand(self) -> set[asyncio.Task[None]]:
        return set() if self._demand is None else self._demand.tasks

    def _all_models(self) -> list[ModelVersion]:
        return [*self.registry, *(model for entry in self.registry.entries.values() for model in entry.retiring)]

    def turn_unready(self) -> None:
        """The server will stop soon, but serves everything until then."""
        self._leaving = True

    async def wind_down(self, deadline: float) -> None:
        """Start no more sequences, and wait for the open ones, whose next steps still need the frontends."""
        self._stop_chores()
        for model in self._all_models():
            model.hurry()
        while time.monotonic() < deadline and self._has_sequences():
            await asyncio.sleep(0.01)

    def _has_sequences(self) -> bool:
        """An accepted START counts, though a load, an earlier step or a calling model may still have it."""
        waiting = () if self._demand is None else self._demand.waiting()
        return any(request.sequence_start for request in waiting) or any(
            model.open_sequences or (model.leases and any(request.sequence_start for request in model.requests()))
            for model in self._all_models()
        )

    async def drain(self, deadline: float) -> None:
        """Wait for every accepted request. All models stay, since any of them may yet be called."""
        while time.monotonic() < deadline and (self._loading_on_demand() or any(m.leases for m in self._all_models())):
            await asyncio.sleep(0.01)

    async def close(self, timeout: float) -> None:
        self._stop_chores()
        if unfinished := sum(model.leases for model in self._all_models()):
            log.warning("stopping with %d requests unfinished", unfinished)
        self.repositories.stop()
        await self._lifecycle.close(timeout)
        await asyncio.gather(*self._chores, *self._loading_on_demand(), return_exceptions=True)
        await asyncio.to_thread(self.repositories.close)
        if self.cache is not None:
            await self.cache.store.close()
        self.clock.close()


def _unknown(name: str, listing: Listing) -> Error:
    hint = suggest(name, listing.models) or ": no repository has a folder of that name"
    return InvalidArgument(f"failed to load {quote(name)}, failed to poll from model repository{hint}")


async def _all_ready(models: list[ModelVersion]) -> bool:
    """Only a model that has to be asked costs a task."""
    slow = []
    for model in models:
        if not isinstance(model, BackendModel) or model.probed:
            slow.append(model)
        elif not await _is_ready(model):
            return False
    return all(await asyncio.gather(*map(_is_ready, slow)))


async def _is_ready(model: ModelVersion) -> bool:
    return (await model.health())[0] == "READY"
