"""The hooks of `despina.latency_target_ms`."""

from collections.abc import Iterator
from typing import Any

from despina.builtin.latency_target.policy import LatencyTarget
from despina.plugins import hookimpl
from despina.plugins.config import number_parameter
from despina.plugins.errors import ConfigError
from despina.plugins.scheduling import DynamicBatcher, Scheduler

_TARGET = "despina.latency_target_ms"
_FIELD = f"parameters[{_TARGET}]"


@hookimpl
def despina_config_fields() -> list[str]:
    return [_FIELD]


@hookimpl
def despina_check_config(config: dict[str, Any], completed: bool) -> Iterator[ConfigError]:
    if _TARGET not in config["parameters"]:
        return
    try:
        number_parameter(config, _TARGET)
    except ConfigError as fault:
        yield fault
    if "dynamic_batching" not in config:
        if completed:
            yield ConfigError(f"'{_TARGET}' needs 'dynamic_batching'", _FIELD)
    elif config["dynamic_batching"]["max_queue_delay_microseconds"]:
        message = f"'{_TARGET}' chooses the delay itself; remove max_queue_delay_microseconds"
        yield ConfigError(message, "dynamic_batching.max_queue_delay_microseconds")


# Outermost, so that `next` is the scheduler that the model really gets.
@hookimpl(tryfirst=True)
def despina_scheduler(config: dict[str, Any], instances: int, next: Scheduler) -> None:
    if not (target_ms := number_parameter(config, _TARGET)):
        return
    if not isinstance(next, DynamicBatcher):
        raise ConfigError(f"'{_TARGET}' needs the dynamic batcher, which a plugin has replaced", _FIELD)
    next.add_policy(LatencyTarget(next, config, int(target_ms * 1e6), instances))
