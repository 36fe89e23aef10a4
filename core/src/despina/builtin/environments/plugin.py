"""The flags and hooks of the environments plugin."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.plugins import BackendSpec, hookimpl
from despina.plugins.engine import Environment
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.repository import ModelSource
from despina.plugins.settings import Options, for_model, setting

log = logging.getLogger("despina")


@dataclass(frozen=True)
class EnvironmentSettings:
    """Python environments"""

    allow_requirements: bool = setting(False, "build an environment from a model's requirements.txt")
    numpy: tuple[str, ...] = setting(
        (),
        "the numpy that Python models run on: all of them, or one. It is installed into the cache if need be",
        value="[MODEL=]1|2",
    )

    def __post_init__(self) -> None:
        for item in self.numpy:
            if item.rpartition("=")[2] not in ("1", "2"):
                raise InvalidArgument(f"--numpy is {quote(item)} but takes [MODEL=]1 or [MODEL=]2")


@hookimpl
def despina_settings() -> list[type]:
    return [EnvironmentSettings]


@hookimpl
def despina_configure(options: Options) -> object:
    return Environments(options[EnvironmentSettings])


class Environments:
    """The hooks that need one server's settings."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self._settings = settings

    @hookimpl
    def despina_worker_environment(
        self, source: ModelSource, folder: Path, config: dict[str, Any], backend: BackendSpec
    ) -> Environment | None:
        from despina.builtin.environments.environments import find_environment

        return find_environment(
            {key: entry["string_value"] for key, entry in config["parameters"].items()},
            source.in_repository(source.folder),
            source.in_repository(folder),
            allow_requirements=self._settings.allow_requirements,
            numpy=for_model(self._settings.numpy, source.name) if backend.script else "",
        )

    @hookimpl
    def despina_started(self, names: Collection[str]) -> None:
        for item in self._settings.numpy:
            if (name := item.rpartition("=")[0]) and name not in names:
                log.warning("--numpy names model %s, which no repository has", quote(name))
