"""Fetches the examples' pretrained models, once, into Hugging Face's cache."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from huggingface_hub import (
    cached_assets_path,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

MINILM = ("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")
MINILM_SETTINGS = ("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41")
RESNET = ("microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19")


class DownloadError(Exception):
    pass


def minilm_onnx() -> Path:
    return _download(MINILM, "onnx/model.onnx")


def minilm_tokenizer() -> Path:
    return _download(MINILM, "tokenizer.json")


def minilm_setting(filename: str) -> Path:
    """One of the small files in which sentence-transformers saved the model, such as modules.json."""
    return _download(MINILM_SETTINGS, filename)


def resnet_onnx() -> Path:
    """FP32 `pixels` [batch, 3, 224, 224] to `probabilities` [batch, 1000]."""
    converter = Path(__file__).parent / "image" / "resnet_to_onnx.py"

    def convert(target: Path) -> None:
        subprocess.run([sys.executable, converter, _download(RESNET, "model.safetensors"), target], check=True)

    return _derived(f"resnet-{hashlib.sha256(converter.read_bytes()).hexdigest()[:12]}.onnx", convert)


def resnet_labels() -> Path:
    """One ImageNet class a line."""

    def write(target: Path) -> None:
        names = json.loads(_download(RESNET, "config.json").read_bytes())["id2label"]
        target.write_text("".join(f"{names[str(index)]}\n" for index in range(len(names))), encoding="utf-8")

    return _derived("labels.txt", write)


def _download(model: tuple[str, str], filename: str) -> Path:
    name, revision = model
    if isinstance(cached := try_to_load_from_cache(name, filename, revision=revision), str):
        return Path(cached)
    try:
        # This fails at once without a network, where the download would keep trying.
        get_hf_file_metadata(hf_hub_url(name, filename, revision=revision))
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise DownloadError(f"Could not download {name} from Hugging Face ({reason}).") from error


def _derived(filename: str, make: Callable[[Path], None]) -> Path:
    """A file made from ResNet's, which appears whole or not at all."""
    target = cached_assets_path("despina", "examples", RESNET[1]) / filename
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, filename)
            make(draft)
            draft.replace(target)
    return target
