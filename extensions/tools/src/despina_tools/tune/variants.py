"""Other ways to run the same model: on another runtime, or in int8."""

import argparse
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from despina.plugins.commands import load_plugins
from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.repository import SETTINGS, entries, find_backends, is_version
from despina_tools.add.sources import external_data, tree
from despina_tools.inputs.flags import GENERATED
from despina_tools.terminal import note
from despina_tools.tune.editing import set_field, set_parameter

INT8 = "int8"
# The huggingface backend's runtimes, each with its name for people and the module that it needs.
_RUNTIMES = {
    "onnxruntime": ("ONNX Runtime", "onnxruntime"),
    "openvino": ("OpenVINO", "openvino"),
    "pytorch": ("PyTorch", "torch"),
}


@dataclass(eq=False)
class Variant:
    label: str
    """Empty for the model as it is."""
    name: str
    """What the private server knows it by."""
    text: str
    """Its config, as it would be saved."""
    files: dict[str, Path] = field(default_factory=dict)
    """Those of a new version, if it needs one."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Completed, once it has been loaded."""
    agreement: str = ""
    """How well its answers agree with the current ones, once that has been measured."""


def check_flags(flags: argparse.Namespace) -> None:
    if flags.int8 and flags.tolerance is None:
        raise InvalidArgument("--int8 changes the answers, so say how far a value may move, as in: --tolerance=0.05")
    if (flags.int8 or flags.tolerance is not None or flags.outliers) and not _has_samples(flags):
        raise InvalidArgument("agreement is measured on your own samples; give a file of them with --input-data")


def _has_samples(flags: argparse.Namespace) -> bool:
    return bool(flags.input_data) and not set(flags.input_data) & set(GENERATED)


def find_variants(
    current: Variant, metadata: Mapping[str, Any], folder: Path, scratch: Path, flags: argparse.Namespace
) -> list[Variant]:
    """int8 comes first, since it was asked for. `scratch` is a repository that the private server reads."""
    config, name = current.config, quote(current.name)
    on_cpu = all(group["kind"] == "KIND_CPU" for group in config["instance_group"])
    obstacle = ""
    if config["backend"] not in ("onnxruntime", "openvino", "huggingface"):
        obstacle = "it is neither an ONNX model nor a Hugging Face model"
    elif config["backend"] != "huggingface" and not config["default_model_filename"].endswith(".onnx"):
        obstacle = "its file is not ONNX"
    elif "sequence_batching" in config:
        obstacle = "it keeps state"
    elif len(metadata["versions"]) > 1:
        obstacle = "it serves several versions, which share its config"
    if flags.int8 and (obstacle or not on_cpu):
        raise InvalidArgument(f"--int8 does not apply to {name}: {obstacle or 'it is not on the CPU'}")
    if obstacle:
        return []
    if config["backend"] == "huggingface":
        found = _of_hugging_face(current, metadata["properties"], on_cpu, flags.int8)
    else:
        found = [_quantized(current, folder, folder / metadata["versions"][0], scratch)] if flags.int8 else []
        other = "openvino" if config["backend"] == "onnxruntime" else "onnxruntime"
        if on_cpu and other in find_backends(load_plugins()).found:
            found.append(Variant(_RUNTIMES[other][0], current.name, _with_backend(current.text, other)))
    if found and not _has_samples(flags):
        note(f"To try {' and '.join(each.label for each in found)} too, give samples to check with --input-data.")
        return []
    return found


def _of_hugging_face(current: Variant, properties: Mapping[str, Any], on_cpu: bool, int8: bool) -> list[Variant]:
    def variant(label: str, runtime: str, precision: str) -> Variant:
        text = set_parameter(set_parameter(current.text, "runtime", runtime), "precision", precision)
        return Variant(label, current.name, text)

    name, reads_text = quote(current.name), "max_tokens" in properties
    if int8 and (not reads_text or properties["precision"] == INT8):
        reason = "it has that already" if reads_text else "it runs only on PyTorch"
        raise InvalidArgument(f"--int8 does not apply to {name}: {reason}")
    found = [variant(INT8, "onnxruntime", INT8)] if int8 else []
    for runtime, (label, module) in _RUNTIMES.items():
        possible = reads_text and importlib.util.find_spec(module) and (on_cpu or runtime != "openvino")
        if possible and runtime != properties["runtime"]:
            found.append(variant(label, runtime, "fp32"))
    return found


def _with_backend(text: str, backend: str) -> str:
    return set_field(set_field(text, ["platform"], None), ["backend"], f'"{backend}"')


def _quantized(current: Variant, folder: Path, version: Path, scratch: Path) -> Variant:
    """A model of its own in `scratch`, with links to all that stays the same."""
    from despina_tools.tune.quantize import quantize

    file, trial = current.config["default_model_filename"], scratch / f"{scratch.name}-{INT8}"
    if not (version / file).is_file():
        raise InvalidArgument(f"--int8 needs {version / file} to be a file")
    (trial / "1").mkdir(parents=True)
    for path in entries(folder):
        if not is_version(path.name) and path.name not in SETTINGS:
            (trial / path.name).symlink_to(path.absolute())
    replaced = {file, *external_data(version / file)}
    for name, source in tree(version).items():
        if name not in replaced:
            (trial / "1" / name).parent.mkdir(parents=True, exist_ok=True)
            (trial / "1" / name).symlink_to(Path(source).absolute())
    quantize(version / file, trial / "1" / file)
    text = current.text if current.config["backend"] == "onnxruntime" else _with_backend(current.text, "onnxruntime")
    return Variant(INT8, trial.name, text, {name: Path(path) for name, path in tree(trial / "1").items()})
