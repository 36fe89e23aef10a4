"""The backends in Despina's source tree, so that an error can say how to get one that is not installed."""

from collections.abc import Collection
from typing import NamedTuple


class FirstParty(NamedTuple):
    files: tuple[str, ...]
    """The usual names of its model files."""
    extra: str = ""
    """The extra that brings its runtime, if that is optional."""


FIRST_PARTY = {
    "onnxruntime": FirstParty(("model.onnx",), "cpu"),
    "tensorrt": FirstParty(("model.plan",), "runtime"),
    "pytorch": FirstParty(("model.pt", "model.pt2")),
    "openvino": FirstParty(("model.xml",)),
    "tensorflow": FirstParty(("model.savedmodel", "model.graphdef"), "cpu"),
    "fil": FirstParty(("xgboost.json", "xgboost.ubj", "xgboost.model", "checkpoint.tl")),
    "vllm": FirstParty(("model.json",), "runtime"),
    "huggingface": FirstParty(("modules.json", "model.safetensors"), "cpu,torch"),
    "python": FirstParty(("model.py",)),
    "function": FirstParty(("app.py",)),
    "sklearn": FirstParty(("MLmodel", "model.joblib", "model.pkl", "model.pickle", "model.skops")),
}


def how_to_install(name: str) -> str:
    extra = FIRST_PARTY[name].extra
    target = f"'./backends/{name}[{extra}]'" if extra else f"./backends/{name}"
    return f"in Despina's source tree, pip install {target}"


def reader_of(files: Collection[str]) -> str:
    """The backend that reads one of these files, or nothing."""
    for name, backend in FIRST_PARTY.items():
        if any(file in files for file in backend.files):
            return name
    return ""
