"""For turning a request's JSON into tensors and parameters, and tensors into JSON."""

from despina.base.parameters import apply_parameters, check_options
from despina.protocol.json_pieces import count_keys
from despina.protocol.json_values import TOO_DEEP, UNPARSABLE, dumps, flatten, parse, read_values, write_values

__all__ = [
    "TOO_DEEP",
    "UNPARSABLE",
    "apply_parameters",
    "check_options",
    "count_keys",
    "dumps",
    "flatten",
    "parse",
    "read_values",
    "write_values",
]
