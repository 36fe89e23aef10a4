"""The hooks of Vertex AI."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from despina.builtin.vertex_ai.settings import VertexSettings, defaults
from despina.plugins import hookimpl
from despina.plugins.ports import PortContext, PortServer, PortSpec
from despina.plugins.settings import Options


@hookimpl
def despina_settings() -> list[type]:
    return [VertexSettings]


@hookimpl
def despina_defaults(paths: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    return defaults(os.environ, paths, given)


@hookimpl
def despina_ports(options: Options) -> list[PortSpec]:
    def serve(context: PortContext) -> PortServer:
        from despina.builtin.vertex_ai.port import VertexPort

        return VertexPort(context, options)

    settings = options[VertexSettings]
    if not settings.allow_vertex_ai:
        return []
    spec = PortSpec(
        "vertex_ai",
        settings.vertex_ai_port,
        serve,
        address=settings.vertex_ai_address,
        title="Vertex AI HTTPService",
        url="http://{address}",
        has_probes=True,
    )
    return [spec]
