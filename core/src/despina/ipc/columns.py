"""Packs a batch of small requests or responses that are all alike, in one column for each tensor.

That takes a fraction of the time of packing them one by one, as `Codec` does. Each `pack_*` returns plain data for a
frame's header, or None if the batch is not of that kind.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.base.datatypes import BY_NAME, NAME_OF
from despina.base.records import Request, Response
from despina.base.tensors import bytes_array
from despina.ipc.frames import RARE_FIELDS

_SMALL = 4096  # Bytes of one tensor. Above it, copying costs more than the packing of its description.

_common_fields = operator.attrgetter("model", "version", "outputs", "rows", "streaming", "keep_on_device")
_rare_fields = operator.attrgetter("parameters", *RARE_FIELDS)
_NOTHING_RARE = _rare_fields(Request("", "", {}))
_outcome = operator.attrgetter("error", "parameters", "final")
_SUCCESS = _outcome(Response())
_form = operator.attrgetter("dtype", "shape")


def pack_requests(requests: Sequence[Request]) -> list[Any] | None:
    common = _common_fields(requests[0])
    for request in requests:
        if _rare_fields(request) != _NOTHING_RARE or _common_fields(request) != common:
            return None
    columns = _pack_tensors([request.inputs for request in requests])
    if columns is None:
        return None
    model, version, outputs, rows, streaming, keep_on_device = common
    common = str(model), str(version), tuple(map(str, outputs)), rows, bool(streaming), bool(keep_on_device)
    return [common, [str(each.id) for each in requests], [str(each.trace) for each in requests], columns]


def unpack_requests(packed: list[Any]) -> list[Request]:
    (model, version, outputs, rows, streaming, keep_on_device), ids, traces, columns = packed
    requests = []
    for inputs, id, trace in zip(_unpack_tensors(columns, len(ids)), ids, traces, strict=True):
        request = Request(model, version, inputs)
        request.id, request.outputs, request.rows = id, outputs, rows
        if streaming:
            request.streaming = True
        if keep_on_device:
            request.keep_on_device = True
        if trace:
            request.trace = trace
        requests.append(request)
    return requests


def pack_responses(responses: Sequence[Response | None]) -> list[Any] | None:
    outputs = []
    for response in responses:
        if response is None or _outcome(response) != _SUCCESS:
            return None
        outputs.append(response.outputs)
    return _pack_tensors(outputs)


def unpack_responses(columns: list[Any], count: int) -> list[Response]:
    return list(map(Response, _unpack_tensors(columns, count)))


def _pack_tensors(records: Sequence[Mapping[str, Any]]) -> list[Any] | None:
    # The order of the names counts too, since gRPC clients often take outputs by position.
    if len(set(map(tuple, records))) > 1:
        return None
    columns = []
    for name in records[0]:
        tensors = [record[name] for record in records]
        if set(map(type, tensors)) != {np.ndarray} or tensors[0].nbytes > _SMALL:
            return None
        dtype, shape = form = _form(tensors[0])
        if not shape or list(map(_form, tensors)).count(form) < len(tensors):
            return None
        content: bytes | list[bytes]
        if dtype.hasobject:
            content = strings = np.concatenate(tensors).ravel().tolist()
            if set(map(type, strings)) != {bytes} or sum(map(len, strings)) > _SMALL * len(tensors):
                return None
        else:
            content = b"".join(map(np.ndarray.tobytes, tensors))
        columns.append((str(name), NAME_OF[dtype], shape, content))
    return columns


def _unpack_tensors(columns: list[Any], count: int) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, datatype, shape, content in columns:
        if datatype == "BYTES":
            stack = bytes_array(content, (count, *shape))
        else:
            stack = np.ndarray((count, *shape), BY_NAME[datatype].dtype, bytearray(content))
        for record, tensor in zip(records, stack, strict=True):
            record[name] = tensor
    return records
