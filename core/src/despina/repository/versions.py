"""Which versions of a model to serve."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from despina.base.errors import ConfigError, NotFound
from despina.repository.source import SETTINGS, ModelSource, entries, is_version, listing, version_folders


def wanted_versions(policy: Mapping[str, Any] | None, available: Collection[int]) -> list[int]:
    """Those of `available` that a `version_policy` selects, in rising order. No policy means the latest."""
    policy = policy or {"latest": {"num_versions": 1}}
    if "specific" in policy:
        return sorted(set(available) & set(policy["specific"].get("versions", ())))
    count = len(available) if "all" in policy else policy["latest"].get("num_versions", 0)
    return sorted(sorted(available, reverse=True)[:count])


def available_versions(source: ModelSource, config: Mapping[str, Any]) -> dict[int, Path]:
    """The folder of each version that the model has. Raises if there is none."""
    if available := source.versions():
        return available
    # Git does not keep the empty version folder that Triton wants of an ensemble, and nothing is read from it.
    if "ensemble_scheduling" in config:
        return {1: source.folder}
    raise NotFound(f"{source.folder} has no version folder; {_advice(source.folder, config)}")


def versions_by_policy(source: ModelSource, config: Mapping[str, Any], available: Collection[int]) -> list[int]:
    """Those that the config's `version_policy` selects. Raises if that is none."""
    policy = config.get("version_policy")
    if wanted := wanted_versions(policy, available):
        return wanted
    asked = ", ".join(map(str, (policy or {}).get("specific", {}).get("versions", ())))
    raise ConfigError(
        f"version_policy asks for {f'version {asked}' if asked else 'no version'}, "
        f"and {source.folder} has {', '.join(map(str, available))}",
        "version_policy",
    )


def _advice(folder: Path, config: Mapping[str, Any]) -> str:
    held = [path for path in entries(folder) if path.name not in SETTINGS]
    for path in held:
        if is_version(path.name):
            return f"{path.name} is {'a broken link' if os.path.islink(path) else 'a file'}, not a folder"
        number = re.fullmatch(r"(?:v|ver|version)?[-_ ]?0*([0-9]+)(?:\.[0-9]+)*", path.name.strip(), re.IGNORECASE)
        if number and os.path.isdir(path):
            return f"a version is a plain number, so rename {path.name}/ to {number[1]}/"
    for path in held:
        if (path.stem == "model" and path.suffix) or path.name == config.get("default_model_filename"):
            return f"move {path.name} to {folder / '1' / path.name}"
    for path in held:
        if os.access(path, os.R_OK) and os.path.isdir(path) and version_folders(path):
            return f"{path.name}/ inside it looks like a model, so {folder} may be the repository that was meant"
    return f"put the model's file in {folder / '1'}/" + (f" (it holds {listing(held)})" if held else "")
