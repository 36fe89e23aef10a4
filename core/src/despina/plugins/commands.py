"""For a subcommand of `despina`, which `despina_commands` adds."""

from despina.backend.cores import allot_cores, usable_cores
from despina.cli import run_command
from despina.cli.flags import CommandLine
from despina.cli.flags import parse as parse_flags
from despina.cli.serve import run as run_server
from despina.cli.serve import serve
from despina.cli.tables import escaped, table
from despina.discovery.manager import PluginManager
from despina.engine.gpus import hide_gpus
from despina.server.plugins import load_plugins
from despina.server.runtime import create_engine

__all__ = [
    "CommandLine",
    "PluginManager",
    "allot_cores",
    "create_engine",
    "escaped",
    "hide_gpus",
    "load_plugins",
    "parse_flags",
    "run_command",
    "run_server",
    "serve",
    "table",
    "usable_cores",
]
