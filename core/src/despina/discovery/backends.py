"""The backends that the plugins provide. A broken one costs only its own models."""

import pkgutil
from dataclasses import dataclass, field
from pathlib import Path

from despina.base.errors import Unavailable, quote, suggest
from despina.discovery.first_party import FIRST_PARTY, how_to_install
from despina.discovery.manager import BUILT_IN, PASSED_IN, PluginManager
from despina.discovery.specs import API, BackendSpec, FileContents


@dataclass(frozen=True)
class Backend:
    spec: BackendSpec
    package: str

    @property
    def in_program(self) -> bool:
        """Whether it is part of the program that runs the server, and not of a package that a worker can import."""
        return self.package == PASSED_IN or self.spec.target.startswith("__main__:")


@dataclass
class Backends:
    """The installed backends by name. `find_backends` makes it once for an engine, and each load asks it."""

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

    def recognise(self, file: Path, backend: str = "") -> tuple[BackendSpec, FileContents] | None:
        """The backend whose `finder` claims a file, with what it found there. With `backend`, only that is asked."""
        for spec in self.specs:
            if spec.finder and backend in ("", spec.name) and (contents := pkgutil.resolve_name(spec.finder)(file)):
                return spec, contents
        return None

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


def find_backends(plugins: PluginManager) -> Backends:
    backends = Backends()
    for plugin, spec in plugins.specs("despina_backends", BackendSpec):
        backends.add(spec, plugin.origin)
    for plugin in plugins.plugins:
        if plugin.fault:
            backends.broken.setdefault(plugin.name, plugin.fault)
        elif plugin.disabled and plugin.origin != BUILT_IN:
            backends.broken.setdefault(plugin.name, "--disable-plugin has turned it off")
    return backends
