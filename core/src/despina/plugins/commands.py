"""For a subcommand of `despina`, which `despina_commands` adds."""

from despina.backend.cores import usable_cores
from despina.server.plugins import load_plugins

__all__ = ["load_plugins", "usable_cores"]
