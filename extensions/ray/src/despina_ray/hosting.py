"""Starts a `despina.Server` inside a Ray actor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import ray

import despina
from despina.plugins.commands import allot_cores, hide_gpus


def start_server(paths: Sequence[str], models: Sequence[str], options: Mapping[str, Any]) -> despina.Server:
    """`models` load now. Any other loads when one of them calls it, unless the plugin `on_demand` is disabled."""
    _limit_to_actor_resources()
    disabled = options.get("disable_plugin", ())
    loading: dict[str, Any] = {"load_on_demand": True, "pin_model": list(models)}
    if "on_demand" in ([disabled] if isinstance(disabled, str) else disabled):
        loading = {"model_control_mode": "explicit", "load_model": list(models)}
    return despina.Server(*paths, **{**options, **loading}).start()


def _limit_to_actor_resources() -> None:
    """Ray does not enforce what it allots to an actor, so runtimes would take the whole node."""
    if not ray.is_initialized() or (context := ray.get_runtime_context()).get_actor_id() is None:
        return
    resources = context.get_assigned_resources()  # type: ignore[no-untyped-call]
    allot_cores(max(math.ceil(resources.get("CPU", 0)), 1))
    if not context.get_accelerator_ids().get("GPU"):
        hide_gpus()
