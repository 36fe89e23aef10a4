"""A config's `despina.*` parameters, which ask the server for what Triton lacks. Triton ignores them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from despina.base.errors import ConfigError, quote, suggest
from despina.scheduling.lengths import DEFAULT_WASTE
from despina.scheduling.padding import PAD, TRIM
from despina.scheduling.sequence import DEFAULT_BACKLOG

_PREFIX = "despina."

# What a parameter needs in the config, as a field or as another parameter.
_NEEDS = {
    "despina.latency_target_ms": "dynamic_batching",
    "despina.max_backlog": "sequence_batching",
    "despina.pad_max_waste": PAD,
    "despina.pad_max_wait_ms": PAD,
}


@dataclass(frozen=True)
class Options:
    hosting: str = ""
    execution_deadline_ms: float = 0
    latency_target_ms: float = 0
    memory_mb: float = 0
    max_backlog: float = DEFAULT_BACKLOG
    pad_max_waste: float = DEFAULT_WASTE
    pad_max_wait_ms: float = 1000

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Options":
        known = [_PREFIX + name for name in cls.__annotations__]
        values: dict[str, Any] = {}
        for key, entry in config["parameters"].items():
            if not key.startswith(_PREFIX):
                continue
            field, text = f"parameters[{key}]", entry["string_value"].strip()
            if "ensemble_scheduling" in config:
                raise ConfigError(f"'{key}' has no effect on an ensemble; set it on the models of its steps", field)
            if key in (PAD, TRIM):
                continue
            if key not in known:
                raise ConfigError(f"unknown parameter {quote(key)}{suggest(key, [*known, PAD, TRIM])}", field)
            if key == "despina.hosting":
                if text not in ("thread", "process"):
                    raise ConfigError(f"'{key}' is {quote(text)} but takes thread or process", field)
                values["hosting"] = text
            else:
                values[key.removeprefix(_PREFIX)] = _number(key, text, 1 if key.endswith("waste") else 1e9)
        return cls(**values)


def declared_memory(config: Mapping[str, Any]) -> float:
    """The megabytes that a config says each version takes, or 0. A faulty value is reported by its load."""
    try:
        return Options.read(config).memory_mb
    except ConfigError:
        return 0


def check_needs(config: Mapping[str, Any]) -> None:
    """For a completed config, since auto-complete can switch dynamic batching on."""
    for key, need in _NEEDS.items():
        if key in config["parameters"] and need not in config and need not in config["parameters"]:
            raise ConfigError(f"'{key}' needs '{need}'", f"parameters[{key}]")
    if (
        "despina.latency_target_ms" in config["parameters"]
        and config["dynamic_batching"]["max_queue_delay_microseconds"]
    ):
        message = "'despina.latency_target_ms' chooses the delay itself; remove max_queue_delay_microseconds"
        raise ConfigError(message, "dynamic_batching.max_queue_delay_microseconds")


def _number(key: str, text: str, most: float) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise ConfigError(f"'{key}' is {quote(text)} but takes a number from 0 to {most:g}", f"parameters[{key}]")
    return value
