"""Which runtimes a test that is marked `gpu` needs, and whether this machine has them."""

import functools
import re
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

# For each backend, the modules that its tests on a GPU import.
MODULES = {
    "pytorch": ("torch",),
    "onnxruntime": ("onnxruntime",),
    "tensorrt": ("tensorrt",),
    "fil": ("nvforest", "treelite", "xgboost", "lightgbm", "sklearn", "pandas"),
    "huggingface": ("torch", "sentence_transformers"),
    "tensorflow": ("tensorflow",),
    "vllm": ("vllm",),
}


def runtimes_of(item: pytest.Item) -> list[str]:
    """Those that its marks name, as in `gpu("pytorch")`, or else that of the backend whose test it is."""
    if named := [name for mark in item.iter_markers("gpu") for name in mark.args]:
        return named
    return runtimes_at(item.nodeid)


def runtimes_at(path: str) -> list[str]:
    backend = re.match(r"backends/(\w+)/|tests/conformance/test_(\w+)\.py", path)
    return [name for name in backend.groups() if name in MODULES] if backend else []


@functools.cache
def lack(runtime: str, on_gpu: bool = True) -> str:
    """Why this runtime cannot be used here, or nothing."""
    # `sys.modules` may hold a double, so only the import path is asked.
    if absent := [module for module in MODULES[runtime] if PathFinder.find_spec(module) is None]:
        return f"{absent[0]} is not installed"
    if on_gpu and "torch" in MODULES[runtime]:
        import torch

        if torch.version.cuda is None:
            return "the installed torch has no CUDA support"
    if on_gpu and runtime == "onnxruntime":
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            return "the installed onnxruntime has no CUDA support"
    return ""


def require(runtimes: Iterable[str]) -> None:
    for runtime in runtimes:
        if reason := lack(runtime):
            pytest.skip(reason)


def backends_in(repository: Path) -> list[str]:
    """The backends with a runtime that the configs of a repository name."""
    configs = "\n".join(file.read_text() for file in repository.glob("*/config.pbtxt"))
    return sorted(set(re.findall(r'\bbackend: *"(\w+)"', configs)) & MODULES.keys())
