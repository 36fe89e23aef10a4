"""Says where a model may run, without importing PyTorch."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PACKAGE_FOLDER = "data/aotinductor/"
"""What marks an archive as an AOTInductor package."""


def hosting(file: Path, config: Mapping[str, Any]) -> str:
    """The user's Python holds the GIL, and so does a compiled package. Their instances could not share a process."""
    if config.get("platform") == "torch_aoti" or file.suffix == ".py":
        return "process"
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, OSError):
        members = []
    if any(PACKAGE_FOLDER in name for name in members):
        return "process"
    scripted = any(name.endswith("/constants.pkl") for name in members) and config.get("runtime") != "model.py"
    return "process" if file.with_name("model.py").exists() and not scripted else "shared"
