"""From the versions that are wanted and those that are loaded, to what must be done. Nothing here touches a file."""

import json
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """What a version is built from."""

    fixed: Hashable
    """All that cannot change without a new copy."""
    instances: str

    @classmethod
    def of(cls, config: Mapping[str, Any], files: Hashable) -> "Recipe":
        rest = {key: value for key, value in config.items() if key not in ("instance_group", "version_policy")}
        return cls((json.dumps(rest, sort_keys=True), files), json.dumps(config["instance_group"], sort_keys=True))


class LoadPlan(NamedTuple):
    """What a load does with each version, by its number."""

    keep: list[int]
    resize: list[int]
    build: list[int]
    """Each of these replaces the loaded copy of its version, if there is one."""
    drop: list[int]


def plan_load(wanted: Mapping[int, Recipe], loaded: Mapping[int, Recipe | None]) -> LoadPlan:
    """A loaded version's recipe is None if that copy is broken."""
    result = LoadPlan([], [], [], sorted(loaded.keys() - wanted.keys()))
    for version, recipe in sorted(wanted.items()):
        old = loaded.get(version)
        if old is None or old.fixed != recipe.fixed:
            result.build.append(version)
        elif old == recipe:
            result.keep.append(version)
        else:
            result.resize.append(version)
    return result
