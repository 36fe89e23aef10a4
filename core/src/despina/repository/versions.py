"""Which versions of a model to serve."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from despina.base.errors import ConfigError, NotFound
from despina.builtin.rollouts.rollout import Rollout
from despina.repository.source import SETTINGS, ModelSource, entries, is_version, listing, version_folders


def wanted_versions(policy: Mapping[str, Any] | None, available: Collection[int]) -> list[int]:
    """Those of `available` that a `version_policy` selects, in rising order. No policy means the latest."""
    policy = policy or {"latest": {"num_versions": 1}}
    if "specific" in policy:
        return sorted(set(available) & set(policy["specific"].get("versions", ())))
    count = len(available) if "all" in policy else policy["latest"].get("num_versions", 0)
    return sorted(sorted(available, reverse=True)[:count])


def rolled_out(policy: Mapping[str, Any] | None, available: Collection[int], rollout: Rollout) -> list[int]:
    """The same under a rollout, where "latest" counts down from the live version: a newer one waits to be staged."""
    counts_down = not policy or "latest" in policy
    chosen = wanted_versions(policy, [version for version in available if version <= rollout.live or not counts_down])
    return sorted(version for version in available if version in (*chosen, rollout.live, rollout.staged))


def select_versions(source: ModelSource, config: Mapping[str, Any], rollout: Rollout | None = None) -> dict[int, Path]:
    """The folder of each version to serve. Raises if there is none."""
    available, policy = source.versions(), config.get("version_policy")
    # Git does not keep the empty version folder that Triton wants of an ensemble, and nothing is read from it.
    if not available and "ensemble_scheduling" in config:
        available = {1: source.folder}
    if not available:
        raise NotFound(f"{source.folder} has no version folder; {_advice(source.folder, config)}")
    if rollout is not None and rollout.live not in available:
        held = ", ".join(map(str, available))
        raise NotFound(f"the rollout makes version {rollout.live} live, and {source.folder} has only {held}")
    wanted = wanted_versions(policy, available) if rollout is None else rolled_out(policy, available, rollout)
    if not wanted:
        asked = ", ".join(map(str, (policy or {}).get("specific", {}).get("versions", ())))
        raise ConfigError(
            f"version_policy asks for {f'version {asked}' if asked else 'no version'}, "
            f"and {source.folder} has {', '.join(map(str, available))}",
            "version_policy",
        )
    return {version: available[version] for version in wanted}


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
