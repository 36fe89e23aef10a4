"""Registers the commands, the console and Hugging Face's ids. Every start imports this, so it imports no command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from despina.plugins import CommandSpec, RoutesSpec, hookimpl
from despina.plugins.endpoints import Endpoint
from despina_tools.console import latency

if TYPE_CHECKING:
    from despina.plugins.engine import Engine
    from despina.plugins.routes import Routes


@hookimpl
def despina_commands() -> list[CommandSpec]:
    return [
        CommandSpec(
            "add", "despina_tools.add.command:main", "put a model file or a Hugging Face model in a repository"
        ),
        CommandSpec("infer", "despina_tools.infer:main", "send text, an image, an array or a table to a model"),
        CommandSpec("score", "despina_tools.score.command:main", "run a model on a table or a folder, with no server"),
        CommandSpec("perf", "despina_tools.perf.command:main", "measure a model's throughput and latency"),
        CommandSpec("tune", "despina_tools.tune.command:main", "find the fastest config within a latency budget"),
        CommandSpec("compare", "despina_tools.compare.command:main", "check that two servers give the same answers"),
    ]


@hookimpl
def despina_routes() -> list[RoutesSpec]:
    return [RoutesSpec("/ui", "despina_tools.console.routes:router", group="public")]


@hookimpl
def despina_api_routes(routes: "Routes") -> None:
    from despina_tools.console.routes import add_home

    add_home(routes)


@hookimpl
def despina_endpoints() -> list[Endpoint]:
    return [latency.endpoint()]


class PretrainedModels:
    """Lets one server take a Hugging Face id, or a folder that Transformers saved, in place of a repository."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    @hookimpl
    def despina_model_path(self, path: str) -> Path | None:
        if os.path.exists(path) and not any(os.path.exists(f"{path}/{name}.json") for name in ("config", "modules")):
            return None
        from despina_tools.add.serving import model_path

        return model_path(path, self._engine.hosting, self._engine.backends)


@hookimpl
def despina_configure(engine: "Engine") -> PretrainedModels:
    engine.handle(latency.LatencyHistograms, lambda call: latency.histograms(engine))
    return PretrainedModels(engine)
