"""`Server`: the whole server inside another program."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

import uvloop

from despina.base.client import Client
from despina.base.control import PollRepositories, RegisterRepository, UnregisterRepository
from despina.base.errors import Unavailable
from despina.base.gateway import Gateway, ask
from despina.base.records import Callback, Request
from despina.server.embedded_gateway import EmbeddedGateway
from despina.server.later_ports import LaterPorts, OpenPorts, with_port_switches
from despina.server.logs import Logs, LogSettings
from despina.server.options import Options
from despina.server.plugins import load_plugins
from despina.server.runtime import ServerRuntime


class Server(Client):
    """Serves models in this process, on a thread of its own. Use it with `with` or `async with`.

    Each path is a repository, a model's folder or a model file. The options are the flags of `despina serve`, with
    underscores. A port is opened only if its number or its `allow_*` option is given. `plugins` are modules or objects
    with hooks, which this server uses besides the installed ones.
    """

    def __init__(self, *paths: str | os.PathLike[str], plugins: Iterable[object] = (), **options: Any) -> None:
        self._paths = [os.fspath(path) for path in paths]
        disabled = options.get("disable_plugin", ())
        self._plugins = load_plugins([disabled] if isinstance(disabled, str) else disabled, plugins)
        self._options = Options(with_port_switches(options, self._plugins), self._plugins)
        self._own_log = any(name.startswith("log_") for name in options)
        self._thread: threading.Thread | None = None
        self._running: EmbeddedGateway | None = None
        self.addresses: dict[str, str] = {}
        """`host:port` of each open port, by its name: `http`, `grpc`, `metrics` or a plugin's."""

    @property
    def _gateway(self) -> EmbeddedGateway:  # type: ignore[override]
        if self._running is None:
            raise Unavailable("the server is not running; use it in a `with` block, or call start()")
        return self._running

    @property
    def gateway(self) -> Gateway:
        """The engine, for any thread. Its callbacks come on the server's own thread, and must not block."""
        return self._gateway

    def admit(self, request: Request, callback: Callback) -> None:
        """`gateway.submit`, but a refusal is raised, and then `callback` is never called."""
        self._gateway.admit(request, callback)

    def serves(self, model: str, version: int | str = "") -> bool:
        """Whether the model is loaded, at no cost. It is also False during a rollout, where `ready` can tell."""
        return self._gateway.serves(model, str(version))

    def register_repository(self, path: str | os.PathLike[str], names: Mapping[str, str] | None = None) -> None:
        """Add a repository, in explicit mode. `names` maps a folder to the name that its model is to have."""
        ask(self._gateway, RegisterRepository(os.fspath(path), dict(names or {})))

    def unregister_repository(self, path: str | os.PathLike[str]) -> None:
        """Remove a repository. The models that were loaded from it go on serving."""
        ask(self._gateway, UnregisterRepository(os.fspath(path)))

    def poll(self) -> None:
        """In poll mode, look for changes now, and wait for the loads that follow."""
        ask(self._gateway, PollRepositories())

    def open_ports(self, **options: Any) -> OpenPorts:
        """Open further ports, such as `http_port=0`, until the result or the server is closed."""
        return OpenPorts(self._gateway, options)

    def start(self) -> Self:
        """Load the models and open the ports, or raise `despina.Error`."""
        if self._thread is not None:
            raise Unavailable("the server is running already")
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stop: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(started)), name="despina", daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Finish the accepted requests, and unload the models."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stop.set_result(None)
            thread.join()

    async def _serve(self, started: concurrent.futures.Future[None]) -> None:
        logs, runtime, stop = Logs(self._options[LogSettings]), None, asyncio.wrap_future(self._stop)
        later = None
        try:
            if self._own_log:
                logs.install(whole_process=False)
            runtime = ServerRuntime(self._paths, self._options, self._plugins, logs, named_ports_only=True)
            if await runtime.start_unless(stop):
                self.addresses = runtime.addresses
                later = LaterPorts(runtime.engine, self._options, logs)
                self._running = EmbeddedGateway(runtime.engine)
                started.set_result(None)
                await stop
                await asyncio.gather(runtime.drain(), later.drain())
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)
        finally:
            if self._running is not None:
                self._running.closed = True
            self._running, self.addresses = None, {}
            if runtime is not None:
                await runtime.close()
            if later is not None:
                await later.close()
            logs.close()
            started.cancel()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.start)
        except asyncio.CancelledError:
            await asyncio.to_thread(self.close)
            raise

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
