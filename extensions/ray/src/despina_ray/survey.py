"""What each model of a repository needs and calls, read without loading it."""

import ast
import contextlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.base.errors import Error, InvalidArgument
from despina.config import is_ensemble, read_config
from despina.engine.models.placement import on_device
from despina.engine.settings import RepositorySettings
from despina.repository.repositories import Repositories
from despina.repository.scanning import conflict
from despina.repository.stored import StoredModel
from despina.server.plugins import load_plugins

_GPU_BACKENDS = ("tensorrt", "vllm")


@dataclass(frozen=True)
class Needs:
    cpus: int = 0
    gpus: int = 0
    calls: tuple[str, ...] = ()
    """Its steps, and the models that its code is seen to call."""
    fault: Error | None = None


def survey(paths: Sequence[str], settings: RepositorySettings, device: str = "auto") -> dict[str, Needs]:
    with contextlib.closing(Repositories.open(settings.model_repository, paths, load_plugins())) as repositories:
        listing = repositories.scan()
        for outage in listing.outages.values():
            raise outage
        found = {}
        for name, rivals in sorted(listing.models.items()):
            try:
                if len(rivals) > 1:
                    raise InvalidArgument(conflict(name, [rival.place for rival in rivals]))
                found[name] = _needs(rivals[0], settings.model_config_name, listing.models.keys() - {name}, device)
            except Error as error:
                found[name] = Needs(fault=Error(f"failed to load '{name}', {error.message}", error.code))
        return found


def _needs(stored: StoredModel, config_name: str, others: Collection[str], device: str) -> Needs:
    source = stored.open()
    try:
        config = read_config(source.config_path(config_name)).config
        if is_ensemble(config):
            named = [step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", ())]
            return Needs(calls=tuple(name for name in dict.fromkeys(named) if name in others))
        named = [entry["string_value"] for entry in config["parameters"].values()]
        for folder in () if source.bare_file else source.versions().values():
            for script in sorted(folder.glob("*.py")):
                named += _called_in(script)
        plan = (source.bare_file.suffix == ".plan") if source.bare_file else _has_plan(stored.stamp())
        cpus, gpus = _devices(on_device(config, device), plan)
        return Needs(
            cpus, 0 if device == "cpu" else gpus, tuple(name for name in dict.fromkeys(named) if name in others)
        )
    finally:
        if source.scratch is not None:
            shutil.rmtree(source.scratch, ignore_errors=True)


def _has_plan(files: Collection[str]) -> bool:
    return any(Path(file).name == "model.plan" for file in files)


def _devices(config: dict[str, Any], plan: bool) -> tuple[int, int]:
    """A group that names no kind gets a GPU only if it must, or every tokenizer would hold one."""
    backend = config["backend"] or config["platform"]
    prefers_gpu = backend.startswith(_GPU_BACKENDS) if backend else plan
    cpus = gpus = 0
    for group in config["instance_group"] or [{"kind": "KIND_AUTO", "count": 1, "gpus": []}]:
        kind = group["kind"]
        if kind == "KIND_CPU" or (kind == "KIND_AUTO" and not (prefers_gpu or group["gpus"])):
            cpus += max(group["count"], 1)
        else:
            gpus = max(gpus, max(group["gpus"], default=0) + 1)
    return max(cpus, 1), gpus


def _called_in(script: Path) -> Iterator[str]:
    """Each `model_name="..."`. A script that does not parse is reported by its load."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(script.read_bytes())):
            match node:
                case ast.keyword(arg="model_name", value=ast.Constant(value=str(name))):
                    yield name
