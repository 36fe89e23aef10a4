"""What an HTTP request's body may hold: JSON, binary tensors, raw bytes, and the generate form."""

import gzip
import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.protocol_models import tensor

SPLIT = "Inference-Header-Content-Length"


def infer(web, model, *inputs, **more):
    return web.post(f"/v2/models/{model}/infer", content=json.dumps({"inputs": inputs, **more}))


def data_of(response):
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]["data"]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_the_response_is_tritons(web):
    response = infer(web, "fp32", tensor([0.1, 2]), id="a")
    assert response.headers["content-type"] == "application/json"
    assert response.text == (
        '{"id":"a","model_name":"fp32","model_version":"1",'
        '"outputs":[{"name":"y","datatype":"FP32","shape":[1,2],"data":[0.10000000149011612,2.0]}]}'
    )


def test_nested_bytes_equal_flat_ones(web):
    nested, flat = (
        infer(web, "bytes", tensor(data, "BYTES", [2, 1])) for data in ([["a"], ["null é"]], ["a", "null é"])
    )
    assert data_of(nested) == data_of(flat) == ["a", "null é"]


@pytest.mark.parametrize("datatype", ["FP16", "BF16"])
def test_half_precision_works_in_json(web, datatype):
    assert data_of(infer(web, datatype.lower(), tensor([1.5, -2], datatype))) == [1.5, -2.0]


@pytest.mark.parametrize("copies", [1, 100_000])
def test_nan_and_infinities_are_bare_tokens_both_ways(web, copies):
    response = infer(web, "fp32", tensor([math.nan, math.inf, -math.inf, 1] * copies))
    assert '"data":[' + ",".join(["NaN,Infinity,-Infinity,1.0"] * copies) + "]" in response.text


@pytest.mark.parametrize("value", [257, -1, 1.5, True, "1", None])
@pytest.mark.parametrize("padding", [0, 400_000])
def test_a_value_that_does_not_fit_is_refused(web, value, padding):
    message = error_of(infer(web, "uint8", tensor([1] * padding + [value], "UINT8")))
    assert "input 'x'" in message and "UINT8" in message and "'uint8'" in message


@pytest.mark.parametrize("size", [2, 5, -1, 2**62])
def test_a_wrong_declared_size_is_refused(web, size):
    assert "input 'x'" in error_of(infer(web, "fp32", tensor([1, 2, 3], shape=[1, size])))


def test_a_bad_request_does_not_harm_its_batch(web):
    def ask(case):
        return infer(web, "lookup", tensor([case[0]], "INT64", [1, case[1]]))

    # The model waits for four rows. One of them fails inside it, and one more never gets there.
    with ThreadPoolExecutor(5) as pool:
        first, malformed, failing, second, third = pool.map(ask, [(1, 1), (1, 2), (99, 1), (2, 1), (3, 1)])
    assert [data_of(first), data_of(second), data_of(third)] == [[2], [4], [6]]
    assert "input 'x'" in error_of(malformed) and "model 'lookup'" in error_of(failing)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "failed to parse the request JSON buffer"),
        (b"[]", "Expected `object`"),
        (b"{}", "missing required field `inputs`"),
        (b"\xff\xfe\xfd", "not valid Unicode"),
        (b'{"id":"\\ud800","inputs":[]}', "not valid Unicode"),
        (b'{"inputs":[],"x":' + b"[" * 100_000, "nested more than 100 deep"),
        (json.dumps({"inputs": [tensor(json.loads("[" * 102 + "1" + "]" * 102))]}).encode(), "nested more than 100"),
        ({"inputs": [tensor([1], "TYPE_FP32")]}, "did you mean 'FP32'"),
        ({"inputs": [tensor([1], shape=[1] * 33)]}, "33 dimensions"),
        ({"inputs": [tensor([1], shape=["1"])]}, "$.inputs[0].shape[0]"),
        ({"inputs": [tensor([1e39])]}, "cannot hold so large a number"),
        ({"inputs": [tensor([1]), tensor([1])]}, "input 'x' already exists"),
        ({"inputs": [tensor(1, shape=[1])]}, "must be a list"),
        ({"inputs": [tensor(None, shape=[1])]}, "Input must set only one"),
        ({"inputs": [tensor([1], parameters={"binary_data_size": 4})]}, "Input must set only one"),
        ({"inputs": [tensor([1])], "outputs": [{"name": "Y"}]}, "did you mean 'y'"),
        ({"inputs": [tensor([1])], "parameters": {"priority": -1}}, "Unable to parse 'priority'"),
        ({"inputs": [tensor([1])], "parameters": {"triton_x": 1}}, "are reserved"),
        ({"inputs": [tensor([1])], "parameters": {"a": {}}}, "parameter 'a' has invalid type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_body_says_what_is_wrong(web, body, words):
    content = body if isinstance(body, bytes) else json.dumps(body)
    assert words in error_of(web.post("/v2/models/fp32/infer", content=content))
    assert error_of(web.post("/v2/models/missing/infer", content=content), 404).startswith("Request for unknown model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(web, encoding):
    body = json.dumps({"inputs": [tensor(["é"], "BYTES")]}, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    assert data_of(web.post("/v2/models/bytes/infer", content=body.encode(encoding))) == ["é"]


def test_json_and_binary_tensors_mix(web):
    binary = tensor(None, shape=[1, 4], name="b", parameters={"binary_data_size": 16})
    outputs = [{"name": "sum"}, {"name": "difference", "parameters": {"binary_data": False}}]
    request = {
        "inputs": [tensor([5] * 4, name="a"), binary],
        "outputs": outputs,
        "parameters": {"binary_data_output": True},
    }
    head, raw = json.dumps(request).encode(), np.float32([1, 2, 3, 4]).tobytes()

    def send(tail):
        return web.post("/v2/models/add_sub/infer", content=head + tail, headers={SPLIT: str(len(head))})

    response = send(raw)
    split = int(response.headers[SPLIT])
    total, difference = json.loads(response.content[:split])["outputs"]
    assert (total["parameters"], difference["data"]) == ({"binary_data_size": 16}, [4, 3, 2, 1])
    assert np.frombuffer(response.content[split:], np.float32).tolist() == [6, 7, 8, 9]
    assert "15 bytes follow the JSON" in error_of(send(raw[:-1]))
    assert "unexpected additional input data" in error_of(send(raw + b"!"))


def test_a_raw_body_is_the_only_input(web):
    raw = np.arange(5, dtype=np.int16).tobytes()
    response = web.post("/v2/models/int16/infer", content=raw, headers={SPLIT: "0"})
    split = int(response.headers[SPLIT])
    assert (json.loads(response.content[:split])["outputs"][0]["shape"], response.content[split:]) == ([1, 5], raw)
    assert "needs 8 bytes, got 9" in error_of(web.post("/v2/models/int16/infer", content=raw[1:], headers={SPLIT: "0"}))
    assert "only have 1 input" in error_of(web.post("/v2/models/add_sub/infer"))


def test_bytes_that_json_cannot_carry_are_not_mangled(web):
    head = json.dumps({"inputs": [tensor(None, "BYTES", [1, 1], parameters={"binary_data_size": 5})]}).encode()
    response = web.post("/v2/models/bytes/infer", content=head + b"\1\0\0\0\xff", headers={SPLIT: str(len(head))})
    assert "ask for binary_data" in error_of(response)


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [("gzip, deflate", "gzip"), ("gzip;q=0.2, deflate;q=0.9", "deflate"), ("br", None), ("gzip;q=0", None)],
)
def test_the_response_coding_follows_the_weights(web, accepted, chosen):
    web.headers["Accept-Encoding"] = accepted
    response = infer(web, "int32", tensor([7] * 2000, "INT32"))
    assert (response.headers.get("content-encoding"), data_of(response)) == (chosen, [7] * 2000)


def test_sizes_are_bounded_before_and_after_decompression(web):
    def send(body, coding):
        return web.post("/v2/models/fp32/infer", content=body, headers={"Content-Encoding": coding})

    good = json.dumps({"inputs": [tensor([1])]}).encode()
    assert data_of(send(gzip.compress(good[:9]) + gzip.compress(good[9:]), "gzip")) == [1]
    assert "--http-max-input-size" in error_of(send(b" " * 8_000_001, "identity"))
    assert "--http-max-input-size" in error_of(send(zlib.compress(b" " * 8_000_001), "deflate"))
    assert "cut short" in error_of(send(gzip.compress(good)[:-9], "gzip"))
    assert "Unsupported compression type" in error_of(send(good, "br"), 501)


def test_generate_takes_and_gives_flat_objects(web):
    answer = web.post("/v2/models/add_sub/versions/1/generate", json={"id": "g", "a": [3] * 8, "b": [1] * 8}).json()
    assert answer == {"id": "g", "model_name": "add_sub", "model_version": "1", "sum": [4] * 8, "difference": [2] * 8}
    body = {"x": 1, "timeout": 0.5, "parameters": {"stop": ["a", "b"]}}
    assert json.loads(web.post("/v2/models/probe/generate", json=body).json()["seen"]) == {
        "timeout": 0.5,
        "stop": ["a", "b"],
    }
    assert "3 values do not fill [-1,4]" in error_of(web.post("/v2/models/add_sub/generate", json={"a": [1] * 3}))
    assert error_of(web.post("/v2/models/probe/generate", json={"fail": "INTERNAL"}), 500) == "as asked"


def test_generate_needs_exactly_one_response(web):
    none, one, two = (web.post("/v2/models/count/generate", json={"count": count}) for count in range(3))
    assert one.json()["number"] == 0
    assert "sent none" in error_of(none) and "generate_stream" in error_of(two)


def test_generate_stream_sends_an_event_for_each_response(web):
    response = web.post("/v2/models/count/generate_stream", json={"count": 300})
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    *events, rest = response.text.split("\n\n")
    assert ([json.loads(event.removeprefix("data: "))["number"] for event in events], rest) == (list(range(300)), "")
    assert "missing required input" in error_of(web.post("/v2/models/count/generate_stream", json={}))
    failed = web.post("/v2/models/probe/generate_stream", json={"fail": "INTERNAL"})
    assert (failed.status_code, failed.text) == (500, 'data: {"error":"as asked"}\n\n')


def test_unknown_routes_and_methods(web):
    assert error_of(web.get("/v2/models/fp32/"), 404) == "Not Found"
    assert error_of(web.post("/v2/models/fp32/versions/one/infer"), 404) == "Not Found"
    assert error_of(web.get("/v2/models/fp32/infer"), 405) == "Method Not Allowed"
    assert web.put("/v2/logging").headers["Allow"] == "GET, POST"
    assert "version 7 is not found" in error_of(web.get("/v2/models/fp32/versions/7"), 404)
    assert "not available" in error_of(web.get("/v2/models/missing/stats"))


def test_the_docs_describe_every_route_and_load_nothing(web):
    page, paths = web.get("/docs").text, web.get("/openapi.json").json()["paths"]
    assert "/v2/models/{model}/versions/{version}/infer" in paths
    assert all(f"<code>{path}</code>" in page for path in paths)
    assert "src=" not in page and "://" not in page
