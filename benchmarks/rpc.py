"""gRPC requests as the load generator takes them, and their answers as it gives them back."""

import struct
from typing import Any

from tritonclient.grpc import service_pb2

from benchmarks import wire

_PREFIX = struct.Struct(">?I")
_HEADERS = {"Content-Type": wire.GRPC, "TE": "trailers"}


def grpc_call(model: str, inputs: wire.Tensors, id: str = "", **fields: Any) -> wire.Call:
    """`fields` are further ones of a ModelInferRequest."""
    message = service_pb2.ModelInferRequest(
        model_name=model,
        id=id,
        inputs=[wire.describe(name, array) for name, array in inputs.items()],
        raw_input_contents=[wire.to_raw(array) for array in inputs.values()],
        **fields,
    ).SerializeToString()
    body = _PREFIX.pack(False, len(message)) + message
    return wire.Call("/inference.GRPCInferenceService/ModelInfer", body, _HEADERS, id)


def stream_call(model: str, inputs: wire.Tensors, id: str) -> wire.Call:
    return wire.Call(wire.GRPC_STREAM_PATH, grpc_call(model, inputs, id).body, _HEADERS, id)


def tensors(answer: bytes, protocol: wire.Protocol) -> wire.Tensors:
    message = answer[_PREFIX.size :]
    if protocol is wire.Protocol.GRPC_STREAM:
        response = service_pb2.ModelStreamInferResponse.FromString(message).infer_response
    else:
        response = service_pb2.ModelInferResponse.FromString(message)
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {output.name: wire.from_raw(raw, output.datatype, list(output.shape)) for output, raw in pairs}
