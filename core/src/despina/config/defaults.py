"""What Triton fills in for every model, whatever its backend."""

from collections.abc import Mapping, Sequence
from typing import Any

from despina.config.convert import Config, normalise

ENSEMBLE = "ensemble"
SEQUENCE_IDLE_MICROSECONDS = 1_000_000


def is_ensemble(config: Mapping[str, Any]) -> bool:
    return config.get("platform") == ENSEMBLE or "ensemble_scheduling" in config


def fill_defaults(
    config: Mapping[str, Any], *, gpus: Sequence[int], cpu_instances: int, auto_gpu: bool = True
) -> Config:
    """A new config with defaults filled in. Filling it again changes nothing.

    `gpus` are the ids of the usable GPUs. With `auto_gpu` false, a group that names no kind runs on the CPU.
    """
    filled = normalise(config)
    if not filled.get("version_policy"):
        filled["version_policy"] = {"latest": {"num_versions": 1}}
    if not is_ensemble(filled):
        _fill_groups(filled, gpus, cpu_instances, auto_gpu)
        for switch in ("input_pinned_memory", "output_pinned_memory"):
            filled.setdefault("optimization", {}).setdefault(switch, {"enable": True})
    batcher = filled.get("dynamic_batching")
    if (sequence := filled.get("sequence_batching")) is not None:
        sequence["max_sequence_idle_microseconds"] = (
            sequence["max_sequence_idle_microseconds"] or SEQUENCE_IDLE_MICROSECONDS
        )
        batcher = sequence.get("oldest")
    if batcher is not None and not batcher["preferred_batch_size"] and filled["max_batch_size"] > 0:
        batcher["preferred_batch_size"] = [filled["max_batch_size"]]
    return normalise(filled)


def _fill_groups(config: Config, gpus: Sequence[int], cpu_instances: int, auto_gpu: bool) -> None:
    if not config["instance_group"]:
        config["instance_group"] = [{"name": config["name"], "count": 0, "kind": "KIND_AUTO", "gpus": []}]
    for index, group in enumerate(config["instance_group"]):
        group["name"] = group["name"] or f"{config['name']}_{index}"
        if group["kind"] == "KIND_AUTO":
            on_gpu = auto_gpu and len(gpus) > 0 and set(group["gpus"]) <= set(gpus)
            group["kind"] = "KIND_GPU" if on_gpu else "KIND_CPU"
        if group["count"] <= 0:
            group["count"] = cpu_instances if group["kind"] == "KIND_CPU" else 1
        if group["kind"] == "KIND_GPU":
            group["gpus"] = group["gpus"] or list(gpus)
