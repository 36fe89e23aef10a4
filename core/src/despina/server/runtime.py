"""Wires an engine to its ports."""

import asyncio
from collections.abc import Sequence
from typing import Any

from despina.base.errors import InvalidArgument
from despina.builtin.tracing import Tracer
from despina.engine.engine import Engine
from despina.engine.gateway import LocalGateway
from despina.frontends.metrics import Exporter
from despina.server.frontends import FrontendManager
from despina.server.logs import Logs
from despina.server.options import Options


class ServerRuntime(FrontendManager):
    def __init__(self, paths: Sequence[str], options: Options, logs: Logs) -> None:
        if not paths and not options.repository.model_repository:
            raise InvalidArgument("nothing to serve: give a model repository, a model's folder or a model file")
        self.engine = Engine(paths, options.repository, options.hosting, options.sharing)
        exporter = Exporter(self.engine, options.metrics)
        self._tracer = Tracer(self.engine.registry, options.tracing)
        methods: dict[str, Any] = {
            "log_settings": logs.settings,
            "refused": self._count_refusals,
            "trace_settings": self._tracer.settings,
        }
        super().__init__(options, self.engine, LocalGateway(self.engine, methods), exporter)

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await asyncio.to_thread(self._tracer.close)
