"""Bad neighbours: clients and models that make trouble, for the `isolation` suite and for the soak.

Each has a model of its own, whose name starts with `bad_`. A bout of trouble takes a few seconds, ends by itself, and
does not care what the server answers.
"""

import contextlib
import functools
import json
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import hpack
import numpy as np
from onnx import TensorProto, helper, numpy_helper
from tritonclient.grpc import service_pb2
from tritonclient.utils import shared_memory

from benchmarks import wire
from benchmarks.workloads import ONE_INSTANCE, tensor, write_onnx
from despina.testing import write_model

_LINGER = 2.0  # Seconds for which a client leaves its connections as they are.
_ONE_FLOAT = {"x": np.zeros((1, 1), np.float32)}
_INFER = "/inference.GRPCInferenceService/ModelInfer"
_STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"


@dataclass(frozen=True)
class Target:
    """The loopback ports of a server, and the neighbour's model on it."""

    http_port: int
    grpc_port: int
    model: str

    def post(self, call: wire.Call, timeout: float = 30) -> None:
        with contextlib.suppress(OSError), wire.Connection(self.http_port) as connection:
            connection.socket.settimeout(timeout)
            connection.exchange(call.encode())

    @contextlib.contextmanager
    def unread(self, message: bytes, count: int) -> Iterator[list[socket.socket]]:
        """That many connections, each of which has sent the message."""
        with contextlib.ExitStack() as stack:
            connections = []
            for _ in range(count):
                with contextlib.suppress(OSError):
                    connections.append(stack.enter_context(wire.Connection(self.http_port)).socket)
                    connections[-1].sendall(message)
            yield connections

    def wait_for_answers(self, message: bytes, count: int) -> None:
        with self.unread(message, count) as connections:
            for connection in connections:
                with contextlib.suppress(OSError):
                    connection.recv(1)

    def channel(self) -> grpc.Channel:
        options = [("grpc.max_send_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}", [*options, ("grpc.enable_http_proxy", 0)])

    def call(self, message: bytes, compression: grpc.Compression | None = None) -> None:
        with self.channel() as channel, contextlib.suppress(grpc.RpcError):
            infer: Any = channel.unary_unary(_INFER)
            infer(message, timeout=30, compression=compression)


@dataclass(frozen=True)
class Neighbour:
    label: str
    model: str
    write: Callable[[Path, str, str], None]
    """Called with a repository, the model's name and the server's."""
    bout: Callable[[Target], None]


def _python(datatype: str = "FP32", rest: str = "max_batch_size: 64\n") -> Callable[[Path, str, str], None]:
    def write(repository: Path, name: str, server: str) -> None:
        config = f'backend: "python"\n{tensor("input", "x", [-1], datatype)}{tensor("output", "y", [-1])}{rest}'
        write_model(
            repository, name, config + ONE_INSTANCE, {"1/model.py": Path(__file__).parent / "models/trouble.py"}
        )

    return write


def _onnx(nodes: list[Any], weights: dict[str, Any]) -> Callable[[Path, str, str], None]:
    """From two INT32 values, `x`, to one FP32 value, `y`."""

    def write(repository: Path, name: str, server: str) -> None:
        x = helper.make_tensor_value_info("x", TensorProto.INT32, [None, 2])
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 1])
        constants = [numpy_helper.from_array(np.asarray(value), key) for key, value in weights.items()]
        graph = helper.make_graph(nodes, name, [x], [y], constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        config = f"max_batch_size: 1\n{tensor('input', 'x', [2], 'INT32')}{tensor('output', 'y', [1])}"
        write_onnx(repository, name, server, model.SerializeToString(), config)

    return write


_DIVIDING = _onnx(
    [
        helper.make_node("Split", ["x"], ["a", "b"], axis=1),
        helper.make_node("Div", ["a", "b"], ["quotient"]),
        helper.make_node("Cast", ["quotient"], ["y"], to=TensorProto.FLOAT),
    ],
    {},
)
_SQUARING = _onnx(
    [
        helper.make_node("Cast", ["x"], ["wide"], to=TensorProto.INT64),
        helper.make_node("Reshape", ["wide", "flat"], ["shape"]),
        helper.make_node("Expand", ["one", "shape"], ["matrix"]),
        helper.make_node("MatMul", ["matrix", "matrix"], ["square"]),
        helper.make_node("ReduceMax", ["square"], ["y"]),
    ],
    {"flat": [2], "one": np.ones((1, 1), np.float32)},
)


def _json(model: str, *inputs: dict[str, Any]) -> wire.Call:
    return wire.json_post(f"/v2/models/{model}/infer", {"inputs": inputs})


def _integers(model: str, a: int, b: int) -> wire.Call:
    return _json(model, {"name": "x", "datatype": "INT32", "shape": [1, 2], "data": [a, b]})


@functools.cache
def _many_inputs(model: str) -> wire.Call:
    return _json(model, *({"name": f"x{n}", "datatype": "FP32", "shape": [1], "data": [0]} for n in range(40_000)))


@functools.cache
def _many_strings(model: str) -> wire.Call:
    count = 12_000_000
    call = _json(model, {"name": "x", "datatype": "BYTES", "shape": [1, count], "data": "DATA"})
    return wire.Call(call.path, call.body.replace(b'"DATA"', b"[" + b'"ab",' * (count - 1) + b'"ab"]'), call.headers)


@functools.cache
def _many_integers(model: str) -> bytes:
    def field(tag: bytes, content: bytes) -> bytes:
        """With its length as a varint of four bytes."""
        size = len(content)
        return tag + bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21]) + content

    count = 60 << 20
    head = service_pb2.ModelInferRequest.InferInputTensor(name="x", datatype="INT64", shape=[1, count])
    # Fields 5, 5 and 3: a request's input, its contents, and their int64_contents.
    inputs = field(b"\x2a", head.SerializeToString() + field(b"\x2a", field(b"\x1a", b"\x01" * count)))
    return bytes(service_pb2.ModelInferRequest(model_name=model).SerializeToString()) + inputs


def _send_empty_inputs(target: Target) -> None:
    head = service_pb2.ModelInferRequest(model_name=target.model).SerializeToString()
    target.call(head + b"\x2a\x00" * 10_000_000, grpc.Compression.Gzip)


def _leave_answers_unread(target: Target) -> None:
    with target.unread(wire.binary_call(target.model, _ONE_FLOAT).encode(), 200):
        time.sleep(2 * _LINGER)


def _flood(target: Target) -> None:
    message = service_pb2.ModelInferRequest(
        model_name=target.model, inputs=[wire.describe("x", _ONE_FLOAT["x"])], raw_input_contents=[bytes(4)]
    ).SerializeToString()
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(target.channel()) for _ in range(20)]
        streams: list[Any] = [channel.stream_stream(_STREAM_INFER) for channel in channels]
        calls = [stream(iter([message] * 1000)) for stream in streams]
        time.sleep(2 * _LINGER)
        for call in calls:
            call.cancel()


def _send_while_reading(port: int, data: bytes) -> None:
    """It reads and drops the answers, so that the server never has to wait for it."""

    def read() -> None:
        with contextlib.suppress(OSError):
            while connection.recv(1 << 20):
                pass

    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), _LINGER) as connection:
        reader = threading.Thread(target=read)
        reader.start()
        with contextlib.suppress(OSError):
            connection.sendall(data)
        reader.join()


def _pipeline(target: Target) -> None:
    """Each lacks its input, and so is refused at once."""
    _send_while_reading(target.http_port, _json(target.model).encode() * 50_000)


def _send_empty_messages(target: Target) -> None:
    """Each is refused at once. Half have a frame of their own, and half come 3,000 to a frame."""

    def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload

    fields = {":method": "POST", ":scheme": "http", ":path": _STREAM_INFER, ":authority": "127.0.0.1"}
    headers = hpack.Encoder().encode([*fields.items(), ("content-type", "application/grpc"), ("te", "trailers")])
    # SETTINGS and WINDOW_UPDATE open both windows for the answers. Then come HEADERS and DATA.
    start = frame(4, 0, 0, struct.pack(">HI", 4, 1 << 30)) + frame(8, 0, 0, struct.pack(">I", 1 << 30))
    calls = frame(1, 4, 1, headers) + frame(0, 0, 1, bytes(5)) * 30_000 + frame(0, 0, 1, bytes(5 * 3000)) * 10
    _send_while_reading(target.grpc_port, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + start + calls)


def _send_shared_memory(target: Target) -> None:
    name, size = f"bad_neighbour_{target.http_port}", 8 << 20
    region = shared_memory.create_shared_memory_region(name, f"/{name}", size)
    path = f"/v2/systemsharedmemory/region/{name}"
    try:
        target.post(wire.json_post(f"{path}/register", {"key": f"/{name}", "offset": 0, "byte_size": size}))
        place = {"shared_memory_region": name, "shared_memory_byte_size": size}
        call = _json(target.model, {"name": "x", "datatype": "FP32", "shape": [1, size // 4], "parameters": place})
        target.wait_for_answers(call.encode(), 24)
    finally:
        target.post(wire.Call(f"{path}/unregister", b"", {}))
        shared_memory.destroy_shared_memory_region(region)


def _divide_by_minus_one(target: Target) -> None:
    target.post(_integers(target.model, -(2**31), -1))
    # A request that succeeds, so that the crashes do not count as a loop.
    target.post(_integers(target.model, 6, 3))


def _turn_slow(target: Target) -> None:
    for _ in range(50):
        target.post(_integers(target.model, 2, 2))
    target.post(_integers(target.model, 2500, 2500))


def _stall_stream(target: Target) -> None:
    body = json.dumps({"x": [0]}).encode()
    call = wire.Call(f"/v2/models/{target.model}/generate_stream", body, {"Content-Type": "application/json"})
    with target.unread(call.encode(), 1):
        time.sleep(_LINGER)


def _hang_and_leave(target: Target) -> None:
    for values in (np.zeros, np.ones):
        target.post(wire.json_call(target.model, {"x": values((1, 1), np.float32)}), _LINGER)


def _stay_idle(target: Target) -> None:
    with target.unread(b"", 900):
        time.sleep(_LINGER)


_SLOW = ("bad_slow", _python())
NEIGHBOURS = {
    "inputs": Neighbour("40,000 inputs in JSON", *_SLOW, lambda target: target.post(_many_inputs(target.model))),
    "empty": Neighbour("10 million empty inputs over gRPC", *_SLOW, _send_empty_inputs),
    "strings": Neighbour(
        "12 million strings in JSON", "bad_text", _python("STRING"), lambda to: to.post(_many_strings(to.model))
    ),
    "integers": Neighbour(
        "60 MiB of `int64_contents`", "bad_integers", _python("INT64"), lambda to: to.call(_many_integers(to.model))
    ),
    "unread": Neighbour("200 answers of 12 MiB, left unread", "bad_large", _python(), _leave_answers_unread),
    "flood": Neighbour("20,000 open requests to a slow model", *_SLOW, _flood),
    "pipelined": Neighbour("50,000 pipelined requests", *_SLOW, _pipeline),
    "messages": Neighbour("60,000 empty messages on one stream", *_SLOW, _send_empty_messages),
    "shm": Neighbour("24 inputs of 8 MiB in shared memory", *_SLOW, _send_shared_memory),
    "idle": Neighbour("900 idle connections", *_SLOW, _stay_idle),
    "stream": Neighbour(
        "A stream that is not read",
        "bad_stream",
        _python(rest="model_transaction_policy { decoupled: true }\n"),
        _stall_stream,
    ),
    "crash": Neighbour("An ONNX `Div` that raises SIGFPE", "bad_dividing", _DIVIDING, _divide_by_minus_one),
    "values": Neighbour("A quick ONNX model that a value makes slow", "bad_squaring", _SQUARING, _turn_slow),
    "hang": Neighbour("A model that hangs, holding the GIL", "bad_hanging", _python(), _hang_and_leave),
    "raising": Neighbour(
        "Batches of 64 on a model that always raises",
        "bad_raising",
        _python(rest="max_batch_size: 64\ndynamic_batching { max_queue_delay_microseconds: 50000 }\n"),
        lambda target: target.wait_for_answers(wire.json_call(target.model, _ONE_FLOAT).encode(), 64),
    ),
}


def make_trouble(name: str, http_port: int, grpc_port: int) -> None:
    """One bout by the neighbour of that name."""
    NEIGHBOURS[name].bout(Target(http_port, grpc_port, NEIGHBOURS[name].model))
