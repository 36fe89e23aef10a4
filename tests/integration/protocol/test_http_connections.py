"""HTTP/1.1 itself, through a plain socket."""

import json
import random

import numpy as np
import pytest
from support.protocol_models import Wire, post_bytes, tensor
from support.triton import wait_until

INFER = "/v2/models/int32/infer"
METADATA = b"GET /v2/models/int32 HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def wire(http_server):
    with Wire(http_server.http) as connection:
        yield connection


def body(*values):
    return json.dumps({"inputs": [tensor(list(values), "INT32")]}).encode()


def chunked(content, size):
    chunks = [content[start : start + size] for start in range(0, len(content), size)]
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    return (
        head + b"".join(b"%x;note=1\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\nTrailer: x\r\n\r\n"
    )


def binary(value):
    head = json.dumps({"inputs": [tensor(None, "INT32", [1, 9000], parameters={"binary_data_size": 36000})]}).encode()
    raw = np.full(9000, value, np.int32).tobytes()
    return post_bytes(INFER, head + raw, f"Inference-Header-Content-Length: {len(head)}")


def first_value(response):
    assert response.status == 200, response.content
    return json.loads(response.content)["outputs"][0]["data"][0]


@pytest.mark.parametrize("seed", range(6))
def test_pipelined_requests_are_answered_in_order_however_they_are_cut(wire, seed):
    rng = random.Random(seed)
    forms = {
        "plain": lambda n: post_bytes(INFER, body(n)),
        "chunked": lambda n: chunked(body(n) + b"\r\n\r\n", rng.choice([1, 7, 500])),
        "binary": binary,
        "faulty": lambda n: post_bytes(INFER, b"{"),
        "refused": lambda n: post_bytes(INFER, body(n), "Origin: http://elsewhere.example"),
        "metadata": lambda n: METADATA,
    }
    kinds = rng.choices(list(forms), k=30)
    stream = b"".join(forms[kind](n) for n, kind in enumerate(kinds))
    position = 0
    while position < len(stream):
        wire.send(stream[position : (position := position + rng.choice([1, 2, 3, 50, 700, 9000]))])
    for n, kind in enumerate(kinds):
        response = wire.reply()
        if kind in ("faulty", "refused"):
            assert response.status == (400 if kind == "faulty" else 403)
        elif kind == "metadata":
            assert json.loads(response.content)["name"] == "int32"
        else:
            assert first_value(response) == n


def test_a_client_that_asks_first_is_told_to_continue(wire):
    request = post_bytes(INFER, body(5), "Expect: 100-continue")
    wire.send(request[: -len(body(5))])
    assert wire.readline() + wire.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.send(body(5))
    assert first_value(wire.reply()) == 5


def test_an_offer_to_upgrade_is_ignored(wire):
    for path in (INFER, "/v2/repository/index"):
        wire.send(
            post_bytes(path, body(5), "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA")
        )
        assert wire.reply().status == 200


@pytest.mark.parametrize("request_", [post_bytes(INFER, body(5)), METADATA], ids=["short cut", "FastAPI"])
@pytest.mark.parametrize("change", [(b"HTTP/1.1", b"HTTP/1.0"), (b"Host:", b"Connection: close\r\nHost:")])
def test_a_client_that_asks_gets_its_connection_closed(wire, request_, change):
    wire.send(request_.replace(*change))
    assert wire.reply().status == 200
    assert wire.read() == b""


def test_an_old_client_gets_a_stream_without_chunks_or_an_interim_reply(wire):
    request = post_bytes("/v2/models/int32/generate_stream", {"x": [7, 8]}, "Expect: 100-continue")
    head, _, content = request.replace(b"HTTP/1.1", b"HTTP/1.0").partition(b"\r\n\r\n")
    # The reply to the first request shows that the server has read the head without its content.
    wire.send(METADATA + head + b"\r\n\r\n")
    assert wire.reply().status == 200
    wire.send(content)
    head, _, events = wire.read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and b"transfer-encoding" not in head.lower()
    assert events == b'data: {"model_name":"int32","model_version":"1","y":[7,8]}\n\n'


def test_a_reply_to_head_has_no_body(wire):
    wire.send(b"HEAD /v2 HTTP/1.1\r\n\r\nHEAD /v2 HTTP/1.1\r\nOrigin: null\r\n\r\n" + METADATA)
    assert [wire.reply(method).status for method in ("HEAD", "HEAD", "GET")] == [405, 403, 200]


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "gRPC has a port of its own"),
        (b"\x16\x03\x01\x02\x00", 400, "does not speak TLS"),
        (b"GET /v2 HTTP/1.1\nHost: x\n\n", 400, "CRLF"),
        (b"GET /v2 HTTP/1.1\r\nX: " + b"x" * 70000, 431, "longer than"),
        (post_bytes(INFER, b"", "Transfer-Encoding: chunked"), 400, "not valid HTTP"),
        (post_bytes(INFER, b"", "Content-Length: 7"), 400, "not valid HTTP"),
        (chunked(b"{}", 9).replace(b"2;", b"z;"), 400, "chunks are not valid"),
        (chunked(b" " * 8_100_000, 65536), 400, "--http-max-input-size"),
        (f"POST {INFER} HTTP/1.1\r\nContent-Length: {10**15}\r\n\r\n".encode(), 400, "--http-max-input-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_http_is_told_so_and_closed(wire, request_, status, words):
    wire.send(request_)
    response = wire.reply()
    assert response.status == status and words in json.loads(response.content)["error"]
    assert wire.read() == b""


@pytest.mark.parametrize("route", ["infer", "generate", "generate_stream"])
def test_hanging_up_cancels_the_request(http_server, tmp_path, route):
    with Wire(http_server.http) as wire:
        wire.send(
            post_bytes(
                f"/v2/models/probe/{route}",
                {"parameters": {"gate": str(tmp_path / "gate")}} | ({"inputs": []} if route == "infer" else {}),
            )
        )
        wait_until((tmp_path / "gate.entered").exists)
    wait_until((tmp_path / "gate.cancelled").exists)


def test_a_length_may_have_any_number_of_leading_zeros(wire):
    wire.send(post_bytes(INFER, body(5)).replace(b"Length: ", b"Length: " + b"0" * 5000))
    assert first_value(wire.reply()) == 5


def test_a_header_that_cannot_be_forwarded_fails_only_inference(web):
    # Browsers send this one by themselves.
    headers = {"Priority": "u=0"}
    assert web.get("/docs", headers=headers).status_code == 200
    assert web.post("/v2/repository/index", headers=headers).status_code == 200
    assert "cannot be forwarded" in web.post("/v2/models/probe/generate", json={}, headers=headers).json()["error"]


@pytest.mark.parametrize(
    ("path", "form"),
    [
        (INFER, b'{"inputs": [{"name": "x", "datatype": "INT32", "shape": [1, 1], "data": [%b]}]}'),
        (INFER, b'{"inputs": [], "parameters": {"priority": %b}}'),
        ("/v2/models/int32/generate", b'{"x": %b}'),
        ("/v2/models/int32/generate", b'{"id": %b}'),
        ("/v2/logging", b'{"log_info": %b}'),
        ("/v2/repository/models/int32/unload", b'{"parameters": {"unload_dependents": %b}}'),
    ],
)
def test_nesting_near_the_interpreters_own_limit_is_a_clients_mistake(wire, path, form):
    for depth in range(940, 1030):
        wire.send(post_bytes(path, form % (b'{"a":' * depth + b"1" + b"}" * depth)))
        response = wire.reply()
        assert response.status == 400, (depth, response.content)
