"""For reading and checking a model's config."""

from despina.config.parameters import number_parameter
from despina.config.rules import check_file_name

__all__ = ["check_file_name", "number_parameter"]
