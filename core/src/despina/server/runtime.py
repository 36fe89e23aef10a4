"""A whole server on one event loop: an engine, with frontends before it."""

import asyncio
import time
from collections.abc import Sequence

from despina.base.errors import Error, InvalidArgument
from despina.discovery.manager import PluginManager
from despina.engine.engine import Engine
from despina.engine.settings import HostingSettings, RepositorySettings
from despina.frontends.settings import ServerSettings
from despina.server.frontends import FrontendManager
from despina.server.logs import Logs
from despina.server.options import Options


def create_engine(paths: Sequence[str], options: Options, plugins: PluginManager) -> Engine:
    """An engine that its plugins have set up, and that has loaded nothing yet. Call it on the loop.

    If a plugin fails to set it up, the engine's `start` raises that, so that its `close` reaches the other plugins.
    """
    plugins = plugins.copy()
    engine = Engine(paths, options[RepositorySettings], options[HostingSettings], plugins)
    try:
        plugins.configure(engine=engine, options=options)
    except Error as error:
        engine.setup_failure = error
    return engine


class ServerRuntime(FrontendManager):
    """What `despina serve` and `despina.Server` run."""

    def __init__(
        self,
        paths: Sequence[str],
        options: Options,
        plugins: PluginManager,
        logs: Logs,
        *,
        named_ports_only: bool = False,
    ) -> None:
        if not paths and not options[RepositorySettings].model_repository:
            raise InvalidArgument("nothing to serve: give a model repository, a model's folder or a model file")
        self.engine = engine = create_engine(paths, options, plugins)
        super().__init__(options, engine.plugins, logs, engine, engine, named_ports_only=named_ports_only)

    async def _start(self) -> None:
        if self.engine.setup_failure is not None:
            raise self.engine.setup_failure  # Before any port is bound.
        await super()._start()
        await self._plugins.notify("despina_serving")

    async def drain(self) -> None:
        settings = self._options[ServerSettings]
        deadline = time.monotonic() + settings.exit_delay_secs + settings.exit_timeout_secs
        await asyncio.gather(super().drain(), self._plugins.notify_all("despina_drain", deadline=deadline))
