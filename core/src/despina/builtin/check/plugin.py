"""The hook that adds the command."""

from despina.plugins import CommandSpec, hookimpl


@hookimpl
def despina_commands() -> list[CommandSpec]:
    target = "despina.builtin.check.command:main"
    return [CommandSpec("check", target, "load models with no port open, and report every fault")]
