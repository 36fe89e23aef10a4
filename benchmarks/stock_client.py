"""Requests as tritonclient writes them when it is given an id, parameters and a list of outputs."""

from tritonclient import http

from benchmarks import rpc, wire

OUTPUT = "y"
_HTTP_AGENT = "python/gevent-http-client-2.7.1"


def parameters(id: str) -> dict[str, str | int]:
    """They differ from one request of a pool to the next, as its id does."""
    number = int(id[:5], 16)
    return {"tenant": f"team-{number % 50}", "session": number}


def json_call(model: str, inputs: wire.Tensors, id: str) -> wire.Call:
    return _http_call(model, inputs, id, binary=False)


def binary_call(model: str, inputs: wire.Tensors, id: str) -> wire.Call:
    """Binary tensors are tritonclient's default."""
    return _http_call(model, inputs, id, binary=True)


def _http_call(model: str, inputs: wire.Tensors, id: str, binary: bool) -> wire.Call:
    tensors = [
        http.InferInput(name, array.shape, wire.DATATYPES[array.dtype.name]).set_data_from_numpy(array, binary)
        for name, array in inputs.items()
    ]
    body, json_size = http.InferenceServerClient.generate_request_body(
        tensors, [http.InferRequestedOutput(OUTPUT, binary)], request_id=id, parameters=parameters(id)
    )
    # It sends no Content-Type.
    headers = {"User-Agent": _HTTP_AGENT}
    if json_size is not None:
        headers["Inference-Header-Content-Length"] = str(json_size)
    return wire.Call(f"/v2/models/{model}/infer", body, headers, id)


def grpc_call(model: str, inputs: wire.Tensors, id: str) -> wire.Call:
    values = {
        name: {"string_param" if isinstance(value, str) else "int64_param": value}
        for name, value in parameters(id).items()
    }
    return rpc.grpc_call(model, inputs, id, outputs=[{"name": OUTPUT}], parameters=values)
