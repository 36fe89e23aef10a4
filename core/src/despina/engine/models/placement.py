"""Where a config's instance groups put each instance."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from despina.base.errors import ConfigError

Config = dict[str, Any]


class Place(NamedTuple):
    """Where one instance runs."""

    name: str
    kind: str
    device: int
    group: Config


def places_of(config: Config) -> Iterator[Place]:
    for group in config["instance_group"]:
        kind = group["kind"].removeprefix("KIND_")
        devices = group["gpus"] if kind == "GPU" else [0]
        for number in range(group["count"]):
            for device in devices:
                yield Place(f"{group['name']}_{number}", kind, device, group)


def on_device(config: Config, device: str) -> Config:
    """The config under `--device`. For `cpu`, a group keeps its count, which is no longer multiplied by its GPUs."""
    if device != "cpu":
        return config
    groups = []
    for group in config["instance_group"]:
        # Left at 0, the count would become the backend's default for a CPU, and not a GPU's 1.
        count = max(group["count"], 1) if group["kind"] in ("KIND_GPU", "KIND_MODEL") else group["count"]
        groups.append({**group, "kind": "KIND_CPU", "gpus": [], "count": count})
    return {**config, "instance_group": groups}


def gpus_of(config: Config) -> set[int]:
    return {place.device for place in places_of(config) if place.kind == "GPU"}


def count_active(config: Config) -> int:
    if active := sum(not place.group["passive"] for place in places_of(config)):
        return active
    raise ConfigError("every instance is passive, so no request could ever run", "instance_group")
