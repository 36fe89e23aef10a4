"""For a port that decodes inference requests in a format of its own, as gRPC does."""

from despina.base.caching import NotKept
from despina.base.records import DECOUPLED
from despina.frontends.inference import HEAVY, Forwarder, add_parameters, decoding_fault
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
    "PLAIN",
    "SMALL",
    "Buffer",
    "Forwarder",
    "NotKept",
    "ResponsePlan",
    "add_parameters",
    "check_tensor",
    "decoding_fault",
    "place_input",
    "read_raw",
    "repeated_input",
]
