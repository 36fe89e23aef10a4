"""Explains why a model's files cannot work here.

Its backend may be compiled for Triton's C API. Or it has stand-ins, which are files that only take the place of real
ones: Git LFS pointers, broken links, and configs under a name that is not read.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from despina.base.errors import Error, error_for
from despina.base.text import is_lfs_pointer
from despina.discovery.backends import Backends
from despina.repository.files import Fingerprint
from despina.repository.source import CONFIG, CONFIGS, ModelSource, entries

_PYTHON = 'call its library from a Python model (backend: "python")'
_LANGUAGE_MODEL = 'serve the original checkpoint with backend: "vllm"'
_ALTERNATIVES = {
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


def fatal_fault(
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
    advice = porting_advice(name, folders)
    return advice and f"{config_path}:{line}: {advice}"


def porting_advice(name: str, folders: Iterable[Path] = ()) -> str:
    """A sentence if this is a well-known compiled backend, or if one of the folders holds its library. Else nothing."""
    if name in _ALTERNATIVES or any(os.path.lexists(folder / f"libtriton_{name}.so") for folder in folders):
        return (
            f"backend '{name}' is compiled for Triton, and Despina cannot load it; {_ALTERNATIVES.get(name, _PYTHON)}, "
            "or write a backend (docs/extending/writing-a-backend.md)"
        )
    return ""


# A pointer has about 130 bytes, and an unpacked environment has thousands of files that need not be opened.
_POINTER_SIZE = 256


def stand_ins(folder: Path, files: Fingerprint) -> str:
    """A clause that names those among `files`, or nothing."""
    pointers = [name for name, size, _ in files if 0 < size < _POINTER_SIZE and is_lfs_pointer(folder / name)]
    links = [name for name, size, _ in files if size < 0 and os.path.islink(folder / name)]
    clauses = [f"{_named(pointers, 'Git LFS pointer')}; run `git lfs pull`"] if pointers else []
    if links:
        clauses.append(_named(links, "broken link"))
    return "; ".join(clauses)


def unread_config(source: ModelSource, version_folder: Path) -> str:
    """A clause if the model has no config, but does have a file that seems meant as one. Else nothing."""
    config = source.folder / CONFIG
    if source.bare_file is not None or os.path.lexists(config) or os.path.lexists(source.folder / CONFIGS):
        return ""
    if os.path.isfile(version_folder / CONFIG):
        return f"{version_folder / CONFIG} is not read inside a version folder; move it up to {config}"
    for path in entries(source.folder):
        if path.name.lower().startswith("config") and ".pbtx" in path.name.lower():
            return f"{path} is not read under that name; save it, with any placeholders filled in, as {CONFIG}"
    return ""


def with_stand_ins(error: Error, clause: str) -> Error:
    """Only a backend knows which files it reads, so a failed load names every stand-in as a likely cause."""
    if not clause or clause in error.message or "Git LFS pointer" in error.message or "broken link" in error.message:
        return error
    first, newline, rest = error.message.partition("\n")
    return error_for(error.code, f"{first.rstrip('. ')}; note that {clause}{newline}{rest}")


def _named(names: list[str], kind: str) -> str:
    if len(names) == 1:
        return f"{names[0]} is a {kind}"
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{', '.join(names[:3])}{more} are {kind}s"
