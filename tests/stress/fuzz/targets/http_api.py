"""One request to the HTTP port of a real engine: its head, an empty line, and its body, whose length is added here."""

import base64
import gzip
import json

from stress.fuzz.mutations import change_json, change_tokens
from stress.fuzz.served import ECHOED, Served
from stress.fuzz.sockets import Socket, replies
from stress.fuzz.tensors import raw_of, sample

from despina.frontends.endpoints import all_endpoints
from despina.frontends.http.api_port import ApiPort
from despina.plugins.ports import PortContext
from despina.server.options import Options

SERVED = Served()


async def _port():
    given = {
        "http_max_input_size": 1 << 20,
        "http_header_forward_pattern": "^x-|^priority",
        "cors_origin": "http://page",
    }
    context = PortContext(SERVED.admission, endpoints=all_endpoints(SERVED.plugins))
    return ApiPort(context, Options(given, SERVED.plugins), SERVED.plugins)


PORT = SERVED.loop.run_until_complete(_port())
HEADERS = [
    *("Origin: http://page", "Origin: http://[", "Host: [", "Access-Control-Request-Method: POST", "X-A: \xff"),
    *("Accept-Encoding: gzip;q=nan, deflate", "Content-Encoding: deflate", "Inference-Header-Content-Length: 0"),
    *(f"traceparent: 00-{'1' * 32}-{'2' * 16}-01", "Range: bytes=0-1", "Authorization: Bearer \xe9", "Priority: u=1"),
]
TOKENS = [
    *(f"\r\n{line}".encode("latin-1") for line in HEADERS),
    *b"GET POST OPTIONS PUT CONNECT / %2F %00 %ff %ed%a0%80 ?a # * .. http://a: versions/1/ versions/0/".split(),
    *b"adder chain lookup sequence classifier fp32 bytes stats config ready generate generate_stream infer".split(),
    *b"predict :predict ?top= ?outputs= &sequence_id= ?parameters.a=".split(),
    b"9" * 30,
]
PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)
FORM = b'--b\r\nContent-Disposition: form-data; name="x"; filename="a"\r\n\r\nab\r\n--b--\r\n'


def post(path, body, *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode() + body


def infer(model, datatype, shape, data, name="x", **more):
    inputs = [{"name": name, "datatype": datatype, "shape": shape, "data": data}]
    return post(f"/v2/models/{model}/infer", {"inputs": inputs, **more})


def seeds():
    for datatype in ECHOED:
        name, values = datatype.lower(), sample(datatype)
        yield infer(name, datatype, [2, 2], values, outputs=[{"name": "y", "parameters": {"classification": 0}}])
        yield post(f"/v2/models/{name}/generate", {"x": values, "id": "a", "parameters": {"k": 1}})
        yield post(f"/v2/models/{name}/infer", raw_of(datatype, values), "Inference-Header-Content-Length: 0")
        yield post(f"/v2/models/{name}/predict?timing=true", [{"x": values}] * 5, "Content-Type: application/json")
        yield post(f"/v1/models/{name}:predict", {"inputs": {"x": [values]}})
    yield post("/v2/models/sequence/predict?sequence_id=2&sequence_start=true&sequence_end=true", [1, 2])
    yield post("/v2/models/classifier/predict?top=2&pixels=0..1", PICTURE, "Content-Type: image/png")
    yield post("/v2/models/bytes/predict?files=y", FORM, "Content-Type: multipart/form-data; boundary=b")
    yield post("/v2/models/bytes/predict", {"x": ["data:;base64,YQ==", {"b64": "YQ=="}]})
    yield post("/v2/models/adder/predict", b"x=1", "Content-Type: application/x-www-form-urlencoded")
    yield infer("lookup", "INT64", [1, 1], [3], parameters={"priority": 2, "timeout": 10**7})
    yield infer("chain", "FP32", [1, 1], [3], id="a")
    yield infer("sequence", "FP32", [1, 1], [3], parameters={"sequence_id": 1, "sequence_start": True})
    top = [{"name": "scores", "parameters": {"classification": 2}}]
    yield infer("classifier", "FP32", [4, 2, 2], [1] * 16, "image", outputs=top)
    yield post(
        "/v2/models/adder/versions/2/generate_stream", gzip.compress(b'{"x":1}', mtime=0), "Content-Encoding: gzip"
    )
    yield post("/v2/models/adder/trace/setting", {"trace_rate": "5", "trace_level": ["OFF"]})
    yield post("/v2/logging", {"log_verbose_level": 0, "log_format": "default"})
    yield post("/v2/repository/index", {"ready": True})
    yield post("/v1/chat/completions", {"model": "bytes", "messages": [{"role": "user", "content": "a"}]})
    for path in ("/v2/models/adder/versions/2/stats", "/v2/health/ready", "/ui/main.js", "/v1/models/a:b", "/docs"):
        yield f"GET {path} HTTP/1.1\r\nHost: localhost\r\nOrigin: http://page\r\n\r\n".encode()


def mutate(data, chance):
    head, gap, body = data.partition(b"\r\n\r\n")
    if body and chance.random() < 0.7:
        return head + gap + (change_json(body, chance) or body[:-1])
    return (change_tokens(head, chance, TOKENS) or head) + gap + body


async def exchange(data):
    socket = Socket(PORT)
    socket.feed(data)
    connection = socket.connection
    await SERVED.until(lambda: connection.head is None or connection._body is not None)
    socket.hang_up()
    return socket.written


def check(data):
    head, _, body = data.partition(b"\r\n\r\n")
    length = b"\r\nContent-Length: %d\r\n\r\n" % len(body)
    written = SERVED.run(exchange(head + length + body))
    if b"HEAD" in data:
        assert b"HTTP/1.1 500" not in written
        return "HEAD"
    answers = replies(written)
    for status, text in answers:
        assert status != 500, text
    return "no reply" if not answers else "accepted" if answers[0][0] == 200 else "refused"
