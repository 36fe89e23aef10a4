"""Every hook that a plugin can implement. docs/extending/plugins.md shows how each is used.

No hook runs for a request: hooks run at start or at load, and some return a function that does. A hook that has
nothing to add returns None, and then costs nothing. An implementation may leave out any of its arguments.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from despina.discovery.specs import hookspec

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
    from pathlib import Path

    from despina.base.errors import ConfigError
    from despina.base.gateway import Gateway
    from despina.base.records import Request, Submit
    from despina.discovery.specs import BackendSpec, CommandSpec, RoutesSpec
    from despina.engine.engine import Engine
    from despina.engine.execution.cache_store import CacheStore
    from despina.engine.execution.limiter import InstanceLimiter
    from despina.engine.execution.model_version import ModelVersion
    from despina.engine.gpus import Gpu
    from despina.engine.models.observer import Load, LoadObserver
    from despina.engine.models.selection import VersionQuestion, VersionSelection
    from despina.engine.statistics.custom_metrics import Sample
    from despina.frontends.endpoints import Endpoint
    from despina.frontends.http.routing import Routes
    from despina.frontends.net.access import Authenticator
    from despina.frontends.net.port import PortSpec
    from despina.frontends.ports import FrontendPool, PortsState
    from despina.hosting.child import Environment
    from despina.ipc.channel import DeviceExporter
    from despina.repository.source import ModelSource
    from despina.repository.stored import Repository
    from despina.scheduling.scheduler import Scheduler
    from despina.server.options import Options


# What a plugin provides. These may be called in any of the server's processes, and before any engine exists.


@hookspec
def despina_backends() -> Iterable[BackendSpec]:
    """Return the backends that this plugin provides, without importing their frameworks."""


@hookspec
def despina_commands() -> Iterable[CommandSpec]:
    """Return the subcommands of `despina` that this plugin provides."""


@hookspec
def despina_routes() -> Iterable[RoutesSpec]:
    """Return the FastAPI routers that this plugin adds to the HTTP port."""


@hookspec
def despina_settings() -> Iterable[type]:
    """Return frozen dataclasses whose fields, made by `setting`, become flags and options of `despina.Server`."""


@hookspec
def despina_defaults(paths: Sequence[str], given: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return values for flags that a server's command line leaves out, such as from a platform's variables.

    `paths` and `given` are what the line has. It is not called for `despina.Server`.
    """


@hookspec
def despina_endpoints() -> Iterable[Endpoint]:
    """Return the HTTP routes and gRPC methods that carry this plugin's control calls."""


@hookspec
def despina_repository(url: str) -> Repository | None:
    """Open a model repository, if the URL's scheme is one of this plugin's. It may block. The first answer counts."""


@hookspec
def despina_gpus() -> Iterable[Gpu]:
    """Return the GPUs that instances can be placed on. It is not called with `--device=cpu`."""


# The frontends. These are called at start, on the loop of each process that serves a port.


@hookspec
def despina_ports(options: Options) -> Iterable[PortSpec]:
    """Return the ports that this plugin opens with these options."""


@hookspec
def despina_authenticator(
    options: Options, changed: Callable[[], None], inherited: Mapping[str, Any]
) -> Authenticator | None:
    """Return an authenticator that every caller must satisfy. If this raises, the server does not start.

    Call `changed`, from any thread, when an approval may no longer hold. `inherited` is empty, except in a frontend
    process, where it has the `snapshot` of the authenticators in the engine's process. An installed plugin with this
    hook must have its entry point in the group `despina.access`.
    """


@hookspec
def despina_api_routes(routes: Routes) -> None:
    """Add routes to the HTTP port beside the core's own, such as under /v2/models, each with its access group."""


@hookspec
def despina_frontend_pool(
    options: Options, gateway: Gateway, ports: list[str], snapshot: Callable[[], PortsState]
) -> FrontendPool | None:
    """Serve these ports in other processes. It is called only in the engine's, and the first answer counts.

    Each new process passes a fresh `snapshot()` to `restore_ports`, and so gets the same plugins and options.
    """


# A server's life. From here on, hooks are called in the engine's process, and on its loop unless they say otherwise.


@hookspec
def despina_configure(engine: Engine, options: Options) -> object:
    """Set the plugin up for one server, before any model loads.

    Return an object to keep state for that server: its methods that are marked with `hookimpl` are hooks too.
    """


@hookspec
def despina_model_path(path: str) -> Path | None:
    """Return a local path to serve in place of a PATH of `despina serve`, such as the name of a model on a hub.

    It runs in a thread at start, and the first answer counts. It is not called for `--model-repository`.
    """


@hookspec
def despina_started(names: Collection[str]) -> Awaitable[None] | None:
    """The models that load at start have loaded, or failed to. `names` has every model in the repositories."""


@hookspec
def despina_serving() -> Awaitable[None] | None:
    """The start has succeeded, and every port answers. A plugin that fetches its own requests begins now.

    Unlike `despina_started`, it is not called for an engine that serves nobody, such as that of `despina check`.
    """


@hookspec
def despina_drain(deadline: float) -> Awaitable[None] | None:
    """The server has been told to stop. Take no more work, and finish the rest by this time of `time.monotonic()`.

    The models serve until it returns. A forced stop leaves it out or cancels it, and goes on to `despina_close`.
    """


@hookspec
def despina_close() -> Awaitable[None] | None:
    """Every model has closed. Release what the plugin holds.

    It is called even if the start failed. If that was in `despina_configure`, later plugins were not configured.
    """


@hookspec
def despina_metrics(max_age: float) -> Iterable[Sample] | Awaitable[Iterable[Sample]]:
    """Return the present values of this plugin's series. It is called at each scrape, and must not block.

    For a slow reading, make it async and use a thread. Such a reading may be reused for `max_age` seconds.
    """


@hookspec
def despina_cache_store(name: str, settings: Mapping[str, str]) -> CacheStore | None:
    """Open the response cache's store, if `--cache-config=NAME,KEY=VALUE` names one of this plugin's."""


# Loading a model.


@hookspec
def despina_config_fields() -> Iterable[str]:
    """Return the config fields that this plugin acts on, so that the core neither refuses nor warns of them.

    Such as `response_cache`, `parameters[despina.memory_mb]` or `model_repository_agents[checksum]`.
    """


@hookspec
def despina_check_config(config: dict[str, Any], completed: bool) -> Iterable[ConfigError]:
    """Return the faults of a config, which fail its load. A `ConfigWarning` is only logged.

    A load passes the completed config. `despina check` also passes the written one, with `completed` false: leave out
    any fault that auto-complete could mend there, such as a missing tensor or scheduler.
    """


@hookspec
def despina_select_versions(question: VersionQuestion) -> VersionSelection | None:
    """Choose the versions to serve, in place of `version_policy`. It runs in a thread, and the first answer counts."""


@hookspec
def despina_load(load: Load) -> LoadObserver | None:
    """Take part in one load of a model: supply or check its files, wait for room, or refuse it."""


@hookspec
def despina_worker_environment(
    source: ModelSource, folder: Path, config: dict[str, Any], backend: BackendSpec
) -> Environment | None:
    """Give the version in `folder` a Python of its own, and so worker processes.

    It runs in a thread, before the backend has completed the config. The first answer counts.
    """


@hookspec
def despina_device_exporter(instance: str, count: Callable[[str], None]) -> DeviceExporter | None:
    """Pass device tensors to and from a new worker. Without an answer, they go through host memory.

    `count(route)` adds a tensor to the version's `statistics.crossings`. The first answer counts.
    """


@hookspec
def despina_scheduler(config: dict[str, Any], folder: Path, instances: int, next: Scheduler) -> Scheduler | None:
    """Replace or adjust `next`, the scheduler that a new version would get. It runs in a thread.

    `folder` is the model's, and `instances` is how many will take requests. Raise a `ConfigError` to fail the load.
    """


@hookspec
def despina_instance_limiter() -> InstanceLimiter | None:
    """Decide when a free instance may take a batch, across all models. The first answer counts."""


@hookspec
def despina_model_loaded(model: ModelVersion) -> Awaitable[None] | None:
    """A version is built and warm, and has had no request. Raising an `Error` fails its load."""


# The path of a request. The hook is called ahead of time, and the function that it returns for each request.


@hookspec
def despina_route(next: Submit) -> Submit | None:
    """Wrap `next`, which finds a request's model and submits the request there. Ensemble steps do not pass here."""


@hookspec
def despina_intercept(model: ModelVersion, next: Callable[[Request], None]) -> Callable[[Request], None] | None:
    """Wrap `next`, which queues a request that has been checked against this version's config.

    It is called again whenever the model's versions change, or a plugin calls `engine.refresh_interceptors`.
    """
