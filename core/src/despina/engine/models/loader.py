"""InstanceRateLimiter one version's folder and config into a model that is warm and ready to serve."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from despina.backend.context import SharedObjects
from despina.backend.names import Names, from_properties
from despina.base.errors import ConfigError, Error, InvalidArgument, quote, suggest
from despina.base.memory import memory_of
from despina.config import ConfigFile, fill_defaults, normalise, validate
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.inner_calls import InnerCalls
from despina.engine.execution.instance import Instance
from despina.engine.execution.model_version import Blueprint, ModelVersion
from despina.engine.execution.warmup import warm_up_batches
from despina.engine.models.composing import compose
from despina.engine.models.config_checks import check_config
from despina.engine.models.names import gather_names
from despina.engine.models.parameters import Options, check_needs
from despina.engine.models.placement import Config, Place, count_active, gpus_of, on_device, places_of
from despina.engine.models.row_probe import joins_unasked, kept_apart, probe_rows
from despina.engine.schedulers import scheduler_for
from despina.engine.statistics.counters import Statistics
from despina.hosting.environments import find_environment
from despina.hosting.host import Host
from despina.hosting.process import ProcessHost
from despina.hosting.runner import InstanceSpec
from despina.hosting.thread import ThreadHost
from despina.plugins import BackendSpec
from despina.repository import ModelSource, Resolved, resolve
from despina.scheduling.padding import Padding
from despina.scheduling.sequence import SequenceBatcher

if TYPE_CHECKING:
    from despina.engine.engine import Engine

log = logging.getLogger("despina")


_ABANDON_TIMEOUT = 5.0  # Seconds that an instance of a failed load gets to close.


class Build:
    """One attempt. If it fails, it leaves nothing running. If not, it can add instances later."""

    model: ModelVersion
    _backend: BackendSpec
    _options: Options
    _make_host: Callable[[Instance], Host]
    _isolated: bool
    _auto_gpu: bool | None
    """Whether `KIND_AUTO` means a GPU, if the backend has been asked."""

    def __init__(
        self,
        engine: "Engine",
        source: ModelSource,
        file: ConfigFile,
        version: int,
        folder: Path,
        statistics: Statistics,
        members: Sequence[str],
    ) -> None:
        """`members` has the registry's key for the model of each of an ensemble's steps."""
        self._engine = engine
        self._source = source
        self._file = file
        self._version = version
        self._folder = folder
        self._statistics = statistics
        self._members = members
        self._gpus = {gpu.index: gpu for gpu in engine.gpus}
        self._shared = SharedObjects()
        self._names = Names()
        self._instances: list[Instance] = []

    async def run(self) -> ModelVersion:
        try:
            resolved = await asyncio.to_thread(self._resolve, None)
            self._options = Options.read(resolved.config)
            if resolved.spec is None:
                blueprint = await self._blueprint(fill_defaults(resolved.config, gpus=(), cpu_instances=1), ())
                self.model = compose(blueprint, self._members, self._engine.registry)
            else:
                self._backend = resolved.spec
                self.model = await self._hosted(on_device(resolved.config, self._engine.hosting.device))
        except BaseException as error:
            if self._engine.turns is not None:
                self._engine.turns.leave(self._instances)
            timeout = _ABANDON_TIMEOUT if isinstance(error, Exception) else 0
            await asyncio.gather(*(each.stop(Error("the load failed"), timeout) for each in self._instances))
            self._shared.clear()
            if isinstance(error, ConfigError):
                raise InvalidArgument(self._file.explain(error)) from None
            raise
        return self.model

    def _resolve(self, gpu: int | None) -> Resolved:
        # Until an instance is placed, any GPU will do to find one of the `cc_model_filenames`.
        device = next(iter(self._gpus.values()), None) if gpu is None else self._gpus.get(gpu)
        return resolve(
            self._source,
            self._file.config,
            self._folder,
            self._engine.backends,
            backend_directory=Path(self._engine.hosting.backend_directory),
            auto_complete=not self._engine.repository.disable_auto_complete_config,
            compute_capability="" if device is None else device.compute_capability,
        )

    async def _blueprint(self, config: Config, acted_on: tuple[str, ...]) -> Blueprint:
        check_config(self._engine, self._file, config, acted_on)
        names, labels = await asyncio.to_thread(gather_names, config, self._names, self._source.folder, self._folder)
        return Blueprint(self._source, self._version, config, names, labels, self._statistics)

    def _warn_of_unread_settings(self, backend: str) -> None:
        if (known := self._backend.settings) is None:
            return
        # That one is usually given for all backends at once.
        for key in sorted(self._engine.hosting.for_backend(backend).keys() - {*known, "default-max-batch-size"}):
            message = "--backend-config key %s has no effect on model '%s', whose backend is '%s'%s"
            log.warning(message, quote(key), self._source.name, backend, suggest(key, known))

    async def _hosted(self, written: Config) -> ModelVersion:
        await self._choose_hosting(written)
        config = await self._describe(written)
        if await self._move_to_process(config):
            config = await self._describe(written)
        blueprint = await self._blueprint(config, self._backend.fields)
        self._warn_of_unread_settings(config["backend"])
        model = await self._start_first(blueprint)
        if joins_unasked(written, config):
            model = await self._confirm_batching(written, blueprint, model)
        await self._start_others()
        self._instances = []
        return model

    async def _start_first(self, blueprint: Blueprint) -> BackendModel:
        """The first instance goes alone, so that it can fill caches, and a faulty model fails once."""
        config = blueprint.config
        places = list(places_of(config))
        scheduler = await asyncio.to_thread(
            scheduler_for, config, self._options, count_active(config), self._source.folder
        )
        model = BackendModel(blueprint, scheduler, self._engine.clock, self._engine.turns, self._shared)
        for number, place in enumerate(places):
            if number == len(self._instances):
                self._instances.append(self.launch(place.name))
            await self.equip(self._instances[number], model, config, place)
            model.enrol(self._instances[number])
        if len(used := gpus_of(config)) == 1:
            model.metric_labels["gpu_uuid"] = self._gpus[used.pop()].uuid
        model.properties = await self._instances[0].start()
        return model

    async def _confirm_batching(self, written: Config, blueprint: Blueprint, model: BackendModel) -> BackendModel:
        """The model if its rows are independent, or else a new one that runs each request alone."""
        finding = await probe_rows(self._instances[0])
        if finding is None or finding.verdict == "independent":
            return model
        log.info("model '%s' runs each request alone: %s", self._source.name, finding.reason)
        # Nothing is kept, since the probe may have changed the model's state.
        await model.close(_ABANDON_TIMEOUT)
        self._instances = []
        config = kept_apart(written, blueprint.config, finding)
        try:
            check_needs(config)
            Padding.from_config(config)
        except ConfigError as error:
            raise ConfigError(f"{error.message}, which auto-complete left off: {finding.reason}", error.field) from None
        return await self._start_first(dataclasses.replace(blueprint, config=config))

    async def _start_others(self) -> None:
        for outcome in await asyncio.gather(*(each.start() for each in self._instances[1:]), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def equip(self, instance: Instance, model: BackendModel, config: Config, place: Place) -> None:
        engine, scheduler = self._engine, model.scheduler
        controls = scheduler.controls if isinstance(scheduler, SequenceBatcher) else None
        instance.model, instance.spec = model, await self._spec(config, place)
        instance.warm_up = functools.partial(warm_up_batches, config, self._source.folder, controls)
        deadline_ms = self._options.execution_deadline_ms or engine.hosting.execution_deadline_ms
        instance.deadline = self._isolated * deadline_ms / 1000
        instance.max_restarts = engine.hosting.max_worker_restarts
        if engine.turns is not None and not place.group["passive"]:
            engine.turns.join(instance)

    def regrouped(self, file: ConfigFile) -> Config | None:
        """The model's config with the instance groups of `file`, or None if it takes a new load to place them."""
        groups = file.config["instance_group"]
        automatic = not groups or any(group["kind"] == "KIND_AUTO" for group in groups)
        if automatic and self._gpus and self._auto_gpu is None:
            return None
        config = self._fill({**self.model.config, "instance_group": groups}, bool(self._auto_gpu))
        self._check_groups(config)
        count_active(config)
        # Its metrics are labelled with its GPU.
        return config if gpus_of(config) == gpus_of(self.model.config) else None

    async def worker_memory(self) -> int:
        """What the model's worker processes hold now, in bytes."""
        hosts = [each.host for each in self.model.staying()] if isinstance(self.model, BackendModel) else []
        pids = [host.pid for host in hosts if isinstance(host, ProcessHost)]
        return await asyncio.to_thread(memory_of, pids)

    def _fill(self, config: Config, auto_gpu: bool = True) -> Config:
        config, cpu_instances = on_device(config, self._engine.hosting.device), self._backend.cpu_instances
        return fill_defaults(config, gpus=list(self._gpus), cpu_instances=cpu_instances, auto_gpu=auto_gpu)

    def _check_groups(self, config: Config) -> None:
        for fault in validate(config, gpus=list(self._gpus), acted_on=self._backend.fields):
            if fault.field.startswith("instance_group"):
                raise fault

    async def _describe(self, config: Config) -> Config:
        """Have the backend complete the config, in the host that then runs the first instance."""
        self._check_groups(filled := self._fill(config))
        first = next(places_of(filled))
        automatic = all(group["kind"] == "KIND_AUTO" for group in config["instance_group"])
        spec = await self._spec(config, first, gpu_optional=automatic and first.kind == "GPU")
        self._instances.append(self.launch(first.name))
        described = await self._instances[0].host.describe(spec)
        if not described["gpu"]:
            log.info("model '%s' runs on the CPU: the installed runtime of its backend has no GPU support", spec.name)
        self._names = from_properties(described["names"])
        self._auto_gpu = described["gpu"] if spec.gpu_optional else None
        return self._fill(normalise(described["config"]), described["gpu"])

    async def _move_to_process(self, described: Config) -> bool:
        """A backend may ask for a process once it has seen the file, unless someone has chosen for this model."""
        chosen = self._engine.hosting.hosting_of(self._source.name) or self._options.hosting
        if self._isolated or chosen or Options.read(described).hosting != "process":
            return False
        await self._instances.pop().stop(Error("it moves to a worker process"), _ABANDON_TIMEOUT)
        self._shared.clear()
        self._options = dataclasses.replace(self._options, hosting="process")
        await self._choose_hosting(described)
        return True

    async def _choose_hosting(self, config: Config) -> None:
        backend, options = self._backend, self._options
        settings = self._engine.hosting
        parameters = {key: entry["string_value"] for key, entry in config["parameters"].items()}
        environment = await asyncio.to_thread(
            find_environment,
            parameters,
            self._source.in_repository(self._source.folder),
            self._source.in_repository(self._folder),
            allow_requirements=settings.allow_requirements,
            numpy=settings.numpy_of(self._source.name) if backend.script else "",
            log=log,
        )
        need = (
            "its own environment" if environment else "an execution deadline" if options.execution_deadline_ms else ""
        )
        chosen = settings.hosting_of(self._source.name) or options.hosting
        if need and chosen == "thread":
            raise ConfigError(f"a model with {need} needs a worker process, but its hosting is 'thread'", "parameters")
        # A library cannot be unloaded, and PyTorch aborts when a second copy of one is loaded.
        isolate = backend.isolate or config.get("model_operations", {}).get("op_library_filename")
        default = settings.hosting_of("") or ("process" if isolate else "thread")
        self._isolated = bool(need) or (chosen or default) != "thread"
        if self._isolated:
            modules = (backend.target.partition(":")[0].partition(".")[0], *backend.modules)
            pools = settings.gpu_pools()
            self._make_host = lambda each: ProcessHost(each.name, each, each.calls, modules, environment, pools)
        else:
            shared, inline = self._shared, settings.inline_below_us
            self._make_host = lambda each: ThreadHost(each.name, each, each.calls, shared, inline)

    def launch(self, name: str) -> Instance:
        instance = Instance(name, self._source.name, self._make_host)
        instance.calls = InnerCalls(self._engine, instance)
        instance.launch()
        return instance

    async def _spec(self, config: Config, place: Place, gpu_optional: bool = False) -> InstanceSpec:
        resolved = await asyncio.to_thread(self._resolve, place.device if place.kind == "GPU" else -1)
        return InstanceSpec(
            target=self._backend.target,
            name=self._source.name,
            version=self._version,
            path=str(self._folder.absolute()),
            file=str(resolved.file.absolute()),
            config=normalise(config),
            instance=place.name,
            kind=place.kind,
            device=place.device,
            group=place.group,
            settings=self._engine.hosting.for_backend(config["backend"]),
            auto_complete=not self._engine.repository.disable_auto_complete_config,
            gpu_optional=gpu_optional,
        )
