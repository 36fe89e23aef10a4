"""A request's parameters: those that the server acts on become its fields, and the rest go to the model."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from despina.base.errors import InvalidArgument, quote
from despina.base.records import Request

EMPTY_FINAL = "triton_enable_empty_final_response"
BINARY_OUTPUT = "binary_data_output"

_COUNTS = {"priority": "priority", "timeout": "timeout_us"}
_FLAGS = ("sequence_start", "sequence_end")
_FOR_FRONTENDS = (EMPTY_FINAL, BINARY_OUTPUT)
_FOR_SERVER = frozenset(("sequence_id", *_COUNTS, *_FLAGS, *_FOR_FRONTENDS))


def is_reserved(key: str) -> bool:
    return key in _FOR_SERVER or key == "headers" or key.startswith("triton_")


def apply_parameters(request: Request, parameters: Mapping[str, Any]) -> None:
    for_model = {}
    for key, value in parameters.items():
        if key not in _FOR_SERVER:
            if type(value) is not str or key.startswith("triton_"):
                _check_for_model(key, value, lists=False)
            for_model[key] = value
        elif key in _FOR_FRONTENDS:
            flag(key, value)
        elif key in _COUNTS:
            setattr(request, _COUNTS[key], count(key, value))
        elif key in _FLAGS:
            setattr(request, key, flag(key, value))
        else:
            request.sequence_id = _sequence_id(value)
    if for_model:
        # Read-only, since the steps of an ensemble share it.
        request.parameters = MappingProxyType(for_model)


def check_options(request: Request) -> None:
    """For a request whose fields were not read by `apply_parameters`. Its parameters may also be lists."""
    count("priority", request.priority)
    count("timeout", request.timeout_us)
    _sequence_id(request.sequence_id)
    if not isinstance(request.id, str):
        raise InvalidArgument(f"a request's id must be a string, not {quote(request.id)}")
    for key, value in request.parameters.items():
        if not isinstance(key, str):
            raise InvalidArgument(f"a parameter's key must be a string, not {quote(key)}")
        _check_for_model(key, value, lists=True)


def count(key: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        raise InvalidArgument(f"Unable to parse '{key}': it is {quote(value)} but must be a whole number, 0 or more")
    return value


def flag(key: str, value: Any) -> bool:
    if type(value) is not bool:
        raise InvalidArgument(f"Unable to parse '{key}': it is {quote(value)} but must be true or false")
    return value


def _sequence_id(value: Any) -> int | str:
    return value if isinstance(value, str) else count("sequence_id", value)


def _check_for_model(key: str, value: Any, *, lists: bool) -> None:
    if key.startswith("triton_"):
        raise InvalidArgument(
            f"parameter keys starting with 'triton_' are reserved, and {quote(key)} is not one in use"
        )
    if not (all(map(_is_scalar, value)) if lists and isinstance(value, (list, tuple)) else _is_scalar(value)):
        kinds = "a bool, a 64-bit number or a string" + (", or a list of those" if lists else "")
        raise InvalidArgument(f"parameter {quote(key)} has invalid type: it must be {kinds}")


def _is_scalar(value: Any) -> bool:
    return -(2**63) <= value < 2**64 if isinstance(value, int) else isinstance(value, (float, str))
