"""Requests that are small to send and dear to decode. Each is refused or served, and a bystander does not notice."""

import contextlib
import gzip
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
from support.bystander import MIB, PENDING_BYTES, Bystander, serve_with_bystander
from support.onnx_models import identity, onnx_file
from support.protocol_models import Wire
from support.tools_models import python_model
from support.triton import wait_until
from tritonclient.grpc import service_pb2

from benchmarks.workloads import tensor
from despina.testing import write_model

SERVICE = "/inference.GRPCInferenceService/"
STRINGS = 'input { name: "x" data_type: TYPE_STRING dims: [-1] } output { name: "y" data_type: TYPE_STRING dims: [-1] }'
TEXTS = [b"text %d" % number for number in range(100_000)]
RAW_TEXTS = b"".join(struct.pack("<I", len(text)) + text for text in TEXTS)
WAIT_AT_GATE = """
    import pathlib
    gate = pathlib.Path({gate!r})
    gate.with_suffix(".entered").touch()
    while not gate.exists():
        time.sleep(0.005)
    return reply(y=np.ones(1, np.float32))
"""
STREAM = """
    sender = request.get_response_sender()
    for part in (x, x[:1], x[1:], x[:2]):
        sender.send(reply(y=part))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "open"


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    repository = tmp_path_factory.mktemp("models")
    write_model(
        repository,
        "numbers",
        "max_batch_size: 0\n" + tensor("input", "x", [-1]) + tensor("output", "y", [-1]),
        onnx_file(identity("FP32", [None])),
    )
    python_model(repository, "echo", STRINGS + " response_cache { enable: true }", "x", "return reply(y=x)")
    python_model(repository, "stream", STRINGS + " model_transaction_policy { decoupled: true }", "x", STREAM)
    config = 'input { name: "x" data_type: TYPE_INT64 dims: [-1] }' + tensor("output", "y", [1])
    python_model(repository, "gated", config, "x", WAIT_AT_GATE.format(gate=str(gate)))
    with serve_with_bystander(repository, f"--cache-config=local,size={64 * MIB}") as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def over_grpcio(tmp_path_factory):
    with serve_with_bystander(tmp_path_factory.mktemp("models"), "--grpc-transport=grpcio") as server:
        yield server


def post(server, path, body, headers=None):
    return httpx.post(f"http://{server.http}{path}", content=body, headers=headers, timeout=120, trust_env=False)


def call(server, method, *messages, compression=None):
    """The answers, as bytes."""
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)], compression) as channel:
        return list(channel.stream_stream(SERVICE + method)(iter(messages), timeout=120))


def listed(item, count):
    return b"[%b]" % ((item + b",") * count)[:-1]


def json_request(datatype, count, data):
    return b'{"inputs":[{"name":"x","datatype":"%b","shape":[%d],"data":%b}]}' % (datatype, count, data)


def field(number, value):
    """A protobuf field that has a length."""
    raw = service_pb2.ModelInferRequest(raw_input_contents=[value]).SerializeToString()
    return bytes([number << 3 | 2]) + raw[1:]


def zeros_in_contents(model, count):
    entry = service_pb2.ModelInferRequest.InferInputTensor(name="x", datatype="INT64", shape=[count])
    return field(1, model) + field(5, entry.SerializeToString() + field(5, field(3, bytes(count))))


def texts_request(model):
    inputs = [{"name": "x", "datatype": "BYTES", "shape": [len(TEXTS)]}]
    message = service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[RAW_TEXTS])
    return message.SerializeToString()


def test_forty_thousand_inputs_are_refused(server):
    inputs = [{"name": f"x{number}", "datatype": "FP32", "shape": [1], "data": [1]} for number in range(40_000)]
    with Bystander(server, memory=128 * MIB):
        reply = post(server, "/v2/models/numbers/infer", json.dumps({"inputs": inputs}))
    assert reply.status_code == 400 and "more than 16384 inputs" in reply.text


@pytest.mark.parametrize("compressed", [False, True])
def test_twelve_million_strings_are_refused(server, compressed):
    body = json_request(b"BYTES", 12_000_000, listed(b'"ab"', 12_000_000))
    body, headers = (gzip.compress(body, 1), {"Content-Encoding": "gzip"}) if compressed else (body, None)
    with Bystander(server, memory=PENDING_BYTES):
        reply = post(server, "/v2/models/echo/infer", body, headers)
    assert reply.status_code == 400 and "more than 4194304 JSON values" in reply.text


@pytest.mark.parametrize(
    "path",
    [
        "/v2/models/numbers/infer",
        "/v2/models/numbers/generate",
        "/v2/models/numbers/generate_stream",
        "/v2/models/numbers/predict",
        "/v1/models/numbers:predict",
        "/v1/chat/completions",
        "/v1/embeddings",
        "/v2/repository/index",
        "/v2/repository/models/numbers/load",
        "/v2/logging",
        "/v2/trace/setting",
        "/v2/systemsharedmemory/region/r/register",
    ],
)
def test_every_route_refuses_millions_of_objects(server, path):
    with Bystander(server, memory=128 * MIB):
        reply = post(server, path, b'{"inputs":%b}' % listed(b"{}", 5_000_000))
    assert reply.status_code == 400 and "JSON lists and objects" in reply.text


def test_a_form_of_millions_of_escapes_is_refused(server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    with Bystander(server, memory=128 * MIB):
        reply = post(server, "/v2/models/echo/predict", b"x=" + b"%41" * 5_000_000, form)
    assert reply.status_code == 400 and "% escapes" in reply.text


@pytest.mark.parametrize("transport", ["server", "over_grpcio"])
def test_every_grpc_method_refuses_millions_of_empty_fields(request, transport):
    server = request.getfixturevalue(transport)
    inputs, parameters = b"\x2a\x00" * 10_000_000, b"\x1a\x00" * 1_000_000
    unknown_field = b"\x78\x01"
    with Bystander(server, memory=PENDING_BYTES):
        for method, message in (
            ("ModelInfer", inputs),
            ("ModelInfer", unknown_field + inputs[:2_000_000]),
            ("RepositoryModelLoad", parameters),
            ("TraceSetting", b"\x0a\x00" * 1_000_000),
        ):
            with pytest.raises(grpc.RpcError) as refused:
                call(server, method, message, compression=grpc.Compression.Gzip)
            assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert "more than 1638" in refused.value.details()
        [answer] = call(server, "ModelStreamInfer", inputs)
    assert "more than 16384 inputs" in service_pb2.ModelStreamInferResponse.FromString(answer).error_message


def test_a_flood_of_short_messages_that_are_slow_to_decode(server):
    """Each is a hundred bytes on the wire, so one read brings them all."""
    message = b"\x32\x03\x0a\x01y" * 12_000
    with Bystander(server):
        answers = call(server, "ModelStreamInfer", *[message] * 150, compression=grpc.Compression.Gzip)
    assert len(answers) == 150


@pytest.mark.parametrize("lists", [5_000, 80_000])
def test_a_flood_of_nested_json_that_is_slow_to_decode(server, lists):
    body = json_request(b"FP32", lists, listed(b"[0.5]", lists))
    with ThreadPoolExecutor(24) as threads, Bystander(server):
        replies = list(threads.map(lambda _: post(server, "/v2/models/numbers/infer", body), range(24)))
    assert [reply.json()["outputs"][0]["data"] for reply in replies] == [[0.5] * lists] * 24


def test_sixty_million_integers_in_contents_are_refused(server):
    with Bystander(server, memory=PENDING_BYTES), pytest.raises(grpc.RpcError, match="send them in raw_input_contents"):
        call(server, "ModelInfer", zeros_in_contents(b"gated", 60 * MIB))


def test_a_request_is_charged_what_it_costs_once_decoded(server, gate):
    """As sent, both would fit several times. Decoded, the first takes 96 MB, and the second would take 240."""
    with ThreadPoolExecutor() as threads, Bystander(server), contextlib.ExitStack() as stack:
        stack.callback(gate.touch)
        first = threads.submit(
            post, server, "/v2/models/gated/infer", json_request(b"INT64", 12_000_000, listed(b"0", 12_000_000))
        )
        wait_until(lambda: gate.with_suffix(".entered").exists() or first.done(), timeout=120)
        with pytest.raises(grpc.RpcError, match="max-pending-bytes"):
            call(server, "ModelInfer", zeros_in_contents(b"gated", 30_000_000))
    assert first.result().json()["outputs"][0]["data"] == [1]


def test_many_real_strings_cross_to_a_worker_and_back_and_are_cached(server):
    texts = [text.decode() for text in TEXTS]
    with Bystander(server):
        [answer] = call(server, "ModelInfer", texts_request("echo"))
        reply = post(server, "/v2/models/echo/infer", json_request(b"BYTES", len(texts), json.dumps(texts).encode()))
        plain = post(server, "/v2/models/echo/predict", json.dumps({"x": texts}))
    assert service_pb2.ModelInferResponse.FromString(answer).raw_output_contents == [RAW_TEXTS]
    assert reply.json()["outputs"][0]["data"] == plain.json()["y"] == texts
    statistics = httpx.get(f"http://{server.http}/v2/models/echo/stats", trust_env=False).json()["model_stats"][0]
    assert statistics["inference_stats"]["cache_hit"]["count"] == 2


def test_a_stream_keeps_its_order_though_some_responses_are_long(server):
    with Bystander(server):
        answers = call(server, "ModelStreamInfer", texts_request("stream"))
    responses = [service_pb2.ModelStreamInferResponse.FromString(answer).infer_response for answer in answers]
    assert [response.outputs[0].shape[0] for response in responses] == [len(TEXTS), 1, len(TEXTS) - 1, 2]
    assert responses[0].raw_output_contents == [RAW_TEXTS]


def test_many_classes_are_ranked(server):
    scores = np.random.default_rng(0).permutation(100_000)
    body = json.loads(json_request(b"FP32", len(scores), json.dumps(scores.tolist()).encode()))
    body["outputs"] = [{"name": "y", "parameters": {"classification": len(scores)}}]
    with Bystander(server):
        classes = post(server, "/v2/models/numbers/infer", json.dumps(body)).json()["outputs"][0]["data"]
    assert [int(each.split(":")[1]) for each in classes] == np.argsort(-scores).tolist()


def test_pipelined_requests_that_are_refused_at_once_are_all_answered(server):
    count, request = 30_000, b'POST /v2/models/numbers/infer HTTP/1.1\r\nContent-Length: 13\r\n%b\r\n{"inputs":[]}'
    with Bystander(server), Wire(server.http) as wire, ThreadPoolExecutor(1) as sender:
        sender.submit(wire.send, request % b"" * (count - 1) + request % b"Connection: close\r\n")
        answers = b"".join(iter(lambda: wire.socket.recv(MIB), b""))
    assert answers.count(b"HTTP/1.1 400 ") == answers.count(b"expected 1 inputs") == count
