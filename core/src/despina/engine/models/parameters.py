"""A config's `despina.*` parameters, which ask the server for what Triton lacks. Triton ignores them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from despina.base.errors import ConfigError, quote, suggest
from despina.config.parameters import number_parameter
from despina.discovery.manager import PluginManager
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
class ModelParameters:
    """Those that the core acts on."""

    hosting: str
    execution_deadline_ms: float
    latency_target_ms: float
    max_backlog: float
    pad_max_waste: float
    pad_max_wait_ms: float

    @classmethod
    def read(cls, config: Mapping[str, Any], plugins: PluginManager) -> "ModelParameters":
        """Raises for a `despina.*` parameter that neither the core nor a plugin acts on."""
        fields = plugins.collect_items("despina_config_fields")
        known = [field.removeprefix("parameters[")[:-1] for field in fields if field.startswith("parameters[")]
        known += [*(_PREFIX + name for name in cls.__annotations__), PAD, TRIM]
        for key in config["parameters"]:
            field = f"parameters[{key}]"
            if key.startswith(_PREFIX) and "ensemble_scheduling" in config:
                raise ConfigError(f"'{key}' has no effect on an ensemble; set it on the models of its steps", field)
            if key.startswith(_PREFIX) and key not in known:
                raise ConfigError(f"unknown parameter {quote(key)}{suggest(key, known)}{plugins.absent()}", field)
        return cls(
            hosting=_hosting(config),
            execution_deadline_ms=number_parameter(config, "despina.execution_deadline_ms"),
            latency_target_ms=number_parameter(config, "despina.latency_target_ms"),
            max_backlog=number_parameter(config, "despina.max_backlog", DEFAULT_BACKLOG),
            pad_max_waste=number_parameter(config, "despina.pad_max_waste", DEFAULT_WASTE, most=1),
            pad_max_wait_ms=number_parameter(config, "despina.pad_max_wait_ms", 1000),
        )


def _hosting(config: Mapping[str, Any]) -> str:
    key = "despina.hosting"
    if key not in config["parameters"]:
        return ""
    text: str = config["parameters"][key]["string_value"].strip()
    if text not in ("thread", "process"):
        raise ConfigError(f"'{key}' is {quote(text)} but takes thread or process", f"parameters[{key}]")
    return text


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
