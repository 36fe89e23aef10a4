"""Requests that either server can be asked. Each gives an answer as plain data, with its `status`."""

import contextlib
import functools
import http.client
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
HEADER_SIZE = "Inference-Header-Content-Length"
TIMEOUT = 60

_OPENING = re.compile(r"(?:\[request id: .*?\] |in ensemble '.*?', )*(?:\W*\w+){0,3}")


def _opening(text):
    # Of inputs whose batch sizes disagree, Triton names whichever its hash table gives.
    return _OPENING.match(re.sub(r"input '\w+' batch size", "input batch size", text))[0]


class Message(str):
    """An error's text. Two are equal if their prefixes and their first three words are; Despina's help follows."""

    def __eq__(self, other):
        return isinstance(other, str) and _opening(self) == _opening(other)

    def __ne__(self, other):
        return not self == other


class Real(float):
    """A JSON number with a fraction. 1.0 is not 1, -0.0 is not 0.0, and NaN is NaN."""

    def __eq__(self, other):
        return isinstance(other, float) and repr(self) == repr(other)

    def __ne__(self, other):
        return not self == other


@dataclass
class Http:
    """A `body` that is not bytes is sent as JSON, or in chunks if it is a tuple."""

    method: str
    path: str
    body: Any = None
    headers: dict = field(default_factory=dict)
    port: str = "http"

    def __call__(self, server):
        body = self.body if isinstance(self.body, (bytes, tuple, type(None))) else json.dumps(self.body).encode()
        connection = http.client.HTTPConnection(getattr(server, self.port), timeout=TIMEOUT)
        with contextlib.closing(connection):
            connection.request(self.method, self.path, body, self.headers)
            return _read(connection.getresponse())


def get(path):
    return Http("GET", path)


def post(path, body=b"", headers=None):
    return Http("POST", path, body, headers or {})


def infer(model, *inputs, binary=None, headers=None, **members):
    """`binary` is what follows the JSON."""
    path, body = f"/v2/models/{model}/infer", {"inputs": list(inputs), **members}
    if binary is None:
        return post(path, body, headers)
    text = json.dumps(body).encode()
    return post(path, text + binary, {HEADER_SIZE: str(len(text)), **(headers or {})})


def tensor(name, datatype, shape, data=None, **parameters):
    members = {"name": name, "datatype": datatype, "shape": shape, "data": data, "parameters": parameters or None}
    return {key: value for key, value in members.items() if value is not None}


def output(name, **parameters):
    return {"name": name, "parameters": parameters} if parameters else {"name": name}


def _read(response):
    """Each header is a key of its own, in lower case. A length is checked by being used."""
    answer = {"status": response.status} | {name.lower(): value for name, value in response.getheaders()}
    body = response.read()
    answer.pop("content-length", None)
    if coding := answer.get("content-encoding"):
        body = zlib.decompress(body, {"gzip": 31, "deflate": 15}[coding])
    if size := int(answer.pop(HEADER_SIZE.lower(), 0)):
        body, answer["binary"] = body[:size], body[size:]
    answer.setdefault("content-type", None)
    if body.startswith(b"data: "):
        *events, rest = body.split(b"\n\n")
        answer["events"] = [_parse(event.removeprefix(b"data: ")) for event in events] + [rest] * bool(rest)
    elif isinstance(document := _parse(body), dict) and list(document) == ["error"]:
        answer |= document
    else:
        answer["body"] = document
    return answer


def _parse(text):
    try:
        document = json.loads(text.decode(), parse_float=Real, parse_constant=Real)
    except ValueError:
        return text
    if isinstance(document, dict) and isinstance(document.get("error"), str):
        document["error"] = Message(document["error"])
    return document


@functools.cache
def channel(address):
    return grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)])


def _plain(message):
    return MessageToDict(message, preserving_proto_field_name=True)


def _failure(error):
    return {"status": error.code().name, "error": Message(error.details())}


class Call:
    """A gRPC call with one request, whose fields are the keywords."""

    def __init__(self, method, metadata=(), compression=None, **fields):
        self.method, self.fields = method, fields
        self._options = {"metadata": metadata, "compression": compression, "timeout": TIMEOUT}

    def __repr__(self):
        return f"{self.method}({self.fields})"

    def message(self):
        return getattr(service_pb2, f"{self.method}Request")(**self.fields).SerializeToString()

    def __call__(self, server):
        call = channel(server.grpc).unary_unary(f"/{SERVICE.full_name}/{self.method}")
        try:
            reply = call(self.message(), **self._options)
        except grpc.RpcError as error:
            return _failure(error)
        return {"status": "OK", "body": _plain(getattr(service_pb2, f"{self.method}Response").FromString(reply))}


@dataclass
class RawCall:
    path: str
    message: bytes = b""

    def __call__(self, server):
        try:
            return {"status": "OK", "body": channel(server.grpc).unary_unary(self.path)(self.message, timeout=TIMEOUT)}
        except grpc.RpcError as error:
            return _failure(error)


class Stream:
    """Sends `ModelInfer` calls down one stream, closes it, and reads to the end."""

    def __init__(self, *calls, **metadata):
        self._calls, self._metadata = calls, metadata

    def __repr__(self):
        return f"Stream({self._calls}, {self._metadata})"

    def __call__(self, server):
        method = channel(server.grpc).stream_stream(f"/{SERVICE.full_name}/ModelStreamInfer")
        messages = iter([call.message() for call in self._calls])
        events = []
        try:
            for reply in method(messages, metadata=list(self._metadata.items()), timeout=TIMEOUT):
                events.append(event := _plain(service_pb2.ModelStreamInferResponse.FromString(reply)))
                if "error_message" in event:
                    event["error_message"] = Message(event["error_message"])
        except grpc.RpcError as error:
            return _failure(error) | {"events": events}
        return {"status": "OK", "events": events}


def typed(parameters):
    """Plain values as gRPC parameters. A dict is one already."""
    kinds = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param", bytes: "bytes_param"}
    return {key: value if isinstance(value, dict) else {kinds[type(value)]: value} for key, value in parameters.items()}


def contents_field(datatype):
    if "INT" in datatype and not datatype.endswith("64"):
        return datatype.rstrip("0123456789").lower() + "_contents"
    return datatype.lower() + "_contents"


def infer_call(model, *inputs, raw=(), outputs=(), parameters=None, **fields):
    """`ModelInfer`, from the same descriptions of tensors that `infer` takes."""

    def converted(entry):
        entry = entry | {"parameters": typed(entry.get("parameters", {}))}
        if (data := entry.pop("data", None)) is not None:
            values = [value.encode() if isinstance(value, str) else value for value in data]
            entry["contents"] = {contents_field(entry["datatype"]): values}
        return entry

    return Call(
        "ModelInfer",
        model_name=model,
        inputs=[*map(converted, inputs)],
        outputs=[*map(converted, outputs)],
        raw_input_contents=list(raw),
        parameters=typed(parameters or {}),
        **fields,
    )


def flat(request):
    """The request, answering with a dict of paths such as `body.outputs.0.name`, so that one value can differ."""

    def leaves(value, path):
        if value and isinstance(value, (dict, list)):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(part, (*path, str(key)))
        else:
            yield ".".join(path), value

    return Asking(request, lambda server: dict(leaves(request(server), ())))


class Asking(NamedTuple):
    """A function of a server, with something to show in a report."""

    about: Any
    ask: Any

    def __call__(self, server):
        return self.ask(server)


def metric_lines(server):
    """The values on the metrics page as they are written, by the text before each."""
    page = Http("GET", "/metrics", port="metrics")(server)["body"].decode()
    return dict(line.rsplit(" ", 1) for line in page.splitlines() if line and not line.startswith("#"))
