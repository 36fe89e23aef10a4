"""For a port that decodes inference requests in a format of its own, as gRPC does."""

from despina.base.caching import NotKept
from despina.base.records import DECOUPLED
from despina.frontends.inference import Forwarder, add_parameters, decoding_fault, text_weight
from despina.frontends.pace import Decoded, Pace
from despina.protocol.json_infer import decode as decode_json
from despina.protocol.json_infer import encode as encode_json
from despina.protocol.limits import HEAVY, LIGHT, MAX_FIELDS, MAX_STRINGS, TooMany, check_fields, check_strings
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
    "Decoded",
    "Forwarder",
    "NotKept",
    "Pace",
    "ResponsePlan",
    "TooMany",
    "add_parameters",
    "check_fields",
    "check_strings",
    "check_tensor",
    "decode_json",
    "decoding_fault",
    "encode_json",
    "place_input",
    "read_raw",
    "repeated_input",
    "text_weight",
]
