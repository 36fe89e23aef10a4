"""Requests and responses as they cross between nodes: plain data and bytes, in the form that workers use."""

import time
from typing import Any

from despina.base.records import DECOUPLED, Request, Response
from despina.ipc.frames import Codec

Parcel = tuple[Any, ...]

_FIELDS = ("announce", "top_classes", "wire")
_CODEC = Codec(-1, -1)  # With no shared memory it has no state.


def pack_request(request: Request) -> Parcel:
    body = bytearray()
    extra = {field: value for field in _FIELDS if (value := getattr(request, field))}
    return _CODEC.pack_request(request, body), body, extra


def unpack_request(parcel: Parcel) -> Request:
    packed, body, extra = parcel
    request = _CODEC.unpack_request(packed, body)
    vars(request).update(extra)
    request.received = time.monotonic_ns()  # The frontend's clock is another machine's.
    return request


def pack_response(response: Response) -> Parcel:
    if response is DECOUPLED:
        return ()
    body = bytearray()
    return _CODEC.pack_response(response, body), body, response.model, response.version, response.id


def unpack_response(parcel: Parcel) -> Response:
    if not parcel:
        return DECOUPLED
    response = _CODEC.unpack_response(*parcel[:2])
    response.model, response.version, response.id = parcel[2:]
    return response
