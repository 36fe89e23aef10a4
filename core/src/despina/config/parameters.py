"""Reads a config's `despina.*` parameters, which ask the server for what Triton lacks. Triton ignores them."""

import math
from collections.abc import Mapping
from typing import Any

from despina.base.errors import ConfigError, quote


def number_parameter(config: Mapping[str, Any], key: str, default: float = 0, *, most: float = 1e9) -> float:
    """The parameter's value, from 0 to `most`. Anything else is a `ConfigError`."""
    if key not in config["parameters"]:
        return default
    text = config["parameters"][key]["string_value"].strip()
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise ConfigError(f"'{key}' is {quote(text)} but takes a number from 0 to {most:g}", f"parameters[{key}]")
    return value
