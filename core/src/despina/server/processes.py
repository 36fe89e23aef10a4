"""Lets another process serve ports with the same plugins and options as this one."""

import importlib
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

from despina.base.errors import Error, InvalidArgument
from despina.base.gateway import Gateway
from despina.discovery.manager import PASSED_IN, Plugin, PluginManager
from despina.frontends.ports import Ports, PortsState, wanted_ports
from despina.server.options import Options, setting_fields
from despina.server.plugins import load_plugins

_FRONTEND_HOOKS = ("despina_authenticator", "despina_routes", "despina_api_routes", "despina_endpoints")


@dataclass(frozen=True)
class _Origin:
    options: dict[str, Any]
    disabled: list[str]
    modules: list[str]
    """The plugins that were passed to `Server`, and that the frontends need."""
    import_path: list[str]
    required: list[str]
    """The names of all plugins that the frontends need. Without one, a port might be open to anyone."""


def describe_origin(options: Options, plugins: PluginManager, port_owners: Collection[Plugin]) -> dict[str, Any]:
    """For `PortsState.origin`. Raises if another process could not have a hook that its ports need."""
    uses = [(hook, *each) for hook in _FRONTEND_HOOKS for each in plugins.implementers(hook)]
    uses += [("despina_ports", *each) for each in plugins.implementers("despina_ports") if each[0] in port_owners]
    for hook, plugin, holder in uses:
        if holder is not plugin.implementation or (plugin.origin == PASSED_IN and not _is_importable(holder)):
            raise InvalidArgument(
                f"{plugin} has the hook {hook} on an object that a frontend process cannot import; "
                "put that hook in an importable module which is the plugin, or serve without frontend processes"
            )
    needed = [plugin for plugin in plugins.plugins if any(plugin is user for _, user, _ in uses)]
    modules = [plugin.name for plugin in needed if plugin.origin == PASSED_IN]
    disabled = [plugin.name for plugin in plugins.plugins if plugin.disabled and plugin.origin != PASSED_IN]
    path = [str(folder) for folder in sys.path] if modules else []
    return asdict(_Origin(options.given, disabled, modules, path, [plugin.name for plugin in needed]))


def _is_importable(holder: object) -> bool:
    if not isinstance(holder, ModuleType) or holder.__name__ == "__main__":
        return False
    return holder.__spec__ is not None and sys.modules.get(holder.__name__) is holder


def restore_ports(gateway: Gateway, state: PortsState) -> Ports:
    """In a new process, the `Ports` that another's `snapshot` describes."""
    origin = _Origin(**state.origin)
    if origin.modules:
        sys.path[:] = origin.import_path
    plugins = load_plugins(origin.disabled, [importlib.import_module(name) for name in origin.modules])
    loaded = {plugin.name for plugin in plugins.plugins if plugin.implementation is not None}
    if missing := [name for name in origin.required if name not in loaded]:
        raise Error(f"it cannot load plugin '{missing[0]}', which the server uses; see despina plugins")
    # A plugin that only the engine's process has may have had options too.
    known = setting_fields(plugins)
    options = Options({name: value for name, value in origin.options.items() if name in known}, plugins)
    wanted = {name: port for name, port in wanted_ports(options, plugins).items() if name in state.loopback}
    return Ports(gateway, options, plugins, wanted, state)
