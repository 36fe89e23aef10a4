"""The packages that a repository needs, and the models that need a compiled backend of Triton's."""

import importlib.machinery
import importlib.metadata
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field

from despina.builtin.check.scripts import Scripts
from despina.plugins.engine import Engine
from despina.plugins.inspection import Inspection, backend_needs


@dataclass
class Need:
    name: str
    status: str
    models: list[str] = field(default_factory=list)


def needs_of(models: Mapping[str, Inspection], scripts: Mapping[str, Scripts], engine: Engine) -> list[Need]:
    needs: dict[tuple[str, str], Need] = {}
    distributions: dict[str, list[str]] = {}
    for name, model in models.items():
        found = list(backend_needs(model, engine))
        if modules := scripts[name].imports:
            distributions = distributions or dict(importlib.metadata.packages_distributions())
            found += (_package(module, distributions, model, scripts[name].numpy) for module in sorted(modules))
        for key in dict.fromkeys(found):
            needs.setdefault(key, Need(*key)).models.append(name)
    return [needs[key] for key in sorted(needs)]


def _package(module: str, distributions: Mapping[str, list[str]], model: Inspection, numpy: str) -> tuple[str, str]:
    if "EXECUTION_ENV_PATH" in model.file.config["parameters"]:
        return f"module {module}", "from the model's own environment"
    if module == "numpy" and numpy == "1":
        return module, "1.26, as on Triton"
    if module == "numpy" and numpy == "2":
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
