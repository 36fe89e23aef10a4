"""Registers the commands and the console. Every server start imports this, so it imports none of them."""

from despina.plugins import CommandSpec, RoutesSpec, hookimpl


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
