"""Request bodies, and an HTTP client lean enough to leave little of itself in a timing."""

import enum
import json
import random
import re
import secrets
import socket
import struct
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.method import BenchmarkError

Tensors = Mapping[str, NDArray[Any]]

DATATYPES = {"float32": "FP32", "int64": "INT64", "object": "BYTES"}
# Batching changes the order of a runtime's sums, so the last digits may differ.
TOLERANCE = 1e-4
GRPC = "application/grpc"
GRPC_STREAM_PATH = "/inference.GRPCInferenceService/ModelStreamInfer"
_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)
_JSON_LENGTH = re.compile(rb"\ninference-header-content-length: *(\d+)", re.IGNORECASE)


class Protocol(enum.Enum):
    """Numbered as in generator.c."""

    HTTP = 0
    GRPC = 1
    GRPC_STREAM = 2


@dataclass(frozen=True)
class Call:
    """The template of a POST request."""

    path: str
    body: bytes
    headers: Mapping[str, str]
    """Each time that it is sent, $u becomes a new UUID, $t a trace's and a span's id, $a an IPv4 address, and $d a
    gRPC timeout."""
    id: str = ""
    """The request id in `body`, which is replaced each time by another of the same length."""

    @property
    def protocol(self) -> Protocol:
        if self.headers.get("Content-Type") != GRPC:
            return Protocol.HTTP
        return Protocol.GRPC_STREAM if self.path == GRPC_STREAM_PATH else Protocol.GRPC

    def head(self) -> str:
        if self.protocol is Protocol.HTTP:
            headers = {"Host": "127.0.0.1", "Content-Length": str(len(self.body)), **self.headers}
            lines = [f"POST {self.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
            return "\r\n".join(lines)
        headers = {":method": "POST", ":scheme": "http", ":path": self.path, ":authority": "127.0.0.1", **self.headers}
        return "".join(f"{name.lower()}: {value}\n" for name, value in headers.items())

    def encode(self) -> bytes:
        """One HTTP request with values of its own, for a client that is not the load generator."""
        head = self.head().replace("$u", str(uuid.uuid4()))
        head = head.replace("$t", f"{secrets.token_hex(16)}-{secrets.token_hex(8)}")
        head = head.replace("$a", "10.{}.{}.{}".format(*random.randbytes(3)))
        return head.encode() + self.body.replace(self.id.encode(), secrets.token_hex(32)[: len(self.id)].encode(), 1)


def describe(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}


def json_post(path: str, document: Mapping[str, Any], id: str = "") -> Call:
    return Call(path, _document(document, id), {"Content-Type": "application/json"}, id)


def _document(document: Mapping[str, Any], id: str) -> bytes:
    return json.dumps({"id": id, **document} if id else document).encode()


def json_call(model: str, inputs: Tensors, id: str = "") -> Call:
    entries = [{**describe(name, array), "data": array.ravel().tolist()} for name, array in inputs.items()]
    return json_post(f"/v2/models/{model}/infer", {"inputs": entries}, id)


def binary_call(model: str, inputs: Tensors, id: str = "") -> Call:
    raw = {name: to_raw(array) for name, array in inputs.items()}
    entries = [{**describe(name, inputs[name]), "parameters": {"binary_data_size": len(raw[name])}} for name in raw]
    head = _document({"inputs": entries, "parameters": {"binary_data_output": True}}, id)
    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(head))}
    return Call(f"/v2/models/{model}/infer", b"".join([head, *raw.values()]), headers, id)


def to_raw(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    texts = [text.encode() for text in array.ravel()]
    return b"".join(struct.pack("<I", len(text)) + text for text in texts)


def from_raw(data: bytes, datatype: str, shape: list[int], offset: int = 0) -> NDArray[Any]:
    return np.frombuffer(data, _DTYPES[datatype], int(np.prod(shape)), offset).reshape(shape)


class Reply(NamedTuple):
    status: int
    head: bytes
    body: bytes

    @classmethod
    def of(cls, message: bytes) -> "Reply":
        head, _, body = message.partition(b"\r\n\r\n")
        return cls(int(head[9:12]), head, body)

    def checked(self) -> "Reply":
        if self.status != 200:
            raise BenchmarkError(f"the server answered {self.status}: {self.body[:500].decode(errors='replace')}")
        return self

    def tensors(self) -> Tensors:
        binary = _JSON_LENGTH.search(self.checked().head)
        offset = int(binary[1]) if binary else len(self.body)
        outputs = {}
        for entry in json.loads(self.body[:offset])["outputs"]:
            if "data" in entry:
                outputs[entry["name"]] = np.reshape(entry["data"], entry["shape"])
            else:
                outputs[entry["name"]] = from_raw(self.body, entry["datatype"], entry["shape"], offset)
                offset += entry["parameters"]["binary_data_size"]
        return outputs


class Connection:
    """One blocking keep-alive connection to a loopback port."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def exchange(self, message: bytes) -> Reply:
        self.socket.sendall(message)
        return self.receive()

    def receive(self) -> Reply:
        data = self._more()
        while b"\r\n\r\n" not in data:
            data += self._more()
        head, _, body = data.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if length is None:
            raise BenchmarkError(f"the server's answer has no Content-Length: {head!r}")
        while len(body) < int(length[1]):
            body += self._more()
        return Reply(int(head[9:12]), head, body)

    def _more(self) -> bytes:
        if data := self.socket.recv(65536):
            return data
        raise ConnectionError("the server closed the connection")


def check_answer(answer: Tensors, expected: Tensors, who: str, tolerance: float = TOLERANCE) -> None:
    if answer.keys() != expected.keys():
        raise BenchmarkError(f"{who} answered with {sorted(answer)}, not {sorted(expected)}")
    for name, array in expected.items():
        if answer[name].shape != array.shape or not np.allclose(answer[name], array, rtol=tolerance, atol=tolerance):
            raise BenchmarkError(f"{who} gave a wrong '{name}':\n{answer[name]}\ninstead of\n{array}")
