"""Lays out a model for a test, and reads its config without a server."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from despina.config import fill_defaults, read_config


def write_model(repository: Path, name: str, config: str | None, files: Mapping[str, str | bytes | Path]) -> Path:
    """Write `repository/name` and return it. `files` maps paths such as `1/model.onnx` to content, or to a source."""
    folder = repository / name
    (folder / "1" if not files else folder).mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.pbtxt").write_text(config, encoding="utf-8")
    for relative, content in files.items():
        path = folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, Path):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif content.is_dir():
            shutil.copytree(content, path, dirs_exist_ok=True)
        else:
            shutil.copyfile(content, path)
    return folder


def load_config(model_folder: Path | str, config: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The folder's `config.pbtxt` as a backend would get it on a CPU, before the backend's own auto-complete.

    `config`, in Triton's JSON form, replaces the file.
    """
    folder = Path(model_folder).resolve()
    if config is None:
        config = read_config(folder / "config.pbtxt").config
    return fill_defaults({**config, "name": config.get("name") or folder.name}, gpus=(), cpu_instances=1)
