"""The packages that a repository needs, and the models that need a compiled backend of Triton's."""

import importlib.machinery
import importlib.metadata
import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from despina.cli.check_files import Inspection
from despina.discovery.first_party import FIRST_PARTY, how_to_install, reader_of
from despina.engine.engine import Engine
from despina.repository.foreign import way_forward


@dataclass
class Need:
    name: str
    status: str
    models: list[str] = field(default_factory=list)


def needs_of(models: Mapping[str, Inspection], engine: Engine) -> list[Need]:
    needs: dict[tuple[str, str], Need] = {}
    distributions: dict[str, list[str]] = {}
    for name, model in models.items():
        found = [*_backend(model, engine)]
        if modules := model.scripts.imports:
            distributions = distributions or dict(importlib.metadata.packages_distributions())
            found += (_package(module, distributions, model) for module in sorted(modules))
        for key in dict.fromkeys(found):
            needs.setdefault(key, Need(*key)).models.append(name)
    return [needs[key] for key in sorted(needs)]


def _backend(model: Inspection, engine: Engine) -> Iterator[tuple[str, str]]:
    config, folder, backends = model.file.config, model.source.folder, engine.backends
    names = {resolved.spec.name for resolved in model.resolved if resolved.spec}
    if not model.resolved:
        files = {path.name for path in folder.glob("*/*")}
        by_file = "dali" if "model.dali" in files else reader_of(files)
        named = config["backend"] or model.backend
        names = {(named if config["backend"] or way_forward(named) else named.partition("_")[0]) or by_file}
        names -= {"", "ensemble"}
    for name in names:
        places = [folder, *model.source.versions().values(), Path(engine.hosting.backend_directory, name)]
        if name in backends.found:
            package, _, version = backends.found[name].package.partition(" ")
            yield package, f"installed, {version}"
        elif name in backends.broken:
            yield f"backend {name}", f"broken: {backends.broken[name]}"
        elif name in FIRST_PARTY:
            yield f"despina-{name}", f"MISSING: {how_to_install(name)}"
        elif way_forward(name, places) or config["runtime"].endswith(".so"):
            yield f"backend {name}", "a compiled Triton backend, which Despina cannot load"
        else:
            yield f"backend {name}", "MISSING"


def _package(module: str, distributions: Mapping[str, list[str]], model: Inspection) -> tuple[str, str]:
    if "EXECUTION_ENV_PATH" in model.file.config["parameters"]:
        return f"module {module}", "from the model's own environment"
    if module == "numpy" and model.numpy == "1":
        return module, "1.26, as on Triton"
    if module == "numpy" and model.numpy == "2":
        version = importlib.metadata.version(module)
        return (
            module,
            f"installed, {version}; Triton has numpy 1, and a model that was written for it may need --numpy=1",
        )
    if module in distributions:
        return distributions[module][0], f"installed, {importlib.metadata.version(distributions[module][0])}"
    if importlib.util.find_spec(module) is not None:
        return f"module {module}", "installed"
    if importlib.machinery.PathFinder.find_spec(module, [""]) is not None:
        return f"module {module}", "in the working directory"
    folders = [model.source.folder, *(resolved.file.parent for resolved in model.resolved)]
    if any((folder / "requirements.txt").exists() for folder in folders):
        return f"module {module}", "not installed; with --allow-requirements it may come from requirements.txt"
    return f"module {module}", "MISSING"
