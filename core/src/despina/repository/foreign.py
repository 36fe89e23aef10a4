"""Says what to do with a model that can never load here, such as one whose backend is compiled for Triton's C API."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from despina.discovery.backends import Backends
from despina.repository.source import ModelSource

_PYTHON = 'call its library from a Python model (backend: "python")'
_LANGUAGE_MODEL = 'serve the original checkpoint with backend: "vllm"'
_WAYS = {
    **dict.fromkeys(
        ("tensorrtllm", "tensorrt_llm"), f"{_LANGUAGE_MODEL}, or call TensorRT-LLM's Python API from a Python model"
    ),
    "fastertransformer": _LANGUAGE_MODEL,
    "dali": 'run the pipeline with nvidia.dali in a Python model (backend: "python")',
    "paddle": 'serve model.pdmodel with backend: "openvino", or convert it to ONNX',
    "armnn_tflite": 'serve model.tflite with backend: "openvino"',
    "hugectr": _PYTHON,
    "hps": _PYTHON,
    **dict.fromkeys(("identity", "repeat", "square"), 'write it as a Python model (backend: "python")'),
}
# Comments and other strings are matched too, so that nothing inside them is taken for a field.
_FIELD = re.compile(r"""\b(backend|platform|runtime)\s*:\s*["']([\w.-]+)["']|#.*|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'""")


class NamedBackend(NamedTuple):
    name: str = ""
    line: int = 0
    runtime: str = ""


def named_backend(text: str) -> NamedBackend:
    """A config's backend or else its platform, even if the rest of it does not parse, as in an unfilled template."""
    fields = {match[1]: match for match in _FIELD.finditer(text)}
    if (match := fields.get("backend") or fields.get("platform")) is None:
        return NamedBackend()
    runtime = fields["runtime"][2] if "runtime" in fields else ""
    return NamedBackend(match[2], text.count("\n", 0, match.start()) + 1, runtime)


def never_loads(
    source: ModelSource, config_path: Path, text: str, backends: Backends, backend_directory: Path, gpus: bool
) -> str:
    """A fault that makes the repair of any other pointless, or nothing. `text` is that of the config."""
    name, line, runtime = named_backend(text)
    if name in ("tensorrt", "tensorrt_plan") and not gpus:
        return (
            f"{config_path}:{line}: a TensorRT engine runs only on a GPU, and this server uses none; "
            'on a CPU, serve the ONNX file that it was built from, with backend: "onnxruntime"'
        )
    if not name or name in backends.found or name in backends.broken:
        return ""
    if any(name in spec.platforms for spec in backends.specs):
        return ""
    folders = [source.folder, *source.folder.glob("*/"), backend_directory / name]
    scripts = [runtime or spec.script for spec in backends.specs if spec.script]
    if any(os.path.isfile(folder / script) for folder in folders for script in scripts if not script.endswith(".so")):
        return ""
    advice = way_forward(name, folders)
    return advice and f"{config_path}:{line}: {advice}"


def way_forward(name: str, folders: Iterable[Path] = ()) -> str:
    """A sentence if this is a well-known compiled backend, or if one of the folders holds its library. Else nothing."""
    if name in _WAYS or any(os.path.lexists(folder / f"libtriton_{name}.so") for folder in folders):
        return (
            f"backend '{name}' is compiled for Triton, and Despina cannot load it; {_WAYS.get(name, _PYTHON)}, "
            "or write a backend (docs/writing-a-backend.md)"
        )
    return ""
