"""The hooks of SageMaker."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from despina.builtin.sagemaker.models import UnloadArchive, unload_archive
from despina.builtin.sagemaker.settings import PREFIX, SERVER_VARIABLES, SageMakerSettings, check_safe_ports
from despina.plugins import CommandSpec, hookimpl
from despina.plugins.engine import Engine
from despina.plugins.ports import PortContext, PortServer, PortSpec
from despina.plugins.settings import Options


@hookimpl
def despina_settings() -> list[type]:
    return [SageMakerSettings]


@hookimpl
def despina_commands() -> list[CommandSpec]:
    return [CommandSpec("sagemaker", "despina.builtin.sagemaker.command:main", "serve as a SageMaker container")]


@hookimpl
def despina_defaults(given: Mapping[str, Any]) -> dict[str, str] | None:
    if not given.get("allow_sagemaker"):
        return None
    return {flag: value for name, flag in SERVER_VARIABLES.items() if (value := os.environ.get(PREFIX + name))}


@hookimpl
def despina_configure(engine: Engine) -> None:
    engine.handle(UnloadArchive, functools.partial(unload_archive, engine))


@hookimpl
def despina_ports(options: Options) -> list[PortSpec]:
    def serve(context: PortContext) -> PortServer:
        from despina.builtin.sagemaker.port import SageMakerPort

        return SageMakerPort(context, options)

    check_safe_ports(options)
    settings = options[SageMakerSettings]
    if not settings.allow_sagemaker:
        return []
    spec = PortSpec(
        "sagemaker",
        settings.sagemaker_port,
        serve,
        address=settings.sagemaker_address,
        title="Sagemaker HTTPService",
        url="http://{address}",
        has_probes=True,
    )
    return [spec]
