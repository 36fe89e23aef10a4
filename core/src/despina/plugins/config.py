"""For reading and checking a model's config."""

from despina.config.convert import normalise, to_message
from despina.config.defaults import is_ensemble
from despina.config.file import parse_text, read_config
from despina.config.parameters import number_parameter
from despina.config.rules import check_file_name, check_file_names

__all__ = [
    "check_file_name",
    "check_file_names",
    "is_ensemble",
    "normalise",
    "number_parameter",
    "parse_text",
    "read_config",
    "to_message",
]
