"""Finds a server's plugins: the built-in ones, the installed ones, and those that a program passes in."""

import functools
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Collection, Iterable
from pathlib import Path

from despina.base.errors import InvalidArgument, quote, suggest
from despina.discovery.manager import ACCESS_ENTRY_POINTS, BUILT_IN, PASSED_IN, PluginManager
from despina.server import hookspecs

_BUILT_IN_FOLDER = Path(__file__).parents[1] / "builtin"


def load_plugins(disabled: Collection[str] = (), extra: Iterable[object] = ()) -> PluginManager:
    """A disabled plugin is not even imported. A fault in one of `extra` is raised, and any other's is recorded."""
    manager = PluginManager(hookspecs)
    for package in pkgutil.iter_modules([str(_BUILT_IN_FOLDER)]):
        load = functools.partial(importlib.import_module, f"despina.builtin.{package.name}.plugin")
        manager.add(package.name, BUILT_IN, load, disabled)
    installed = importlib.metadata.entry_points()
    for entry in (*installed.select(group=ACCESS_ENTRY_POINTS), *installed.select(group="despina")):
        origin = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
        manager.add(entry.name, origin, entry.load, disabled).entry_point_group = entry.group
    for given in extra:
        name = getattr(given, "__name__", type(given).__name__)
        plugin = manager.add(name, PASSED_IN, lambda given=given: given, disabled)  # type: ignore[misc]
        if plugin.fault:
            raise InvalidArgument(f"plugin '{name}' cannot be used: {plugin.fault}")
    names = [plugin.name for plugin in manager.plugins]
    for name in disabled:
        if name not in names:
            hint = suggest(name, names) or "; see despina plugins"
            raise InvalidArgument(f"--disable-plugin is {quote(name)}, which is no plugin{hint}")
    return manager
