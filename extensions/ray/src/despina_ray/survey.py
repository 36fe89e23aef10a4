"""What each model of a repository needs and calls, read without loading it."""

import ast
import contextlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.plugins.commands import PluginManager
from despina.plugins.config import is_ensemble, read_config
from despina.plugins.errors import Error, InvalidArgument
from despina.plugins.repository import ModelSource, Repositories, StoredModel, name_conflict
from despina.plugins.settings import RepositorySettings

_GPU_BACKENDS = ("tensorrt", "vllm")


@dataclass(frozen=True)
class ModelNeeds:
    """What one replica of a model needs, or the `fault` that keeps it from loading."""

    cpus: int = 0
    gpus: int = 0
    calls: tuple[str, ...] = ()
    """Its steps, and the models that its code is seen to call."""
    fault: Error | None = None


def survey(
    paths: Sequence[str], settings: RepositorySettings, plugins: PluginManager, device: str
) -> dict[str, ModelNeeds]:
    """Every model of the repositories, by name. `device` is the value of `--device`."""
    with contextlib.closing(Repositories.open(settings.model_repository, paths, plugins)) as repositories:
        listing = repositories.scan()
        if listing.outages:
            raise next(iter(listing.outages.values()))
        found = {}
        for name, stored in sorted(listing.models.items()):
            try:
                if len(stored) > 1:
                    raise InvalidArgument(name_conflict(name, [each.place for each in stored]))
                found[name] = _needs(stored[0], settings.model_config_name, listing.models.keys() - {name}, device)
            except Error as error:
                found[name] = ModelNeeds(fault=Error(f"failed to load '{name}', {error.message}", error.code))
        return found


def _needs(stored: StoredModel, config_name: str, others: Collection[str], device: str) -> ModelNeeds:
    source = stored.open()
    try:
        config = read_config(source.config_path(config_name)).config
        calls = tuple(name for name in dict.fromkeys(_possible_callees(config, source)) if name in others)
        if is_ensemble(config):
            return ModelNeeds(calls=calls)
        cpus, gpus = _count_devices(config, device, _prefers_gpu(config, stored, source))
        return ModelNeeds(cpus, gpus, calls)
    finally:
        if source.scratch is not None:
            shutil.rmtree(source.scratch, ignore_errors=True)


def _possible_callees(config: dict[str, Any], source: ModelSource) -> Iterator[str]:
    """An ensemble's steps. For another model, its parameters' values and the names in its scripts."""
    if is_ensemble(config):
        yield from (step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", ()))
        return
    yield from (entry["string_value"] for entry in config["parameters"].values())
    if source.bare_file is None:
        for folder in source.versions().values():
            for script in sorted(folder.glob("*.py")):
                yield from _called_in(script)


def _prefers_gpu(config: dict[str, Any], stored: StoredModel, source: ModelSource) -> bool:
    """By its backend or, if the config names none, by whether its file is a TensorRT plan."""
    if backend := config["backend"] or config["platform"]:
        return bool(backend.startswith(_GPU_BACKENDS))
    if source.bare_file is not None:
        return source.bare_file.suffix == ".plan"
    return any(Path(file).name == "model.plan" for file in stored.stamp())


def _count_devices(config: dict[str, Any], device: str, prefers_gpu: bool) -> tuple[int, int]:
    """CPUs and GPUs. A group that names no kind gets a GPU only if it must, or every tokenizer would hold one."""
    cpus = gpus = 0
    for group in config["instance_group"] or [{"kind": "KIND_AUTO", "count": 1, "gpus": []}]:
        kind = "KIND_CPU" if device == "cpu" else group["kind"]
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
