"""The hooks of padded batching."""

from collections.abc import Iterator
from typing import Any

from despina.builtin.padding.lengths import DEFAULT_WASTE, LengthGrouper
from despina.builtin.padding.tensors import PAD, TRIM, Padding
from despina.plugins import hookimpl
from despina.plugins.config import number_parameter
from despina.plugins.errors import ConfigError
from despina.plugins.scheduling import DynamicBatcher, Scheduler

DEFAULT_WAIT_MS = 1000
_WAIT = "despina.pad_max_wait_ms"
_WASTE = "despina.pad_max_waste"


@hookimpl
def despina_config_fields() -> list[str]:
    return [f"parameters[{key}]" for key in (PAD, TRIM, _WAIT, _WASTE)]


@hookimpl
def despina_check_config(config: dict[str, Any], completed: bool) -> Iterator[ConfigError]:
    for key in (_WASTE, _WAIT):
        if key in config["parameters"] and PAD not in config["parameters"]:
            yield ConfigError(f"'{key}' needs '{PAD}'", f"parameters[{key}]")
    try:
        _limits(config)
        if completed:
            Padding.from_config(config)
    except ConfigError as fault:
        yield fault


# Outermost, so that `next` is the scheduler that the model really gets.
@hookimpl(tryfirst=True)
def despina_scheduler(config: dict[str, Any], next: Scheduler) -> None:
    if (padding := Padding.from_config(config)) is None:
        return
    if not isinstance(next, DynamicBatcher):
        raise ConfigError(f"'{PAD}' needs the dynamic batcher, which a plugin has replaced", f"parameters[{PAD}]")
    patience, waste = _limits(config)
    if config["dynamic_batching"]["preserve_ordering"]:
        patience = 0
    next.add_policy(padding)
    next.add_policy(LengthGrouper(next.queue, patience, waste))
    next.expects_equal_shapes = False


def _limits(config: dict[str, Any]) -> tuple[int, float]:
    """For how many nanoseconds a request may be overtaken, and what share of a batch may be padding."""
    wait_ms = number_parameter(config, _WAIT, DEFAULT_WAIT_MS)
    return int(wait_ms * 1e6), number_parameter(config, _WASTE, DEFAULT_WASTE, most=1)
