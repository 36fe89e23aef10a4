"""Finds installed plugins. A broken one costs only its own models, commands or routes."""

import importlib.metadata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pluggy

from despina.base.errors import Unavailable, quote, suggest
from despina.discovery import specs as hooks
from despina.discovery.first_party import FIRST_PARTY, how_to_install
from despina.discovery.specs import API, BackendSpec, CommandSpec, RoutesSpec

EntryPoints = Iterable[importlib.metadata.EntryPoint] | None

_RETURNS = {"despina_backends": BackendSpec, "despina_commands": CommandSpec, "despina_routes": RoutesSpec}


@dataclass(frozen=True)
class Backend:
    spec: BackendSpec
    package: str


@dataclass
class Backends:
    found: dict[str, Backend] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    """Why a backend cannot be used, by its name, or by its entry point's name if it never got to say."""

    @property
    def specs(self) -> list[BackendSpec]:
        return [backend.spec for backend in self.found.values()]

    def get(self, name: str) -> BackendSpec:
        if name in self.found:
            return self.found[name].spec
        if name in self.broken:
            raise Unavailable(f"backend '{name}' is installed but cannot be used: {self.broken[name]}")
        if name in FIRST_PARTY:
            advice = f"; {how_to_install(name)}"
        else:
            advice = suggest(name, [*self.found, *FIRST_PARTY]) or "; install the package that provides it"
        raise Unavailable(f"backend {quote(name)} is not installed{advice} {self.summary()}")

    def summary(self) -> str:
        broken = "".join(f"; '{name}' failed: {reason}" for name, reason in self.broken.items())
        return f"(installed backends: {', '.join(sorted(self.found)) or 'none'}{broken})"

    def add(self, spec: BackendSpec, package: str) -> None:
        if spec.api > API:
            self.broken[spec.name] = (
                f"{package} needs backend API {spec.api} and this Despina has {API}; upgrade Despina"
            )
        elif spec.name in self.found:
            rival = self.found.pop(spec.name).package
            self.broken[spec.name] = f"both {rival} and {package} provide it; uninstall one"
        elif spec.name in self.broken:
            self.broken[spec.name] += f" ({package} provides it too)"
        else:
            self.found[spec.name] = Backend(spec, package)


def discover(entry_points: EntryPoints = None) -> Backends:
    backends = Backends()
    for package, spec in registered("despina_backends", backends.broken, entry_points):
        backends.add(spec, package)
    return backends


def registered(hook: str, broken: dict[str, str], entry_points: EntryPoints = None) -> Iterator[tuple[str, Any]]:
    """What each package returns from a hook. Why an entry point failed goes into `broken`."""
    for entry in importlib.metadata.entry_points(group="despina") if entry_points is None else entry_points:
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
        # A manager each, so that one plugin's exception cannot hide another's result.
        manager = pluggy.PluginManager("despina")
        manager.add_hookspecs(hooks)
        try:
            manager.register(entry.load())
            specs = [spec for specs in getattr(manager.hook, hook)() for spec in specs]
            if strays := [spec for spec in specs if not isinstance(spec, _RETURNS[hook])]:
                raise TypeError(f"{hook} returned {quote(strays[0])}, which is not a {_RETURNS[hook].__name__}")
        except Exception as error:
            broken[entry.name] = f"{package} raised {type(error).__name__}: {error}"
        else:
            yield from ((package, spec) for spec in specs)
