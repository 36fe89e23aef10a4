"""The engine: the gateway at which every request and control call ends. Everything here runs on its event loop."""

import asyncio
import contextlib
import copy
import functools
import itertools
import logging
import shutil
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from despina.backend.names import as_properties
from despina.base import control
from despina.base.errors import Error, InvalidArgument, NotFound, Unavailable, Unsupported, error_for, quote, suggest
from despina.base.gateway import LocalGateway
from despina.base.offload import stop_offloading
from despina.base.records import DECOUPLED, Callback, Request, Submit
from despina.base.settings import by_model, scoped_pairs
from despina.base.tasks import Signal, Tasks, wait_for_any
from despina.base.timers import Clock, FineClock
from despina.discovery.backends import find_backends
from despina.discovery.first_party import FIRST_PARTY
from despina.discovery.manager import PluginManager
from despina.engine.execution.deadlocks import DeadlockDetector
from despina.engine.execution.hangs import HangDetector
from despina.engine.execution.inner_calls import InnerCalls
from despina.engine.execution.instance import Instance
from despina.engine.execution.model_version import ModelVersion, Readiness
from despina.engine.execution.pending import PendingRequests
from despina.engine.gpus import Gpu
from despina.engine.models.load_deadlocks import check_loads
from despina.engine.models.loader import LoaderContext
from despina.engine.models.manager import ModelManager
from despina.engine.models.operation import LoadRequest, Operation
from despina.engine.models.overrides import read_override
from despina.engine.models.registry import ModelRegistry, index_rows
from despina.engine.models.states import ModelRecord
from despina.engine.models.transaction import intercept
from despina.engine.settings import HostingSettings, RepositorySettings
from despina.engine.statistics.custom_metrics import Family
from despina.hosting.host import Host
from despina.repository.repositories import Listing, Repositories
from despina.repository.scanning import printable
from despina.repository.source import is_model_name

log = logging.getLogger("despina")


class Engine(LocalGateway):
    """Owns a server's models: `registry` says what is loaded, and `models` changes that.

    Frontends and clients use it only as a `Gateway`. The runtime calls `start`, and at shutdown `turn_unready`,
    `wind_down`, `drain` and `close`, in that order. Plugins get it in `despina_configure`.
    """

    def __init__(
        self,
        paths: Sequence[str],
        repository: RepositorySettings,
        hosting: HostingSettings,
        plugins: PluginManager,
        *,
        clock: Clock | None = None,
        make_host: Callable[[Instance], Host] | None = None,
    ) -> None:
        """Each of `paths` is a repository, a model's folder or a model file. Tests pass a `clock` and `make_host`."""
        super().__init__()
        self._paths = list(map(str, paths))
        self.repository = repository
        self.hosting = hosting
        self.plugins = plugins
        self.clock = clock or FineClock()
        self.backends = find_backends(plugins)
        self.gpus: list[Gpu] = [] if hosting.device == "cpu" else plugins.collect_items("despina_gpus")
        self.registry = ModelRegistry(self.refresh_interceptors)
        self._context = LoaderContext(
            repository,
            hosting,
            plugins,
            self.backends,
            self.gpus,
            self.clock,
            self.registry,
            self._make_calls,
            HangDetector(hosting.hang_timeout_secs, self.clock),
            make_host=make_host,
        )
        self.models = ModelManager(self.registry, self._context)
        self.pending: dict[str, PendingRequests] = {}
        """By name, the requests that a plugin holds while their model loads."""
        self.custom_metrics: dict[str, Family] = {}
        self.setup_failure: Error | None = None
        """What a plugin raised in `despina_configure`, which keeps the engine from starting."""
        self.stopping = False
        """Whether shutdown has begun to wait for open sequences. No model is loaded or unloaded by a call then."""
        self._unready = False
        self._route: Submit = self._submit_to_model
        self._deadlocks = DeadlockDetector(functools.partial(check_loads, self.registry), self.clock)
        self._background = Tasks()
        self.handle(control.ServerReady, self._server_ready)
        self.handle(control.ModelReady, self._model_ready)
        self.handle(control.ModelMetadata, self._metadata)
        self.handle(
            control.ModelConfig, lambda call: copy.deepcopy(self.registry.find(call.model, call.version).config)
        )
        self.handle(
            control.ModelDescription,
            lambda call: copy.deepcopy(self.registry.find(call.model, call.version).description),
        )
        self.handle(control.ModelStatistics, self._statistics)
        self.handle(control.RepositoryIndex, self._index)
        self.handle(control.LoadModel, self._load)
        self.handle(control.UnloadModel, self._unload)
        self.handle(control.RegisterRepository, self._register)
        self.handle(control.UnregisterRepository, self._unregister)

    def _make_calls(self, instance: Instance, callees: set[tuple[str, str]]) -> InnerCalls:
        watch = functools.partial(self._deadlocks.watch, instance)
        return InnerCalls(instance, self, self.registry, self.custom_metrics, callees, watch)

    def run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a task until it ends or the server begins to stop."""
        self._background.spawn(work)

    def refresh_interceptors(self, record: ModelRecord | None = None) -> None:
        """Call `despina_intercept` again for every version, or for one model's."""
        for each in self.registry.records.values() if record is None else [record]:
            for model in each.built():
                try:
                    intercept(model, self._context)
                except Error as error:
                    log.error("model '%s' keeps its earlier interceptors: %s", model.name, error.message)

    # Starting.

    async def start(self) -> dict[str, Error]:
        """Load what the settings ask for, and return the failures."""
        if self.setup_failure is not None:
            raise self.setup_failure
        settings, models = self.repository, self.models
        if settings.model_control_mode == "poll" and not models.polled:
            raise InvalidArgument(f"--model-control-mode=poll needs the plugin 'polling'{self.plugins.absent()}")
        self._route = self.plugins.wrap("despina_route", self._route)
        self._context.limiter = self.plugins.first("despina_instance_limiter")
        models.access.repositories = await models.access.run(
            Repositories.open, settings.model_repository, self._paths, self.plugins
        )
        operation = models.operation("all")
        listing = operation.listing = await models.access.scan()
        for outage in listing.outages.values():
            if settings.exit_on_error or settings.model_control_mode == "none":
                raise outage
            log.error("%s", outage.message)
        self._warn_of_unknown_names(listing)
        everything = settings.load_model == ("*",) or (settings.model_control_mode != "explicit" and not models.lazy)
        requests, failures = [], {}
        for name in dict.fromkeys([*(listing.models if everything else settings.load_model), *sorted(models.pinned)]):
            found = models.access.requests_for(name, listing)
            requests += found
            if not found:
                failures[name] = _unknown(name, listing)
                log.error("%s", failures[name].message)
        failures |= await models.load(operation, requests)
        await self.plugins.notify("despina_started", names=listing.models.keys())
        return failures

    def _warn_of_unknown_names(self, listing: Listing) -> None:
        for name in by_model(self.hosting.hosting):
            if name and name not in listing.models:
                log.warning("--hosting names model %s, which no repository has", quote(name))
        for name in scoped_pairs("--backend-config", self.hosting.backend_config, "[BACKEND,]KEY=VALUE"):
            if name and name not in self.backends.found and not Path(self.hosting.backend_directory, name).is_dir():
                hint = "" if name in FIRST_PARTY else suggest(name, self.backends.found)
                log.warning("--backend-config names backend %s, which is not installed%s", quote(name), hint)

    # Inference.

    def submit(self, request: Request, callback: Callback) -> None:
        if self.stopping and request.sequence_start and not request.inner:
            raise Unavailable("Server is stopping, and starts no new sequence")
        self._route(request, callback)

    def _submit_to_model(self, request: Request, callback: Callback) -> None:
        if request.shared_memory is not None:
            raise _no_shared_memory(request, self.plugins)
        model = self.registry.route(request)
        if not request.signature:
            model.submit(request, callback)
        elif request.signature != model.description["signature"]:
            callback(model.outdated())
            return
        elif request.timed:
            model.submit_timed(request, callback)
        else:
            model.submit(request, callback)
        if request.announce and model.decoupled:
            callback(DECOUPLED)

    # Control calls.

    async def _server_ready(self, call: control.ServerReady) -> bool:
        if self._unready or not self.repository.strict_readiness:
            return not self._unready
        models = []
        # No client can take the server out of service by asking for a broken model, and no version on trial can.
        for record in self.registry.records.values():
            if record.failure and not record.serving and not record.demanded:
                return False
            on_trial = record.selection and record.selection.on_trial
            models += [model for number, model in record.serving.items() if number != on_trial]
        return await _all_ready(models)

    async def _model_ready(self, call: control.ModelReady) -> bool:
        try:
            return await _is_ready(self.registry.find(call.model, call.version))
        except NotFound:
            return False

    def _metadata(self, call: control.ModelMetadata) -> dict[str, Any]:
        model = self.registry.find(call.model, call.version)
        config = model.config

        versions = [int(model.version)] if call.version else sorted(self.registry.records[model.key].serving)
        metadata = {
            "name": call.model,
            "versions": list(map(str, versions)),
            "platform": config["platform"] or config["backend"],
            "inputs": model.tensors("input"),
            "outputs": model.tensors("output"),
        }
        if properties := copy.deepcopy(model.properties) | as_properties(model.names):
            metadata["properties"] = properties
        return metadata

    def _statistics(self, call: control.ModelStatistics) -> list[dict[str, Any]]:
        record = self.registry.record(call.model)
        if call.model and not (record and record.serving):
            raise InvalidArgument(f"requested model {quote(call.model)} is not available")
        models = self.registry if record is None else record.serving.values()
        chosen = [model for model in models if call.version in ("", model.version)]
        if call.model and not chosen:
            raise InvalidArgument(f"requested model version is not available for model '{call.model}'")
        return [{"name": model.name, "version": model.version, **model.statistics.report()} for model in chosen]

    async def _index(self, call: control.RepositoryIndex) -> list[dict[str, str]]:
        listing = Listing() if call.only_ready else await self.models.access.scan()
        for outage in listing.outages.values():
            log.warning("the index lists only the models that have been loaded from there: %s", outage.message)
        records = dict(self.registry.records)
        for stored in itertools.chain.from_iterable(listing.models.values()):
            name = printable(stored.name)
            key = self.models.access.key_of(name, stored.namespace)
            if key not in records:
                records[key] = ModelRecord(key, name)
        models = await asyncio.gather(*(index_rows(records[key]) for key in sorted(records)))
        rows = list(itertools.chain.from_iterable(models))
        return [row for row in rows if row.get("state") == Readiness.READY.name] if call.only_ready else rows

    async def _load(self, call: control.LoadModel) -> None:
        self._check_explicit_mode()
        name, models = call.model, self.models
        if not is_model_name(name):
            raise InvalidArgument(f"failed to load {quote(name)}, that is not the name of a folder")
        operation = models.operation("all")
        requests = await models.resolve(operation, name)
        if call.files and not requests:
            requests = [LoadRequest(models.access.key_of(name, ""), name, None)]
        if not requests:
            raise _unknown(name, await models.access.scan())
        if call.config or call.files:
            # Once files are stored, only a load sees to their removal, so a caller that hangs up must not prevent it.
            failures = await asyncio.shield(self._answering.spawn(self._load_override(operation, requests, call)))
        else:
            failures = await models.load(operation, requests)
        if failures:
            raise next(iter(failures.values()))

    async def _load_override(
        self, operation: Operation, requests: list[LoadRequest], call: control.LoadModel
    ) -> dict[str, Error]:
        request, settings = requests[0], self.repository
        try:
            if len(requests) > 1:
                raise InvalidArgument(f"{len(requests)} repositories have it, so an override is ambiguous")
            arguments = request.stored, settings.model_config_name, settings.allow_model_upload or call.trusted
            override = await self.models.access.run(read_override, request.name, call.config, call.files, *arguments)
        except Error as error:
            raise error_for(error.code, f"failed to load '{request.name}', {error.message}") from None
        try:
            return await self.models.load(operation, [request._replace(override=override)])
        except BaseException:
            # The server is stopping, perhaps before the load has taken charge of the files.
            if override.upload is not None:
                shutil.rmtree(override.upload, ignore_errors=True)
            raise

    async def _unload(self, call: control.UnloadModel) -> None:
        self._check_explicit_mode()
        for record in list(self.registry.named(call.model)):
            await asyncio.shield(self.models.unload(record, dependents=call.dependents))

    async def _register(self, call: control.RegisterRepository) -> None:
        access = self.models.access
        await access.run(self._changeable_repositories().add, call.path, call.names, self.plugins)

    async def _unregister(self, call: control.UnregisterRepository) -> None:
        await self.models.access.run(self._changeable_repositories().remove, call.path)

    def _changeable_repositories(self) -> Repositories:
        if self.repository.model_control_mode != "explicit":
            raise Unsupported("repository registration is not allowed if model control mode is not EXPLICIT")
        return self.models.access.repositories

    def _check_explicit_mode(self) -> None:
        if self.stopping:
            raise Unavailable("Server is stopping")
        if self.repository.model_control_mode == "poll":
            raise Unavailable("explicit model load / unload is not allowed if polling is enabled")
        if self.repository.model_control_mode != "explicit":
            raise Unavailable(
                "explicit model load / unload is not allowed; start the server with --model-control-mode=explicit"
            )

    # Stopping. A deadline is a time of `time.monotonic()`.

    def turn_unready(self) -> None:
        """The server will stop soon, but serves everything until then."""
        self._unready = True

    async def wind_down(self, deadline: float) -> None:
        """Start no more sequences, and wait for the open ones, whose next steps still need the frontends."""
        self.stopping = True
        self._background.cancel()
        for model in self._versions():
            model.stop_delaying()
        await _wait_while(self._with_sequences, deadline)

    def _with_sequences(self) -> list[Signal]:
        """An accepted START counts too, though a load, an earlier step or a calling model may still have it."""
        signals = [each.activity for each in self.pending.values() if any(r.sequence_start for r in each.callbacks)]
        for model in self._versions():
            if model.open_sequences or (model.leases and any(request.sequence_start for request in model.requests())):
                signals.append(model.activity)
        return signals

    async def drain(self, deadline: float) -> None:
        """Wait for every accepted request. All models stay, since any of them may yet be called."""

        def with_requests() -> list[Signal]:
            loading = [each.activity for each in self.pending.values()]
            return loading + [model.activity for model in self._versions() if model.leases]

        await _wait_while(with_requests, deadline)

    async def close(self, timeout: float) -> None:
        """Fail what is still open, and give each model `timeout` seconds to close."""
        self.stopping = True
        self._background.cancel()
        if unfinished := sum(model.leases for model in self._versions()):
            log.warning("stopping with %d requests unfinished", unfinished)
        try:
            await self.models.close(timeout)
            await self._background.wait()
        finally:
            await self.plugins.notify_all("despina_close")
            self.clock.close()
            stop_offloading()

    def _versions(self) -> list[ModelVersion]:
        return [model for record in self.registry.records.values() for model in record.built()]


async def _wait_while(busy: Callable[[], list[Signal]], deadline: float) -> None:
    """`busy` returns a signal for each thing that is worth waiting for."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(deadline - time.monotonic()):
            while signals := busy():
                await wait_for_any(signals)


def _unknown(name: str, listing: Listing) -> Error:
    hint = suggest(name, listing.models) or ": no repository has a folder of that name"
    return InvalidArgument(f"failed to load {quote(name)}, failed to poll from model repository{hint}")


def _no_shared_memory(request: Request, plugins: PluginManager) -> Error:
    """For a request that names regions which no plugin has read."""
    inputs, outputs = request.shared_memory
    region = next(iter([*(span for _, _, span in inputs.values()), *outputs.values()]))[0]
    return NotFound(
        f"Unable to find shared memory region: {quote(region)}; "
        f"the server was started without --allow-client-shm=true{plugins.absent()}"
    )


async def _all_ready(models: list[ModelVersion]) -> bool:
    """Only a model that has to be asked costs a task."""
    slow = []
    for model in models:
        if model.health_is_slow:
            slow.append(model)
        elif not await _is_ready(model):
            return False
    return all(await asyncio.gather(*map(_is_ready, slow)))


async def _is_ready(model: ModelVersion) -> bool:
    return (await model.health()).state is Readiness.READY
