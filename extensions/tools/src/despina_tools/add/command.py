"""The command line of `despina add`. A model enters the repository only once it has loaded."""

import argparse
import dataclasses
import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from despina.plugins.commands import load_plugins
from despina.plugins.config import check_file_names, read_config
from despina.plugins.engine import names_difference
from despina.plugins.errors import InvalidArgument, NotFound, quote, suggest
from despina.plugins.repository import (
    CONFIG,
    ROLLOUT,
    entries,
    find_backends,
    is_version,
    models_at,
    read_labels,
    version_folders,
    wanted_versions,
)
from despina.plugins.settings import HostingSettings
from despina_tools.add import hub, pretrained
from despina_tools.add.checking import Checked, check
from despina_tools.add.configs import LABELS, config_text, tensor_flag
from despina_tools.add.sources import Parts, from_disk
from despina_tools.add.staging import copy_in, publish, staging
from despina_tools.terminal import bounded, note, plain

_BATCH = 32


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "despina add", description="Put a model in a repository, as a new model or as the next version of one."
    )
    add = parser.add_argument
    add("source", help="a model file or folder, or a Hugging Face id as OWNER/NAME[@REVISION]")
    add(
        "--model-repository", type=Path, default=Path("models"), metavar="DIR", help="made if need be (default: models)"
    )
    add("--name", default="", help="the model's name (default: the source's)")
    add("--backend", default="", metavar="NAME", help="by default the one that reads such files")
    add("--file", default="", metavar="PATH", help="the file to take from Hugging Face, such as onnx/model.onnx")
    add("--task", default="", help="what a Hugging Face model does, such as rerank, if its files do not say")
    add("--backend-config", action="append", default=[], metavar="[BACKEND,]KEY=VALUE", help="as for `serve`")
    add("--labels", type=Path, metavar="FILE", help="the names of the classes, one to a line")
    add(
        "--allow-other-names",
        action="store_true",
        help="add a version whose features or labels differ from the live version's",
    )
    add = parser.add_argument_group("a new model's config").add_argument
    add("--max-batch-size", type=bounded(int, 0, 2**31 - 1), metavar="N", help=f"(default: {_BATCH} if it can batch)")
    for side in ("input", "output"):
        text = "where the file does not say; with --max-batch-size, DIMS leaves out the batch"
        add(f"--{side}", type=tensor_flag, action="append", default=[], metavar="NAME:TYPE:DIMS", help=text)
    return parser


def main(arguments: list[str]) -> int:
    flags = _parser().parse_args(arguments)
    repository = flags.model_repository
    if re.match(r"\w+:/", f"{repository}/"):
        raise InvalidArgument("the repository must be a folder on this machine; add the model to one, and upload that")
    if repository.exists():
        models_at(repository)  # Raises if it is not a repository.
    parts = _parts(flags)
    if flags.task and not parts.task:
        raise InvalidArgument(f"--task is for the {pretrained.BACKEND} backend, which does not read {flags.source}")
    if Path(flags.source).is_dir() and Path(flags.source).resolve() in repository.resolve().parents:
        # Or each version would hold a copy of those before it.
        inside = f"{repository.resolve().relative_to(Path(flags.source).resolve())}/"
        _refuse_strays([name for name in parts.files if name.startswith(inside)], inside)
        parts.files = {name: file for name, file in parts.files.items() if not name.startswith(inside)}
    if flags.name and len(parts.models) > 1 and flags.name not in parts.models:
        raise InvalidArgument(f"{flags.source} defines {', '.join(parts.models)}; --name must be one of them")
    for name in [flags.name] if flags.name else parts.models or [parts.name]:
        _add(parts, name, flags)
    return 0


def _refuse_strays(names: list[str], repository: str) -> None:
    """The repository's files are left out of the model, so they must be those of models, and not the project's own."""
    places = [name.removeprefix(repository).split("/") for name in names]
    models = {place[0] for place in places if len(place) > 1 and (place[1] == CONFIG or place[1].isdecimal())}
    for name, place in zip(names, places, strict=True):
        if place[0] not in models and not name.endswith(".md") and Path(name).stem not in ("README", "LICENSE"):
            raise InvalidArgument(
                f"{name} belongs to no model, so {repository} seems to be part of the project and not a repository; "
                "choose another folder with --model-repository"
            )


def _add(parts: Parts, name: str, flags: argparse.Namespace) -> None:
    repository = flags.model_repository
    if not name.isprintable() or "/" in name or name.startswith(".") or name != name.strip() or len(name) > 200:
        raise InvalidArgument(f"{quote(name)} cannot be a folder's name; choose one with --name")
    folder = repository / name
    with staging(repository) as stage:
        loader = _TrialLoader(stage / name, folder, flags.backend_config)
        if folder.is_dir() and entries(folder):
            version = _add_version(parts, loader, flags)
        else:
            version = _add_model(parts, loader, flags)
    print(plain(f"Added {name}, version {version}, in {folder}"))
    if version == 1 and (folder / CONFIG).exists():
        print(plain("\n" + (folder / CONFIG).read_text(encoding="utf-8", errors="replace"), keep="\n"))
        print(plain(f"Serve it with: despina serve {shlex.quote(str(repository))}"))


def _parts(flags: argparse.Namespace) -> Parts:
    path, backends = Path(flags.source), find_backends(load_plugins())
    choices = pretrained.Choices(HostingSettings(backend_config=tuple(flags.backend_config)), flags.backend, flags.task)
    if os.path.exists(path):
        if flags.file:
            raise InvalidArgument(f"--file is for Hugging Face, but {path} is on this machine")
        if pretrained.is_saved_folder(path, flags.backend, backends):
            return pretrained.from_folder(path, choices, backends)
        return from_disk(path, flags.backend, backends)
    if source := hub.hub_id(flags.source, backends):
        return hub.from_hub(hub.HubRepository(source), choices, backends, flags.file)
    hint = suggest(path.name, (each.name for each in entries(path.parent))) if path.parent.is_dir() else ""
    raise NotFound(f"{path} does not exist{hint or '; a Hugging Face id is OWNER/NAME, or hf://OWNER/NAME'}")


@dataclasses.dataclass
class _TrialLoader:
    """Loads the model in its staging folder, and words its faults as if it were in its final one."""

    staged: Path
    final: Path
    backend_config: list[str]

    def load(self, config: str | None = None) -> Checked:
        if config is not None:
            (self.staged / CONFIG).write_text(config, encoding="utf-8")
        return self.examine(self.staged)

    def examine(self, folder: Path) -> Checked:
        settings = [f"default-max-batch-size={_BATCH}", *self.backend_config]
        return check(folder, [f"--backend-config={setting}" for setting in settings])

    def require(self, checked: Checked, hint: str = "") -> dict[str, Any]:
        if checked.config is None or checked.faults:
            faults = "".join(f"\n  {fault}" for fault in checked.faults).replace(str(self.staged), str(self.final))
            cause = "does not load" if checked.config is None else "would answer wrongly"
            raise InvalidArgument(plain(f"nothing was added, because the model {cause}:{faults}{hint}", "\n"))
        return checked.config


def _labels(parts: Parts, flags: argparse.Namespace) -> list[str]:
    return [label.decode() for label in read_labels(flags.labels)] if flags.labels else parts.labels


def _label_text(labels: list[str]) -> str:
    return "".join(f"{label}\n" for label in labels)


def _add_model(parts: Parts, loader: _TrialLoader, flags: argparse.Namespace) -> int:
    labels = _labels(parts, flags)
    if parts.backend == "vllm":
        parts.config = 'backend: "vllm"\n'
    if parts.config and (flags.input or flags.output or flags.max_batch_size is not None or flags.labels):
        raise InvalidArgument("this model comes with its own config; add it, then edit that")
    loader.staged.mkdir()
    copy_in(parts.files, loader.staged / "1")
    if labels:
        (loader.staged / LABELS).write_text(_label_text(labels), encoding="utf-8")
    if parts.backend == "vllm":
        note("The model was not loaded: vLLM downloads its weights when the server first starts it.")
        (loader.staged / CONFIG).write_text(parts.config, encoding="utf-8")
    elif parts.config:
        loader.require(loader.load(parts.config))
    else:
        _write_config(parts, loader, flags, labels)
    publish(loader.staged, loader.final)
    return 1


def _write_config(parts: Parts, loader: _TrialLoader, flags: argparse.Namespace, labels: list[str]) -> None:
    given: dict[str, Any] = {"backend": parts.backend, "input": flags.input, "output": flags.output}
    if flags.max_batch_size is not None:
        given["max_batch_size"] = flags.max_batch_size
    if flags.max_batch_size == 0:
        loader.backend_config.append("default-max-batch-size=0")
    hint = "\nIf the file does not describe its tensors, give each as --input or --output NAME:TYPE:DIMS."
    needs_tensors = parts.backend in ("python", "pytorch") and not (flags.input and flags.output)
    checked = loader.load(config_text(given))
    config = loader.require(checked, hint if needs_tensors else "")
    if checked.rows in ("dependent", "unknown"):
        note(plain(f"Requests will run one by one, and not be joined into batches: {checked.rows_reason}."))
    elif flags.max_batch_size:
        config.setdefault("dynamic_batching", {})
    if not config["output"]:
        raise InvalidArgument(f"nothing was added, because the model has no outputs.{hint}")
    if labels:
        fitting = [entry for entry in config["output"] if math.prod(entry["dims"]) == len(labels)]
        fitting = fitting or [entry for entry in config["output"] if entry["dims"] in ([-1], [-1, len(labels)])]
        if not fitting and flags.labels:
            shapes = ", ".join(f"{quote(entry['name'])} {entry['dims']}" for entry in config["output"])
            raise InvalidArgument(f"{flags.labels} has {len(labels)} labels, which fit no output: {shapes}")
        if fitting:
            fitting[0]["label_filename"] = LABELS
        else:
            (loader.staged / LABELS).unlink()
    # Zeros may be no input for this model, and a Python model may act on what it is sent.
    if config["backend"] == "python" or loader.load(config_text(config, warm_up=True)).config is None:
        loader.require(loader.load(config_text(config)))


def _add_version(parts: Parts, loader: _TrialLoader, flags: argparse.Namespace) -> int:
    folder = loader.final
    if flags.input or flags.output or flags.max_batch_size is not None:
        raise InvalidArgument(
            f"{folder} exists, and a new version shares its config; edit that, or choose a new --name"
        )
    config, versions = read_config(folder / CONFIG).config, version_folders(folder)
    if "ensemble_scheduling" in config:
        raise InvalidArgument(f"{folder} is an ensemble; choose another --name")
    # A vLLM model is not loaded, so nothing else would notice.
    is_vllm = config["backend"] == "vllm" or (not config["backend"] and any(folder.glob("*/model.json")))
    if parts.backend == "vllm" and not is_vllm:
        raise InvalidArgument(f"{folder} is not a vLLM model; choose another --name")
    _check_task(parts, config, folder, flags.source)
    number = max((int(each.name) for each in entries(folder) if is_version(each.name)), default=0) + 1
    selected = number in wanted_versions(config.get("version_policy"), [*versions, number])
    if faults := list(check_file_names(config)):
        raise InvalidArgument(f"{folder / CONFIG}: {faults[0]}")
    files, first = dict(parts.files), next(iter(parts.files))
    if (
        (wanted := config["default_model_filename"])
        and wanted not in files
        and Path(wanted).suffix == Path(first).suffix
    ):
        files[wanted] = files.pop(first)
    label_files = {entry["label_filename"] for entry in config["output"]} - {""}
    if flags.labels and len(label_files) != 1:
        raise InvalidArgument(f"--labels needs one label_filename in {folder / CONFIG}, which has {len(label_files)}")
    if (labels := _labels(parts, flags)) and len(label_files) == 1:
        files[label_files.pop()] = _label_text(labels)
    # The rest of the model is seen through links. A pinned version is tried under the pinned number.
    loader.staged.mkdir()
    for path in entries(folder):
        if not is_version(path.name) and path.name != ROLLOUT:
            (loader.staged / path.name).symlink_to(path.absolute())
    pinned = config.get("version_policy", {}).get("specific", {}).get("versions") or [number]
    trial = loader.staged / str(number if selected else pinned[0])
    copy_in(files, trial)
    if parts.backend != "vllm":
        checked = loader.load()
        loader.require(checked, "\nA new version shares the model's config; for another model, use --name.")
        _compare_names(checked, loader, flags.allow_other_names)
        if checked.rows == "unknown" and "dynamic_batching" in config:
            _doubt_rows(checked, loader)
    publish(trial, folder / str(number))
    if (folder / ROLLOUT).exists():
        note(f"This model has a rollout, so version {number} is served once it is staged or promoted.")
    elif not selected:
        note(f"The version_policy in {folder / CONFIG} does not select version {number}, so it is not served yet.")
    return number


def _check_task(parts: Parts, config: dict[str, Any], folder: Path, source: str) -> None:
    if not parts.task:
        return
    if config["backend"] not in ("", pretrained.BACKEND):
        again = shlex.join(["despina", "add", source, f"--name={folder.name}", f"--model-repository={folder.parent}"])
        raise InvalidArgument(
            f"{folder} is a {config['backend']} model, and a new version shares its config. To replace it, move that "
            f"folder out of the repository, and run: {again}"
        )
    if (task := config["parameters"].get("task", {}).get("string_value", parts.task)) != parts.task:
        raise InvalidArgument(
            f"the task of {folder} is {task}, and that of {source} is {parts.task}; choose another --name or, if it "
            f"can do that too, add --task={task}"
        )
    if (precision := config["parameters"].get("precision", {}).get("string_value", "fp32")) != "fp32":
        note(
            f"The config runs every version in {precision}. Nothing has measured how far that moves this one's answers."
        )


def _doubt_rows(new: Checked, loader: _TrialLoader) -> None:
    """Refuse rows of unknown independence, unless the live version's are too: then the config's author has vouched."""
    doubt = plain(f"nothing shows that this version's rows are independent: {new.rows_reason}")
    if loader.examine(loader.final).rows != "unknown":
        raise InvalidArgument(
            f"nothing was added, because the config joins requests, but {doubt}. Remove dynamic_batching from "
            f"{loader.final / CONFIG}, or use another --name. If you know that they are, put it back afterwards"
        )
    note(f"The config joins requests, but {doubt}.")


def _compare_names(new: Checked, loader: _TrialLoader, allowed: bool) -> None:
    """Clients send and read tensors by position, so the live version's names are what they rely on."""
    if new.backend in ("python", "function") and not new.names.labels:
        return  # A script has no names to compare, and loading one may have side effects.
    if change := names_difference(loader.examine(loader.final).names, new.names):
        if not allowed:
            raise InvalidArgument(
                f"nothing was added, because the new version differs from the live one: {change}. Clients that go by "
                "position would get wrong answers. Use another --name or, once they are ready, --allow-other-names"
            )
        note(f"The new version differs from the live one: {change}.")
