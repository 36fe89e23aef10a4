"""`despina plugins`: every plugin, where it comes from, and whether it can be used."""

import argparse
import sys

from despina.cli.tables import table
from despina.discovery.manager import Plugin
from despina.discovery.specs import BackendSpec, CommandSpec, RoutesSpec
from despina.server.plugins import load_plugins


def main(arguments: list[str]) -> int:
    description = "List the plugins. The exit status is 1 if one cannot be used. `--disable-plugin` takes these names."
    argparse.ArgumentParser("despina plugins", description=description).parse_args(arguments)
    manager = load_plugins()
    # A fault in one of these hooks shows only when it is called.
    manager.specs("despina_backends", BackendSpec)
    manager.specs("despina_commands", CommandSpec)
    manager.specs("despina_routes", RoutesSpec)
    manager.specs("despina_settings", type)
    rows = [
        (plugin.name, plugin.origin, f"failed: {plugin.fault}" if plugin.fault else _summary(plugin))
        for plugin in manager.plugins
    ]
    print(table([("Plugin", "From", "What it does"), *rows]))
    return int(any(plugin.fault for plugin in manager.plugins))


def _summary(plugin: Plugin) -> str:
    """The first line of its docstring, or else its hooks. A module named `plugin` stands for its whole package."""
    package, _, module = getattr(plugin.implementation, "__name__", "").rpartition(".")
    text = plugin.implementation.__doc__
    if module == "plugin" and package in sys.modules:
        text = sys.modules[package].__doc__ or text
    return text.strip().splitlines()[0] if text else ", ".join(plugin.hooks)
