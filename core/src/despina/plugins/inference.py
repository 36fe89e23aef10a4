"""For a port that decodes inference requests in a format of its own, as gRPC does."""

from despina.base.caching import NotKept
from despina.base.records import DECOUPLED
from despina.frontends.charging import charge_through
from despina.frontends.inference import HEAVY, Forwarder, add_parameters, decoding_fault
from despina.protocol.limits import LIGHT, MAX_FIELDS, MAX_STRINGS, TooMany, check_fields, check_strings
from despina.protocol.plan import (
    PLAIN,
    SMALL,
    Buffer,
    ResponsePlan,
    check_tensor,
    place_input,
    read_raw,
    repeated_input,
)

__all__ = [
    "DECOUPLED",
    "HEAVY",
    "LIGHT",
    "MAX_FIELDS",
    "MAX_STRINGS",
    "PLAIN",
    "SMALL",
    "Buffer",
    "Forwarder",
    "NotKept",
    "ResponsePlan",
    "TooMany",
    "add_parameters",
    "charge_through",
    "check_fields",
    "check_strings",
    "check_tensor",
    "decoding_fault",
    "place_input",
    "read_raw",
    "repeated_input",
]
