"""The last checks of a completed config, against what this server has."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from despina.base.errors import ConfigError, InvalidArgument
from despina.config import ConfigFile, validate, warnings
from despina.engine.models.parameters import check_needs

if TYPE_CHECKING:
    from despina.engine.engine import Engine

log = logging.getLogger("despina")


def check_config(engine: "Engine", file: ConfigFile, config: dict[str, Any], acted_on: tuple[str, ...]) -> None:
    """Raises for faults, and logs what has no effect. `acted_on` has the fields that the backend reads."""
    if faults := validate(config, gpus=[gpu.index for gpu in engine.gpus], acted_on=acted_on):
        raise InvalidArgument("; ".join(map(file.explain, faults)))
    for warning in (*warnings(config, acted_on=acted_on), *_switched_off(engine, config)):
        log.warning("%s", file.explain(warning))
    check_needs(config)


def _switched_off(engine: "Engine", config: dict[str, Any]) -> Iterator[ConfigError]:
    """Fields that need a flag which the server lacks."""
    if config.get("response_cache", {}).get("enable") and engine.cache is None:
        message = "the response cache is off: the server was started without --cache-config"
        yield ConfigError(message, "response_cache")
    for index, group in enumerate(config["instance_group"]):
        if any(group.get("rate_limiter", {}).values()) and engine.turns is None:
            message = "'rate_limiter' has no effect without --rate-limit=execution_count"
            yield ConfigError(message, f"instance_group[{index}].rate_limiter")
    for index, step in enumerate(config.get("ensemble_scheduling", {}).get("step", ())):
        if step["model_namespace"] and not engine.repository.model_namespacing:
            message = "'model_namespace' has no effect without --model-namespacing=true"
            yield ConfigError(message, f"ensemble_scheduling.step[{index}].model_namespace")
