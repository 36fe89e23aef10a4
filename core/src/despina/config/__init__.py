"""config.pbtxt: parse, complete, validate, explain.

A config is a plain dict in Triton's JSON form: snake_case names, enum names, every scalar, list and map present, and
unset sub-messages left out.
"""

from despina.config.convert import normalise, to_message
from despina.config.defaults import fill_defaults, is_ensemble
from despina.config.file import ConfigFile, parse_json, read_config
from despina.config.ignored import warnings
from despina.config.rules import check_file_names, validate

__all__ = [
    "ConfigFile",
    "check_file_names",
    "fill_defaults",
    "is_ensemble",
    "normalise",
    "parse_json",
    "read_config",
    "to_message",
    "validate",
    "warnings",
]
