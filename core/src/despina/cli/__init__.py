"""The `despina` command."""

import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from despina.base.errors import Error, NotFound, quote, suggest
from despina.base.version import __version__
from despina.cli.tables import escaped
from despina.discovery.specs import CommandSpec
from despina.server.plugins import load_plugins

_SPECS = (
    CommandSpec("serve", "despina.cli.serve:main", "serve a repository, a model's folder or a model file"),
    CommandSpec("backends", "despina.cli.backends:main", "list the installed backends, and those that fail to import"),
    CommandSpec("plugins", "despina.cli.plugins:main", "list the built-in and installed plugins, and those that fail"),
)
_OWN = {command.name: command for command in _SPECS}


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    _buffer_lines()
    try:
        status = _run(*words or ["--help"])
        print(end="", flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    return status


def _buffer_lines() -> None:
    """Have standard output written a line at a time, where `PYTHONUNBUFFERED` or `-u` has taken its buffer away.

    With no buffer, Python drops the rest of a write that is interrupted while it waits for room in a pipe. A signal
    does that, and so does the kernel, a moment after uvloop has closed a loop.
    """
    stream = sys.stdout
    if stream is sys.__stdout__ and isinstance(stream, io.TextIOWrapper) and stream.write_through:
        buffer = io.BufferedWriter(io.FileIO(stream.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)


def _run(name: str, *rest: str) -> int:
    if name == "--version":
        print(f"despina {__version__}")
        return 0
    # The core's own commands load the plugins themselves, without those that are disabled.
    commands, broken = (_OWN, {}) if name in _OWN else _all_commands()
    if name in ("--help", "-h", "help"):
        print("usage: despina COMMAND [--help]\n")
        print(*(f"  {command.name:11} {command.help}" for command in commands.values()), sep="\n")
        print(*(f"\n'{plugin}' cannot be used: {reason}" for plugin, reason in broken.items()), sep="", end="")
        return 0
    if name not in commands:
        hint = "; to start a server, put 'serve' first" if name.startswith("-") else suggest(name, commands)
        fault = broken.get(name) or f"there is no command {quote(name)}{hint or '; see despina --help'}"
        print(f"despina: {fault}", file=sys.stderr)
        return 2
    try:
        return int(pkgutil.resolve_name(commands[name].target)(list(rest)))
    except Error as error:
        print(f"despina {name}: {escaped(error.message)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def run_command(name: str, arguments: Sequence[str]) -> int:
    """Run a subcommand in this process, and return its exit status. An `Error` is raised, and not printed."""
    commands, broken = _all_commands()
    if name not in commands:
        raise NotFound(broken.get(name) or f"there is no command {quote(name)}")
    return int(pkgutil.resolve_name(commands[name].target)(list(arguments)))


def _all_commands() -> tuple[dict[str, CommandSpec], dict[str, str]]:
    """The commands by name, and why each other command or plugin cannot be used."""
    commands, owners = dict(_OWN), dict.fromkeys(_OWN, "Despina")
    broken: dict[str, str] = {}
    plugins = load_plugins()
    for plugin, command in plugins.specs("despina_commands", CommandSpec):
        package = plugin.origin
        if command.name in owners:
            broken[command.name] = f"both {owners[command.name]} and {package} provide '{command.name}'; uninstall one"
            commands.pop(command.name, None)
        else:
            commands[command.name], owners[command.name] = command, package
    for plugin in plugins.plugins:
        if plugin.fault:
            broken.setdefault(plugin.name, plugin.fault)
    return commands | _OWN, broken
