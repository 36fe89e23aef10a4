"""Checks a config, and its `despina.*` parameters, against what this server and its plugins act on."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from despina.base.errors import ConfigError, ConfigWarning, InvalidArgument, quote, suggest
from despina.config import ConfigFile, validate, warnings
from despina.config.ignored import unclaimed
from despina.config.parameters import number_parameter
from despina.discovery.manager import PluginManager
from despina.discovery.specs import HOSTINGS

log = logging.getLogger("despina")

# Triton's fields that the core leaves to plugins, and that change no answer.
_OPTIONAL_FEATURES = ("response_cache.enable", "instance_group.rate_limiter", "model_metrics")


def check_config(
    file: ConfigFile,
    config: dict[str, Any],
    plugins: PluginManager,
    *,
    gpus: Sequence[int],
    acted_on: Collection[str],
    namespacing: bool,
) -> None:
    """Raise for the faults, and log what has no effect. `acted_on` has the fields that the backend reads."""
    if faults := validate(config, gpus=gpus, acted_on=acted_on):
        raise InvalidArgument("; ".join(map(file.explain, faults)))
    faults, notes = check_with_plugins(config, plugins)
    if faults:
        raise InvalidArgument("; ".join(map(file.explain, faults)))
    if not namespacing:
        notes += _namespaces_in(config)
    for warning in (*warnings(config, acted_on=acted_on), *notes):
        log.warning("%s", file.explain(warning))


def check_with_plugins(
    config: dict[str, Any], plugins: PluginManager, *, completed: bool = True
) -> tuple[list[ConfigError], list[ConfigError]]:
    """The faults and the warnings that depend on which plugins there are."""
    claimed = plugins.collect_items("despina_config_fields")
    found = list(check_agents(config, plugins))
    found += plugins.collect_items("despina_check_config", config=config, completed=completed)
    if "sequence_batching" in config and "sequence_batching" not in claimed:
        message = f"'sequence_batching' is not supported, since no plugin acts on it{plugins.absent()}"
        found.append(ConfigError(message, "sequence_batching"))
    for path, field in unclaimed(config, _OPTIONAL_FEATURES, claimed):
        found.append(ConfigWarning(f"'{path}' has no effect, since no plugin acts on it{plugins.absent()}", field))
    faults = [each for each in found if not isinstance(each, ConfigWarning)]
    return faults, [each for each in found if isinstance(each, ConfigWarning)]


def check_agents(config: Mapping[str, Any], plugins: PluginManager) -> Iterator[ConfigError]:
    """An agent may decrypt or verify the files, so a model must not load without it."""
    prefix = "model_repository_agents["
    claimed = plugins.collect_items("despina_config_fields")
    known = [field.removeprefix(prefix).removesuffix("]") for field in claimed if field.startswith(prefix)]
    for index, agent in enumerate(config.get("model_repository_agents", {}).get("agents", ())):
        if agent["name"] not in known:
            others = f", only {' and '.join(map(quote, known))} is" if known else ""
            yield ConfigError(
                f"repository agent {quote(agent['name'])} is not supported{others}{plugins.absent()}; "
                "remove it to load the model without it",
                f"model_repository_agents.agents[{index}].name",
            )


def _namespaces_in(config: Mapping[str, Any]) -> Iterator[ConfigError]:
    for index, step in enumerate(config.get("ensemble_scheduling", {}).get("step", ())):
        if step["model_namespace"]:
            message = "'model_namespace' has no effect without --model-namespacing=true"
            yield ConfigWarning(message, f"ensemble_scheduling.step[{index}].model_namespace")


_PREFIX = "despina."


@dataclass(frozen=True)
class ModelParameters:
    """The `despina.*` parameters that the core acts on. They ask for what Triton lacks, and Triton ignores them."""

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
    if text not in HOSTINGS:
        raise ConfigError(f"'{key}' is {quote(text)} but takes thread, shared or process", f"parameters[{key}]")
    return text
