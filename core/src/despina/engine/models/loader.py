"""Turns one version's folder and config into a model that is warm and ready to serve."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from despina.backend.context import SharedObjects
from despina.backend.names import Names, from_properties
from despina.base.errors import ConfigError, Error, InvalidArgument, quote, suggest
from despina.base.timers import Clock
from despina.config import ConfigFile, fill_defaults, normalise, validate
from despina.discovery.backends import Backends
from despina.discovery.manager import PluginManager
from despina.discovery.specs import BackendSpec
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.hangs import HangDetector
from despina.engine.execution.inner_calls import InnerCalls
from despina.engine.execution.instance import Instance, InstanceSetup
from despina.engine.execution.limiter import InstanceLimiter
from despina.engine.execution.model_version import ModelLookup, ModelVersion, VersionDescription
from despina.engine.execution.warmup import warm_up_batches
from despina.engine.gpus import Gpu
from despina.engine.models.composing import compose
from despina.engine.models.config_checks import ModelParameters, check_config, check_with_plugins
from despina.engine.models.hosting import default_hosting, keeps_state, required_hosting
from despina.engine.models.names import gather_names
from despina.engine.models.placement import Config, Place, count_active, gpus_of, on_device, places_of
from despina.engine.models.row_probe import joins_unasked, kept_apart, probe_rows
from despina.engine.settings import HostingSettings, RepositorySettings
from despina.engine.statistics.counters import Statistics
from despina.hosting.child import Environment, OwnConnection
from despina.hosting.host import Host
from despina.hosting.pool import Tenant, WorkerPool
from despina.hosting.process import ProcessHost
from despina.hosting.runner import InstanceSpec
from despina.hosting.shared import SharedHost
from despina.hosting.thread import ThreadHost
from despina.repository import ModelSource, Resolved, resolve
from despina.scheduling.dynamic import DynamicBatcher, Fifo
from despina.scheduling.scheduler import Scheduler

log = logging.getLogger("despina")

_ABANDON_TIMEOUT = 5.0  # Seconds that an instance of a failed load gets to close.


@dataclass
class LoaderContext:
    """The parts of an engine that building a version needs. The engine makes one, and all loads share it."""

    repository: RepositorySettings
    hosting: HostingSettings
    plugins: PluginManager
    backends: Backends
    gpus: Sequence[Gpu]
    clock: Clock
    models: ModelLookup
    make_calls: Callable[[Instance, set[tuple[str, str]]], InnerCalls]
    """Makes an instance's gateway, which adds each model that it calls to the set."""
    hangs: HangDetector
    limiter: InstanceLimiter | None = None
    make_host: Callable[[Instance], Host] | None = None
    """For tests: hosts every instance, in place of threads and processes."""
    workers: WorkerPool = dataclasses.field(init=False)
    without_gpu: set[str] = dataclasses.field(default_factory=set)
    """The targets of the backends whose installed runtime has turned out to have no GPU support."""

    def __post_init__(self) -> None:
        self.workers = WorkerPool(self.hosting.max_shared_workers)


class VersionLoader:
    """One attempt to build one version. A `LoadTransaction` runs it. If it fails, it leaves nothing running.

    The backend completes the config in the host that then runs the first instance. That instance starts alone, so that
    it can fill caches and a faulty model fails once. The loader stays with its version, to add instances later.
    """

    model: ModelVersion
    _backend: BackendSpec
    _parameters: ModelParameters
    _setup: InstanceSetup
    _environment: Environment | None
    _auto_gpu: bool | None
    """Whether `KIND_AUTO` means a GPU, if the backend has been asked."""

    def __init__(
        self,
        context: LoaderContext,
        key: str,
        source: ModelSource,
        file: ConfigFile,
        version: int,
        folder: Path,
        statistics: Statistics,
        members: Sequence[str],
    ) -> None:
        """`members` has the registry's key for the model of each of an ensemble's steps."""
        self._context = context
        self._key = key
        self._source = source
        self._file = file
        self._version = version
        self._folder = folder
        self._statistics = statistics
        self._members = members
        self._gpus = {gpu.index: gpu for gpu in context.gpus}
        self._shared = SharedObjects()
        self._callees: set[tuple[str, str]] = set()
        self._names = Names()
        self._tenant: Tenant | None = None
        self._instances: list[Instance] = []
        """Those that must be stopped if the load fails."""

    async def run(self) -> ModelVersion:
        context, began = self._context, time.monotonic()
        try:
            resolved = await asyncio.to_thread(self._resolve, None)
            self._parameters = ModelParameters.read(resolved.config, context.plugins)
            if resolved.spec is None:
                description = await self._description(fill_defaults(resolved.config, gpus=(), cpu_instances=1), ())
                self.model = compose(description, self._members, context.models)
            else:
                self._backend = resolved.spec
                self.model = await self._build(on_device(resolved.config, context.hosting.device))
        except BaseException as error:
            self._end_load()
            if context.limiter is not None:
                context.limiter.remove(self._instances)
            timeout = _ABANDON_TIMEOUT if isinstance(error, Exception) else 0
            await asyncio.gather(*(each.stop(Error("the load failed"), timeout) for each in self._instances))
            self._shared.clear()
            if isinstance(error, ConfigError):
                raise InvalidArgument(self._file.explain(error)) from None
            raise
        self._end_load()
        self.model.load_seconds = time.monotonic() - began
        return self.model

    async def _build(self, written: Config) -> ModelVersion:
        config = await self._describe_where_it_runs(written)
        description = await self._description(config, self._backend.fields)
        self._warn_of_unread_settings(config["backend"])
        model = await self._start_first_instance(description)
        if joins_unasked(written, config):
            model = await self._confirm_batching(written, description, model)
        await start_all(self._instances[1:])
        self._instances = []
        return model

    # The config.

    def _resolve(self, gpu: int | None) -> Resolved:
        """Find the backend and the model file, which may depend on the GPU. It blocks."""
        # Until an instance is placed, any GPU will do to find one of the `cc_model_filenames`.
        device = next(iter(self._gpus.values()), None) if gpu is None else self._gpus.get(gpu)
        return resolve(
            self._source,
            self._file.config,
            self._folder,
            self._context.backends,
            backend_directory=Path(self._context.hosting.backend_directory),
            auto_complete=not self._context.repository.disable_auto_complete_config,
            compute_capability="" if device is None else device.compute_capability,
        )

    async def _complete_config(self, config: Config) -> Config:
        """Have the backend complete the config from the model's file."""
        filled = self._fill_defaults(config)
        self._check_groups(filled)
        first = next(places_of(filled))
        automatic = all(group["kind"] == "KIND_AUTO" for group in config["instance_group"])
        spec = await self._instance_spec(config, first, gpu_optional=automatic and first.kind == "GPU")
        self._instances.append(self.new_instance(first.name))
        described = await self._instances[0].host.describe(spec)
        if not described.gpu:
            log.info("model '%s' runs on the CPU: the installed runtime of its backend has no GPU support", spec.name)
        self._names = from_properties(described.names)
        self._auto_gpu = described.gpu if spec.gpu_optional else None
        return self._fill_defaults(normalise(described.config), described.gpu)

    def _fill_defaults(self, config: Config, auto_gpu: bool = True) -> Config:
        config, cpu_instances = on_device(config, self._context.hosting.device), self._backend.cpu_instances
        return fill_defaults(config, gpus=list(self._gpus), cpu_instances=cpu_instances, auto_gpu=auto_gpu)

    def _check_groups(self, config: Config) -> None:
        for fault in validate(config, gpus=list(self._gpus), acted_on=self._backend.fields):
            if not fault.field.startswith("instance_group"):
                continue
            if not self._gpus and "GPU" in fault.message:
                raise ConfigError(fault.message + self._context.plugins.absent(), fault.field)
            raise fault

    async def _description(self, config: Config, acted_on: tuple[str, ...]) -> VersionDescription:
        plugins, namespacing = self._context.plugins, self._context.repository.model_namespacing
        check_config(self._file, config, plugins, gpus=list(self._gpus), acted_on=acted_on, namespacing=namespacing)
        names, labels = await asyncio.to_thread(gather_names, config, self._names, self._source.folder, self._folder)
        return VersionDescription(self._key, self._source, self._version, config, names, labels, self._statistics)

    def _warn_of_unread_settings(self, backend: str) -> None:
        if (known := self._backend.settings) is None:
            return
        hosting = self._context.hosting
        # These are usually given for all backends at once.
        general = {"default-max-batch-size", *hosting.for_backend("").keys() & {"allow-pickle"}}
        for key in sorted(hosting.for_backend(backend).keys() - {*known, *general}):
            message = "--backend-config key %s has no effect on model '%s', whose backend is '%s'%s"
            log.warning(message, quote(key), self._source.name, backend, suggest(key, known))

    def regrouped(self, file: ConfigFile) -> Config | None:
        """The model's config with the instance groups of `file`, or None if it takes a new load to place them."""
        groups = file.config["instance_group"]
        automatic = not groups or any(group["kind"] == "KIND_AUTO" for group in groups)
        if automatic and self._gpus and self._auto_gpu is None:
            return None
        config = self._fill_defaults({**self.model.config, "instance_group": groups}, bool(self._auto_gpu))
        self._check_groups(config)
        count_active(config)
        # A version's metrics are labelled with its GPU, so it cannot move to another.
        return config if gpus_of(config) == gpus_of(self.model.config) else None

    # Where it runs.

    async def _choose_hosting(self, config: Config) -> tuple[str, bool]:
        """Returns the hosting, and whether that is a worker for a GPU."""
        context, name = self._context, self._source.name
        on_gpu = bool(gpus_of(self._fill_defaults(config, self._backend.target not in context.without_gpu)))
        own_environment = self._environment is not None
        hosting = required_hosting(name, context.hosting, self._parameters, own_environment=own_environment)
        if not hosting:
            file = (await asyncio.to_thread(self._resolve, -1)).file
            in_program = context.backends.found[self._backend.name].in_program
            hosting = await asyncio.to_thread(
                default_hosting, self._backend, file, config, on_gpu=on_gpu, in_program=in_program
            )
        return hosting, on_gpu and hosting == "shared"

    def _set_hosting(self, config: Config, hosting: str, on_gpu: bool) -> None:
        context, backend, settings = self._context, self._backend, self._context.hosting
        log.debug("model '%s' version %d has the hosting '%s'", self._source.name, self._version, hosting)
        modules = (backend.target.partition(":")[0].partition(".")[0], *backend.modules)
        tenant = Tenant(context.workers, self._source.name, backend.name, on_gpu=on_gpu, apart=keeps_state(config))
        self._tenant = tenant

        def make_host(instance: Instance) -> Host:
            name = instance.name
            if hosting == "thread":
                return ThreadHost(name, instance, instance.calls, self._shared, settings.inline_below_us)
            make_exporter = functools.partial(
                context.plugins.first, "despina_device_exporter", instance=name, count=instance.crossed
            )
            if hosting == "shared":
                return SharedHost(name, instance, instance.calls, tenant, make_exporter)
            connect = functools.partial(OwnConnection, name, modules, self._environment)
            return ProcessHost(name, instance, instance.calls, connect, make_exporter())

        deadline_ms = self._parameters.execution_deadline_ms or settings.execution_deadline_ms
        self._setup = InstanceSetup(
            model_name=self._source.name,
            statistics=self._statistics,
            clock=context.clock,
            make_host=context.make_host or make_host,
            make_calls=lambda instance: context.make_calls(instance, self._callees),
            hangs=context.hangs,
            max_restarts=settings.max_worker_restarts,
            deadline=0 if hosting == "thread" else deadline_ms / 1000,
        )

    async def _describe_where_it_runs(self, written: Config) -> Config:
        """Complete the config in the version's first host, and again in another if that shows the first to be wrong.

        The runtime may turn out to have no GPU support. A backend may also ask for a process once it has seen the
        file, unless someone has chosen for this model.
        """
        self._environment = await self._find_environment(written)
        first = await self._choose_hosting(written)
        self._set_hosting(written, *first)
        config = await self._complete_config(written)
        better = first
        if first[1] and self._auto_gpu is False:
            self._context.without_gpu.add(self._backend.target)
            better = await self._choose_hosting(written)
        chosen = self._context.hosting.hosting_of(self._source.name) or self._parameters.hosting
        if not chosen and ModelParameters.read(config, self._context.plugins).hosting == "process":
            better = "process", False
        if better == first:
            return config
        self._end_load()
        await self._instances.pop().stop(Error("it moves to another host"), _ABANDON_TIMEOUT)
        self._shared.clear()
        self._set_hosting(written, *better)
        return await self._complete_config(written)

    def _end_load(self) -> None:
        if self._tenant is not None:
            self._tenant.loaded()

    async def _find_environment(self, config: Config) -> Environment | None:
        plugins = self._context.plugins
        environment: Environment | None = await asyncio.to_thread(
            plugins.first,
            "despina_worker_environment",
            source=self._source,
            folder=self._folder,
            config=config,
            backend=self._backend,
        )
        if environment is None and "EXECUTION_ENV_PATH" in config["parameters"]:
            message = f"EXECUTION_ENV_PATH cannot be used, since no plugin provides environments{plugins.absent()}"
            raise ConfigError(message, "parameters[EXECUTION_ENV_PATH]")
        return environment

    # The instances.

    def new_instance(self, name: str) -> Instance:
        return Instance(name, self._setup)

    async def assign(self, instance: Instance, model: BackendModel, config: Config, place: Place) -> None:
        """Give a new instance its model and its place, so that it can be started."""
        warm_up = functools.partial(warm_up_batches, config, self._source.folder, model.scheduler)
        instance.assign(model, await self._instance_spec(config, place), warm_up)
        if self._context.limiter is not None and not place.group["passive"]:
            self._context.limiter.add(instance)

    def _scheduler(self, config: Config) -> Scheduler:
        folder, instances = self._source.folder, count_active(config)
        default = DynamicBatcher(config) if "dynamic_batching" in config else Fifo()
        return self._context.plugins.wrap(
            "despina_scheduler", default, config=config, folder=folder, instances=instances
        )

    async def _start_first_instance(self, description: VersionDescription) -> BackendModel:
        config = description.config
        scheduler = await asyncio.to_thread(self._scheduler, config)
        model = BackendModel(description, scheduler, self._context.clock, self._context.limiter, self._shared)
        model.callees = self._callees
        for number, place in enumerate(places_of(config)):
            if number == len(self._instances):
                self._instances.append(self.new_instance(place.name))
            await self.assign(self._instances[number], model, config, place)
            model.instance_set.add(self._instances[number])
        if len(used := gpus_of(config)) == 1:
            model.metric_labels["gpu_uuid"] = self._gpus[used.pop()].uuid
        model.properties = await self._instances[0].start()
        return model

    async def _confirm_batching(
        self, written: Config, description: VersionDescription, model: BackendModel
    ) -> BackendModel:
        """The model if its rows are independent, or else a new one that runs each request alone."""
        finding = await probe_rows(self._instances[0])
        if finding is None or finding.verdict == "independent":
            return model
        log.info("model '%s' runs each request alone: %s", self._source.name, finding.reason)
        # Nothing is kept, since the probe may have changed the model's state.
        await model.close(_ABANDON_TIMEOUT)
        self._instances = []
        config = kept_apart(written, description.config, finding)
        if faults := check_with_plugins(config, self._context.plugins)[0]:
            raise ConfigError(f"{faults[0].message}, which auto-complete left off: {finding.reason}", faults[0].field)
        return await self._start_first_instance(dataclasses.replace(description, config=config))

    async def _instance_spec(self, config: Config, place: Place, gpu_optional: bool = False) -> InstanceSpec:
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
            settings=self._context.hosting.for_backend(config["backend"]),
            auto_complete=not self._context.repository.disable_auto_complete_config,
            gpu_optional=gpu_optional,
        )


async def start_all(instances: Sequence[Instance]) -> None:
    """Start them at once. If one fails, that is raised only when all have finished starting."""
    for outcome in await asyncio.gather(*(each.start() for each in instances), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
