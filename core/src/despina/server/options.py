"""Every setting of a server: the core's, and those that its plugins declare."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from despina.base.errors import InvalidArgument, quote, suggest
from despina.base.settings import check_settings, flag_of
from despina.discovery.manager import PluginManager
from despina.engine.settings import HostingSettings, RepositorySettings
from despina.frontends.settings import AccessSettings, GrpcSettings, HttpSettings, LimitSettings, ServerSettings
from despina.server.logs import LogSettings

S = TypeVar("S")

KINDS: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number"}

_CORE_GROUPS = (
    RepositorySettings,
    ServerSettings,
    HttpSettings,
    GrpcSettings,
    AccessSettings,
    LimitSettings,
    HostingSettings,
    LogSettings,
)


def setting_groups(plugins: PluginManager) -> list[Any]:
    """The dataclasses whose fields are the server's flags, in the order of the help text."""
    groups: list[Any] = list(_CORE_GROUPS)
    owners = {field.name: "Despina" for group in groups for field in dataclasses.fields(group)}
    for plugin, group in plugins.specs("despina_settings", type):
        if not dataclasses.is_dataclass(group) or not all("help" in f.metadata for f in dataclasses.fields(group)):
            raise InvalidArgument(f"{plugin} lists {group.__name__}, which is not a dataclass of `setting` fields")
        for field in dataclasses.fields(group):
            if field.name in owners:
                raise InvalidArgument(f"both {owners[field.name]} and {plugin} have the flag {flag_of(field.name)}")
            owners[field.name] = str(plugin)
        groups.append(group)
    return groups


def setting_fields(plugins: PluginManager) -> dict[str, dataclasses.Field[Any]]:
    """Every setting, by its flag's name with underscores."""
    return {field.name: field for group in setting_groups(plugins) for field in dataclasses.fields(group)}


class Options:
    """A server's settings, checked. `options[HttpSettings]` is the instance of that dataclass."""

    def __init__(self, values: Mapping[str, Any], plugins: PluginManager) -> None:
        """The keys of `values` are the flags' names, with underscores."""
        known = setting_fields(plugins)
        for name in values:
            if name not in known:
                raise InvalidArgument(f"there is no option {quote(name)}{suggest(name, known)}{plugins.absent()}")
        self.given = {name: _typed(known[name], value) for name, value in values.items()}
        """The settings that were given, as plain data."""
        self._groups: dict[type, Any] = {}
        for group in setting_groups(plugins):
            given = [field for field in dataclasses.fields(group) if field.name in values]
            self._groups[group] = group(**{field.name: self.given[field.name] for field in given})
            check_settings(self._groups[group])

    def __getitem__(self, group: type[S]) -> S:
        settings: S = self._groups[group]
        return settings

    def get(self, name: str, default: Any) -> Any:
        """A setting by its name, for one that belongs to another plugin. `default` if no plugin has it."""
        return next((vars(group)[name] for group in self._groups.values() if name in vars(group)), default)

    def warnings(self) -> list[str]:
        """The flags that do nothing beside the others. Triton starts with them, so they are not refused."""
        found = []
        for settings in self._groups.values():
            for field in dataclasses.fields(settings):
                needs = field.metadata["needs"]
                if needs is not None and getattr(settings, field.name) != field.default and not needs[0](settings):
                    found.append(f"{flag_of(field.name)} has no effect without {needs[1]}")
        stalls = self[LimitSettings].write_timeout_secs != LimitSettings.write_timeout_secs
        if stalls and self[GrpcSettings].grpc_transport == "grpcio":
            found.append("--write-timeout-secs has no effect on gRPC with --grpc-transport=grpcio")
        return found


def _typed(field: dataclasses.Field[Any], value: Any) -> Any:
    kind = type(field.default)
    if kind is tuple:
        items = value if isinstance(value, (list, tuple)) else [value]
        return tuple(_text(field, item) for item in items)
    if kind is str:
        return _text(field, value)
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise InvalidArgument(f"{flag_of(field.name)} is {quote(value)} but takes {KINDS[kind]}")
    return value


def _text(field: dataclasses.Field[Any], value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise InvalidArgument(f"{flag_of(field.name)} is {quote(value)} but takes text")
    return os.fspath(value)
