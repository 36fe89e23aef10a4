"""What a model is made of, when Transformers or sentence-transformers saved it: on the hub, or in a folder here."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from despina.plugins.errors import Error, InvalidArgument, error_for
from despina.plugins.repository import CONFIG, Backends, entries, version_folders
from despina.plugins.settings import HostingSettings
from despina_tools.add.sources import Parts, tree

if TYPE_CHECKING:
    from despina_huggingface.inspection import Plan

BACKEND = "huggingface"


@dataclass(frozen=True)
class Choices:
    """What the operator has said about the model."""

    hosting: HostingSettings
    backend: str = ""
    task: str = ""

    @property
    def trusts_code(self) -> bool:
        return self.hosting.for_backend(BACKEND).get("trust-remote-code", "").lower() == "true"


def is_saved_folder(path: Path, backend: str, backends: Backends) -> bool:
    """Unless `backend` says otherwise, a folder with another backend's file, such as model.onnx, is that backend's."""
    marked = any(os.path.isfile(path / name) for name in ("config.json", "modules.json"))
    if not marked or backend not in ("", "vllm", BACKEND):
        return False
    held = {each.name for each in entries(path)}
    others = {name for spec in backends.specs if spec.name != BACKEND for name in spec.filenames}
    if CONFIG in held or version_folders(path) or (held & others and not backend):
        return False
    try:
        return "modules.json" in held or b'"model_type"' in (path / "config.json").read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path / 'config.json'}: {error.strerror}") from None


def from_folder(path: Path, choices: Choices, backends: Backends) -> Parts:
    """Only the files that the model needs, and so none of a trainer's checkpoints."""
    name, files = path.resolve().name, tree(path)
    if (found := plan(str(path), files, path.joinpath, "", choices, backends)) is not None:
        return for_backend(name, {each: files[each] for each in found.files}, found.task)
    parts = for_vllm(name, {"model": "weights"}, choices)
    parts.files |= {f"weights/{each}": file for each, file in files.items() if "/" not in each}
    return parts


def plan(
    source: str,
    files: Collection[str],
    fetch: Callable[[str], Path],
    hub_task: str,
    choices: Choices,
    backends: Backends,
) -> "Plan | None":
    """The model's task and the files that it needs, or None if it is for vLLM. Only small files are fetched."""
    if choices.backend == "vllm" or (hub_task == "text-generation" and not (choices.backend or choices.task)):
        return None
    backends.get(BACKEND)  # Says how to install it.
    from despina_huggingface.inspection import GeneratesText, plan_model

    def read(name: str) -> bytes:
        return fetch(name).read_bytes()

    try:
        return plan_model(files, read, hub_task=hub_task, task=choices.task, trust_remote_code=choices.trusts_code)
    except Error as error:
        if isinstance(error, GeneratesText) and not choices.backend:
            return None
        raise error_for(error.code, f"cannot serve {source}: {error.message}") from None


def for_backend(name: str, files: dict[str, Path | str], task: str) -> Parts:
    config = f'backend: "{BACKEND}"\nparameters {{ key: "task" value {{ string_value: "{task}" }} }}\n'
    return Parts(name, files, BACKEND, config=config, task=task)


def for_vllm(name: str, settings: Mapping[str, Any], choices: Choices) -> Parts:
    if choices.task:
        raise InvalidArgument(f"--task is for the {BACKEND} backend, and vLLM finds a model's task itself")
    return Parts(name, {"model.json": json.dumps(settings, indent=2) + "\n"}, "vllm", config='backend: "vllm"\n')
