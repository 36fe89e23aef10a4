"""How many things one request may have. Each is counted before the things are built."""

from despina.base.errors import InvalidArgument

MAX_FIELDS = 16_384
"""Inputs, outputs and parameters together. Also all the values of a control call."""

MAX_STRINGS = 1 << 22
"""Elements of BYTES tensors. Each is a Python object, and freeing more in one go would stall the loop."""

MAX_VALUES = 1 << 22
"""JSON values that become Python objects. The numbers of an inference request's tensors do not."""

MAX_CONTAINERS = 1 << 19
"""Of those, lists and objects. The garbage collector visits each."""

MAX_KEYS = 1 << 18
"""Of one object, whose table is rebuilt in one go as it grows."""

MAX_VALUES_AT_ONCE, MAX_CONTAINERS_AT_ONCE = 1 << 19, 1 << 16
"""The same two for a route that parses its body by itself, and so not in pieces."""

LIGHT = 64 << 10
"""A body of up to this many bytes is decoded quickly, whatever it holds."""

HEAVY = 512 << 10
"""Bytes of text that take about a millisecond to read or write. More than that is done off the loop."""


class TooMany(InvalidArgument):
    def __init__(self, limit: int, things: str, advice: str = "") -> None:
        super().__init__(f"the request has more than {limit} {things}{advice and '; '}{advice}")


def check_fields(count: int) -> None:
    if count > MAX_FIELDS:
        raise TooMany(MAX_FIELDS, "inputs, outputs and parameters")


def check_strings(count: int) -> None:
    if count > MAX_STRINGS:
        raise TooMany(MAX_STRINGS, "BYTES elements", "send them in several requests")
