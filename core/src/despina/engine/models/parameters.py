"""A config's `despina.*` parameters, which ask the server for what Triton lacks. Triton ignores them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from despina.base.errors import ConfigError, quote, suggest
from despina.config.parameters import number_parameter
from despina.discovery.manager import PluginManager

_PREFIX = "despina."


@dataclass(frozen=True)
class ModelParameters:
    """Those that the core acts on."""

    hosting: str
    execution_deadline_ms: float

    @classmethod
    def read(cls, config: Mapping[str, Any], plugins: PluginManager) -> "ModelParameters":
        """Raises for a `despina.*` parameter that neither the core nor a plugin acts on."""
        fields = plugins.collect_items("despina_config_fields")
        known = [field.removeprefix("parameters[")[:-1] for field in fields if field.startswith("parameters[")]
        known += [_PREFIX + name for name in cls.__annotations__]
        for key in config["parameters"]:
            field = f"parameters[{key}]"
            if key.startswith(_PREFIX) and "ensemble_scheduling" in config:
                raise ConfigError(f"'{key}' has no effect on an ensemble; set it on the models of its steps", field)
            if key.startswith(_PREFIX) and key not in known:
                raise ConfigError(f"unknown parameter {quote(key)}{suggest(key, known)}{plugins.absent()}", field)
        return cls(
            hosting=_hosting(config),
            execution_deadline_ms=number_parameter(config, "despina.execution_deadline_ms"),
        )


def _hosting(config: Mapping[str, Any]) -> str:
    key = "despina.hosting"
    if key not in config["parameters"]:
        return ""
    text: str = config["parameters"][key]["string_value"].strip()
    if text not in ("thread", "process"):
        raise ConfigError(f"'{key}' is {quote(text)} but takes thread or process", f"parameters[{key}]")
    return text
