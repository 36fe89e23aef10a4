"""What the JSON and protobuf codecs share: checks of a request's tensors, and the form that its response must take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from despina.base.datatypes import BY_NAME, Array
from despina.base.errors import InvalidArgument, quote, suggest
from despina.base.parameters import BINARY_OUTPUT, EMPTY_FINAL, apply_parameters, count, flag
from despina.base.records import Request, tagged
from despina.base.tensors import from_raw, show_shape
from despina.protocol.limits import check_strings

Buffer = bytes | memoryview

MAX_RANK = 32
MAX_ELEMENTS = 2**40
SMALL = 4096
"""Below this many bytes a slice is copied, which is quicker than a view and also aligns it."""


_REGION = "shared_memory_region"
_SIZE, _OFFSET = "shared_memory_byte_size", "shared_memory_offset"

Span = tuple[str, int, int]
"""A region's name, and an offset and a size within it."""


class Placement(NamedTuple):
    """Where a request's tensors lie in its client's shared memory. Only the engine touches that memory."""

    inputs: dict[str, tuple[str, tuple[int, ...], Span]]
    """Each tensor's datatype, shape and place."""
    outputs: dict[str, Span]


class ResponsePlan:
    """How a client wants its response written."""

    __slots__ = ("all_binary", "binary", "empty_final", "placed")

    def __init__(self) -> None:
        self.empty_final = False
        """Whether a gRPC stream's client wants the empty response that ends a decoupled request."""
        self.all_binary = False
        self.binary: dict[str, bool] = {}
        """Over HTTP, whether each output follows the JSON as bytes. `all_binary` holds for those not listed."""
        self.placed: Mapping[str, object] = {}
        """The outputs that go to shared memory."""

    def read_parameters(self, request: Request, parameters: Mapping[str, Any]) -> None:
        apply_parameters(request, parameters)
        if BINARY_OUTPUT in parameters:
            self.all_binary = parameters[BINARY_OUTPUT]
        if EMPTY_FINAL in parameters:
            self.empty_final = parameters[EMPTY_FINAL]

    def read_output(self, request: Request, name: str, parameters: Mapping[str, Any]) -> None:
        """Take the parameters of an output that the request lists."""
        if "binary_data" in parameters:
            self.binary[name] = flag("binary_data", parameters["binary_data"])
            if len(parameters) == 1:
                return
        if classes := count("classification", parameters.get("classification", 0)):
            if not request.top_classes:
                request.top_classes = {}
            request.top_classes[name] = classes  # type: ignore[index]
        if (span := _read_span(name, parameters)) is not None:
            if classes:
                raise InvalidArgument(
                    f"output {quote(name)} can't set both 'shared_memory_region' and 'classification'"
                )
            self.placed = placed = _placement(request).outputs
            placed[name] = span


PLAIN = ResponsePlan()
"""Shared by the requests that have neither parameters nor listed outputs. Never change it."""


def check_tensor(name: str, datatype: str, shape: Sequence[int]) -> np.dtype[Any]:
    """Raise unless a client may declare an input so. Returns its dtype."""
    if datatype not in BY_NAME:
        hint = suggest(datatype.removeprefix("TYPE_").replace("STRING", "BYTES"), BY_NAME)
        raise InvalidArgument(
            f"invalid datatype for input {quote(name)}: {quote(datatype)}{hint or '; use ' + ', '.join(BY_NAME)}"
        )
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"input {quote(name)} has {len(shape)} dimensions, and the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise InvalidArgument(f"input {quote(name)} has shape {show_shape(shape)}; give each dimension's actual size")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InvalidArgument(f"input {quote(name)} has shape {quote(list(shape), 200)}, which is too large")
    return BY_NAME[datatype].dtype


def place_input(
    request: Request, name: str, datatype: str, shape: tuple[int, ...], parameters: Mapping[str, Any]
) -> bool:
    """Note where an input is in shared memory, if its parameters say so. Returns whether they do."""
    if (span := _read_span(name, parameters)) is None:
        return False
    _placement(request).inputs[name] = (datatype, shape, span)
    if datatype == "BYTES":
        check_strings(math.prod(shape))
    return True


def read_raw(request: Request, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], raw: Buffer) -> Array:
    """An input's array, from its raw bytes."""
    try:
        return from_raw(raw, dtype, shape)
    except InvalidArgument as error:
        check_tensor(name, "BYTES", shape)  # An absurd shape is the better explanation.
        raise refusal(
            request,
            f"input byte size mismatch for input {quote(name)} for model {quote(request.model)}: {error.message}",
        ) from None


def repeated_input(request: Request, names: Sequence[str]) -> InvalidArgument:
    """The error for `names`, of which some occur twice."""
    last = {name: index for index, name in enumerate(names)}
    name = next(name for index, name in enumerate(names) if last[name] != index)
    return refusal(request, f"input {quote(name)} already exists in request")


def refusal(request: Request, text: str) -> InvalidArgument:
    """A client's mistake, with the request's id in front as Triton writes it."""
    return InvalidArgument(tagged(request, text))


def _placement(request: Request) -> Placement:
    if request.shared_memory is None:
        request.shared_memory = Placement({}, {})
    placement: Placement = request.shared_memory
    return placement


def _read_span(tensor: str, parameters: Mapping[str, Any]) -> Span | None:
    if _REGION not in parameters:
        for key in (_SIZE, _OFFSET):
            if key in parameters:
                raise InvalidArgument(f"{quote(tensor)} has '{key}' but no '{_REGION}'")
        return None
    if not isinstance(parameters[_REGION], str) or _SIZE not in parameters:
        raise InvalidArgument(f"{quote(tensor)} needs a region's name in '{_REGION}', and a '{_SIZE}'")
    return parameters[_REGION], count(_OFFSET, parameters.get(_OFFSET, 0)), count(_SIZE, parameters[_SIZE])
