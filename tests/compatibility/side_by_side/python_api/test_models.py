"""Whole Python models on both servers: what they return, stream, measure and load, and how they fail."""

import json
import queue

import httpx
import pytest
import tritonclient.grpc as grpc
from compatibility.side_by_side.python_api.models import DATATYPES, MEASURING, evaluate, send_code
from prometheus_client.parser import text_string_to_metric_families
from support.python_models import TENSORS, floats, grpc_floats, post, source, stream
from support.reshapes import RESHAPES, RETURN_SHAPE, SHAPES, returned_shape
from support.triton import pause_between_load_and_unload, wait_until

from despina.testing import write_model


@pytest.mark.parametrize(
    "code",
    [
        "result = [answer()]",
        "result = [answer(Y=np.int8([[1, 2], [3, 4]]).T, UNDECLARED=np.ones(1))]",
        "result = [answer(TEXT=np.array(['é', b'b', 1, None], object))]",
        "result = [answer(TEXT=np.array([b'ab', b'c']))]",
        "a = np.float32([1]); r = answer(Y=a); a[0] = 2; result = [r]",
        "a = np.float32([1, 1, 1]); r = answer(Y=a[::2]); a[0] = 2; result = [r]",
        "a = np.array([b'mine'], object); r = answer(TEXT=a); a[0] = b'next'; result = [r]",
        "a = np.array([b'mine']); r = answer(TEXT=a); a[0] = b'next'; result = [r]",
        "result = [pb.InferenceResponse([pb.Tensor('Y', np.ones(1))], pb.TritonError('no', pb.TritonError.NOT_FOUND))]",
        "request.get_response_sender().send(answer(Y=np.float32([1])), flags=1); result = None",
        "s = request.get_response_sender(); s.send(answer(Y=np.float32([1]))); s.send(flags=1); result = [None]",
        "result = (answer(),)",
        "result = [1]",
    ],
)
def test_what_execute_returns_gives_the_same_reply(triton, despina, code):
    theirs, ours = (send_code(server, code, id="7") for server in (triton, despina))
    assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json())


@pytest.mark.parametrize(
    ("code", "opening"),
    [
        ("raise ValueError('boo')", "ValueError: boo\n\nAt:\n  <string>(1): <module>\n  "),
        ("raise pb.TritonModelException('boo')", "TritonModelException: boo\n\nAt:\n"),
        ("result = []", "Number of InferenceResponse objects do not match the number of InferenceRequest objects."),
        ("request.set_release_flags(2); result = [answer()]", "Expected a None object in the execute function"),
    ],
)
def test_a_failed_batch_opens_the_same_way(both, code, opening):
    for reply in (send_code(server, code) for server in both):
        assert reply.status_code == 500
        assert reply.json()["error"].startswith(
            f"Failed to process the request(s) for model 'probe_0', message: {opening}"
        )


def test_reshaped_outputs_have_the_same_shape(both, repository):
    name = f"reshaping_{both[1].process.pid}"
    write_model(repository, name, RESHAPES, {"1/model.py": source(RETURN_SHAPE)})
    for server in both:
        assert post(server, f"repository/models/{name}/load").status_code == 200
        assert [returned_shape(server, name, *case[:2]) for case in SHAPES] == [case[2] for case in SHAPES]


def test_request_id_parameters_and_wanted_outputs_reach_the_model(both):
    body = {"id": "é", "parameters": {"z": 1, "a": "é", "b": True, "f": 1.5}, "outputs": [{"name": "TEXT"}]}
    code = "request.request_id(), request.parameters(), request.requested_output_names()"
    for server in both:
        assert evaluate(server, code, **body) == """('é', '{"z":1,"a":"é","b":true,"f":1.5}', {'TEXT'})"""


@pytest.mark.parametrize("code", range(8))
def test_each_error_code_has_the_same_status(both, code):
    theirs, ours = (post(server, "models/refusing/infer", inputs=[floats(code)]) for server in both)
    assert (ours.status_code, ours.json()) == (theirs.status_code, {"error": "refused"})


def test_every_datatype_comes_back_the_same(both):
    sizes = {"BOOL": 1, "BF16": 2} | {name: int(name.lstrip("UINTFP")) // 8 for name in DATATYPES[1:-1]}
    raw = {name: b"\1".ljust(2 * size, b"\0") for name, size in sizes.items()} | {"STRING": b"\2\0\0\0a\0\0\0\0\0"}
    tensors = [{"name": name, "datatype": name.replace("STRING", "BYTES"), "shape": [2]} for name in raw]
    request = grpc.service_pb2.ModelInferRequest(model_name="types", inputs=tensors, raw_input_contents=raw.values())
    answers = []
    for server in both:
        with grpc.InferenceServerClient(server.grpc) as client:
            response = client._client_stub.ModelInfer(request, timeout=60)
        pairs = zip(response.outputs, response.raw_output_contents, strict=True)
        answers.append({output.name: (output.datatype, list(output.shape), data) for output, data in pairs})
    assert answers[0].keys() == raw.keys()
    assert answers[1] == answers[0]


@pytest.mark.parametrize(
    ("model", "requests", "expected"),
    [
        ("counting", [[2, 0], [0, 0], [2, 1]], [[[0], [1], None], [None], [[0], [1], [-1]]]),
        ("counting", [[1, 2]], [[[0], "gave up"]]),
        ("meeting", [[1], [2]], [[[1]], [[2]]]),
        ("gathering", [[1, 2]], [[[2, 4, 0, 1]]]),
        ("iterating", [[3]], [[[2], [1], [0]]]),
        ("batching", [[[10]], [[30]], [[20]]], [[[[13]]], [[[33]]], [[[23]]]]),
    ],
)
def test_streams_are_the_same(both, model, requests, expected):
    assert [stream(server, model, *requests) for server in both] == [expected, expected]


@pytest.mark.parametrize(
    ("x", "words"), [(0, "ValueError: broken"), (1, "Python model 'misusing_0' is using the decoupled")]
)
def test_a_decoupled_model_fails_the_same_way(both, x, words):
    for server in both:
        [[error]] = stream(server, "misusing", [x])
        assert error.startswith(f"Failed to process the request(s) for model 'misusing_0', message: {words}")


def test_a_model_sees_cancellation_and_logs(both):
    for server in both:
        with grpc.InferenceServerClient(server.grpc) as client:
            arrived = queue.Queue()
            client.start_stream(lambda result, error, arrived=arrived: arrived.put(result))
            client.async_stream_infer("waiting", grpc_floats([1]))
            assert arrived.get(timeout=60) is not None
            client.stop_stream(cancel_requests=True)
        server.wait_for_log("saw the cancellation")


def test_auto_complete_gives_the_same_config(both):
    theirs, ours = (httpx.get(f"http://{server.http}/v2/models/completing/config").json() for server in both)
    for key in ("input", "output", "max_batch_size", "model_transaction_policy", "default_model_filename"):
        assert ours[key] == theirs[key]
    assert ours["dynamic_batching"]["preferred_batch_size"] == theirs["dynamic_batching"]["preferred_batch_size"]


def test_custom_metrics_are_the_same(both, repository):
    # Triton serves both rounds of this test, so each has a model of its own.
    name = f"measuring_{both[1].process.pid}_"
    config = f'backend: "python" {TENSORS} instance_group {{ count: 2 }}'
    write_model(repository, name, config, {"1/model.py": source(MEASURING)})

    def own_metrics(server):
        families = text_string_to_metric_families(httpx.get(f"http://{server.metrics}/metrics").text)
        return {
            family.name: (family.type, family.documentation, sorted(map(sample, family.samples)))
            for family in families
            if family.name.startswith(name)
        }

    def sample(each):
        return (
            each.name,
            json.dumps({key: float(v) if key == "le" else v for key, v in each.labels.items()}),
            each.value,
        )

    for server in both:
        assert post(server, f"repository/models/{name}/load").status_code == 200
        replies = [post(server, f"models/{name}/infer", inputs=[floats(x)]).json() for x in (5, 20)]
        assert [reply["outputs"][0]["data"] for reply in replies] == [[3, 4], [4, 19]]
    theirs, ours = map(own_metrics, both)
    assert len(theirs) == 3
    assert ours == theirs
    assert post(both[1], f"repository/models/{name}/unload").status_code == 200
    wait_until(lambda: not own_metrics(both[1]))


def test_a_model_loads_and_unloads_others(both):
    config = json.dumps(
        {
            "backend": "python",
            "input": [{"name": "X", "data_type": "TYPE_FP32", "dims": [2]}],
            "output": [{"name": "Y", "data_type": "TYPE_FP32", "dims": [2]}],
        }
    )
    upload = "files = {'file:1/model.py': open(pb.get_model_dir() + '/../../double/1/model.py', 'rb').read()}"
    for server in both:
        assert evaluate(server, "pb.load_model('spare'); pb.is_model_ready('spare')") == "True"
        pause_between_load_and_unload()
        assert evaluate(server, "pb.unload_model('spare', unload_dependents=True)") == "None"
        server.wait_for_log("spare was finalized")
        assert evaluate(server, "pb.is_model_ready('spare')") == "False"
        code = f"{upload}; pb.load_model('uploaded', config={config!r}, files=files); show(call('uploaded').exec())"
        assert evaluate(server, code) == "{'Y': [2.0, 0.0]}"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("bad_initialize", "KeyError: 'weights'\n\nAt:\n"),
        ("bad_syntax", "SyntaxError: expected ':'"),
        (
            "bad_completion",
            "auto_complete_config function in model 'bad_completion' must return a valid pb.ModelConfig",
        ),
    ],
)
def test_a_failed_load_says_the_same(both, model, words):
    for reply in (post(server, f"repository/models/{model}/load") for server in both):
        assert reply.status_code == 400
        assert words in reply.json()["error"]
