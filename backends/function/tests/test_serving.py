import base64
import io
import json
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpc
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from despina.testing import ServerProcess, write_model

ENSEMBLE = """
platform: "ensemble"
input { name: "words" data_type: TYPE_STRING dims: 1 }
output { name: "loud" data_type: TYPE_STRING dims: 1 }
ensemble_scheduling { step {
  model_name: "shout" model_version: -1
  input_map { key: "text" value: "words" } output_map { key: "result" value: "loud" }
} }
"""
PYTHON_MODEL = """
import despina  # A file that names Despina is still a Python model.
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", -r.inputs()[0].as_numpy())]) for r in requests]
"""
NEGATE = """
max_batch_size: 2
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "pipeline", ENSEMBLE, {"1/.keep": ""})
    write_model(repository, "negate", NEGATE, {"1/model.py": PYTHON_MODEL})
    with ServerProcess(Path(__file__).with_name("app.py"), str(repository)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with grpc.InferenceServerClient(server.grpc) as client:
        yield client


def tensors(fields):
    inputs = []
    for name, value in fields.items():
        array = np.atleast_1d(value)
        if array.dtype.kind in "SU":
            array = np.atleast_1d(np.array(value, object))
        inputs.append(grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array))
    return inputs


def infer(client, model, /, **fields):
    result = client.infer(model, tensors(fields))
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def answer(client, model, /, **fields):
    return json.loads(infer(client, model, **fields)["result"].item())


def failure(client, model, /, **fields):
    with pytest.raises(InferenceServerException) as caught:
        infer(client, model, **fields)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def png(size):
    buffer = io.BytesIO()
    Image.new("1", size, 1).save(buffer, "PNG")
    return buffer.getvalue()


REQUIRED = {"matrix": np.float32([[1, 2], [3, 4]]), "words": ["a", "é"]}


def test_each_function_is_served_under_its_name(client):
    platforms = {
        row.name: client.get_model_metadata(row.name).platform for row in client.get_model_repository_index().models
    }
    functions = ["shout", "kinds", "invert", "measure", "count", "Meeting", "ask", "Relay", "joined", "digits"]
    assert platforms == {**dict.fromkeys(functions, "function"), "negate": "python", "pipeline": "ensemble"}
    assert answer(client, "shout", text="hi") == {"said": "HI"}
    assert answer(client, "shout", text="é", times=2) == {"said": "ÉÉ"}
    assert client.get_model_config("Relay").config.instance_group[0].count == 2


def test_an_ensemble_calls_a_function(client):
    assert json.loads(infer(client, "pipeline", words="hi")["loud"].item()) == {"said": "HI"}


def test_the_metadata_has_the_tensors_and_their_schemas(server):
    metadata = httpx.get(f"http://{server.http}/v2/models/shout").json()
    assert [(each["name"], each["datatype"], each["shape"]) for each in metadata["inputs"]] == [
        ("text", "BYTES", [1]),
        ("times", "INT64", [1]),
    ]
    plain = metadata["properties"]["plain"]
    assert (plain["answer"], plain["description"]) == ("result", "Says it louder.")
    assert plain["inputs"]["times"] == {"schema": {"type": "integer", "default": 1}, "example": 1}
    assert plain["outputs"]["result"]["schema"] == {"type": "object", "additionalProperties": {"type": "string"}}


def test_absent_fields_take_their_defaults(client):
    outputs = infer(client, "kinds", **REQUIRED)
    assert outputs["seen"].item() == b"(None, 'fast', 'RED', 1, b'')"
    assert outputs["doubled"].dtype == np.float32
    assert outputs["doubled"].tolist() == [[2, 4], [6, 8]]
    assert outputs["words"].tolist() == ["é".encode(), b"a"]
    assert outputs["nearest"].item() == b"null"


def test_every_kind_of_field_arrives_as_its_type(client):
    points = '[{"x": 2}, {"x": 1, "y": 5}]'
    fields = {"limit": 7, "mode": "exact", "colour": "blue", "top": 3, "blob": b"\xff\0", "picture": png((8, 8))}
    outputs = infer(client, "kinds", **REQUIRED, **fields, points=points)
    assert outputs["seen"].item().decode() == repr((7, "exact", "BLUE", 3, b"\xff\0"))
    assert json.loads(outputs["nearest"].item()) == {"x": 1, "y": 5}
    thumbnail = Image.open(io.BytesIO(outputs["thumbnail"].item()))
    assert (thumbnail.size, thumbnail.getpixel((0, 0))) == ((2, 1), 255)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mode": "slow"}, "invalid field 'mode': 'slow' is not one of 'fast', 'exact'"),
        ({"colour": "RED"}, "invalid field 'colour': 'RED' is not one of 'red', 'blue'"),
        ({"top": 0}, "invalid field 'top': Expected `int` >= 1"),
        ({"points": '[{"x": 1}, {"x": "a"}]'}, "invalid field 'points[1].x': Expected `float`, got `str`"),
        ({"points": "[{"}, "invalid field 'points'"),
        ({"words": [b"\xff"]}, "invalid field 'words': it is not UTF-8"),
        ({"picture": b"%!PS-Adobe-3.0 EPSF-3.0"}, "invalid field 'picture': it is not a picture"),
        ({"picture": png((8000, 8000))}, "invalid field 'picture': the picture has 8000 x 8000 pixels"),
        ({"matrix": np.float32([1, 2])}, "unexpected shape for input 'matrix'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_by_its_name(client, fields, message):
    status, text = failure(client, "kinds", **REQUIRED | fields)
    assert status == "INVALID_ARGUMENT"
    assert message in text


def test_a_refusal_is_the_clients_fault_and_an_exception_is_the_servers(server, client):
    assert failure(client, "shout", text="refuse") == ("INVALID_ARGUMENT", "text must be polite")
    assert failure(client, "shout", text="raise") == ("INTERNAL", "model 'shout' failed: KeyError: 'volume'")
    server.wait_for_log('raise KeyError("volume")')


def test_a_crashed_worker_is_replaced(client):
    assert "exited with status 3" in failure(client, "shout", text="crash")[1]
    assert answer(client, "shout", text="back") == {"said": "BACK"}


def together(client, *requests):
    def outcome(fields):
        try:
            return [json.loads(row) for row in infer(client, "invert", **fields)["result"].ravel()]
        except InferenceServerException as error:
            return error.message()

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(outcome, requests))


def test_requests_of_other_lengths_and_fields_share_a_batch(client):
    requests = {"values": [[1.0], [2.0]]}, {"values": [[4.0, 5.0]]}, {"values": [[2.0]], "scale": [[6]]}
    assert together(client, *requests[:2], requests[1]) == [[[1, 4], [0.5, 4]], *[[[0.25, 5, 4]]] * 2]
    assert together(client, *[requests[2]] * 4) == [[[3, 4]]] * 4


def test_one_bad_item_fails_only_its_own_request(client):
    good, zero, negative, other = together(client, *({"values": [[value]]} for value in (2.0, 0.0, -1.0, 4.0)))
    assert (good[0][0], other[0][0]) == (0.5, 0.25)
    assert zero == "model 'invert' failed: ZeroDivisionError: float division by zero"
    assert negative == "negative"


def test_a_row_that_does_not_fit_its_hint_leaves_the_others_their_own_answers(client):
    def outcome(text):
        try:
            return infer(client, "measure", text=text)["result"].ravel().tolist()
        except InferenceServerException as error:
            return error.message()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(outcome, [[["a"], ["bb"]], [["ccc"]], [[""]]])) == [[1, 2], [3], [0]]
        assert list(pool.map(outcome, [[["a"], ["bb"]], [[b"\xff"]], [["cccc"]]])) == [
            [1, 2],
            "invalid field 'text': it is not UTF-8 text, at byte 0",
            [4],
        ]
        assert set(pool.map(outcome, [[["table"], [""]]] * 2)) == {
            "a function with max_batch_size must return a list, not Table"
        }


def stream(server, model, requests, count):
    received = queue.Queue()
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: received.put(error or result.as_numpy("result").item()))
        for fields in requests:
            client.async_stream_infer(model, tensors(fields))
        return [received.get(timeout=60) for _ in range(count)]


def test_a_generator_streams_until_it_raises(server):
    *numbers, error = stream(server, "count", [{"to": 4}], 4)
    assert numbers == [0, 1, 2]
    assert "OverflowError: too far" in error.message()


def test_async_requests_overlap(server):
    answers = stream(server, "Meeting", [{"name": "a"}, {"name": "b"}], 4)
    assert sorted(answers) == [b"a met", b"a waits", b"b met", b"b waits"]


@pytest.mark.parametrize(("text", "cause"), [("halt", "BaseException: halted"), ("abandon", "CancelledError: ")])
def test_whatever_an_async_function_raises_is_its_failure(server, text, cause):
    response = predict(server, "ask", {"text": text})
    assert (response.status_code, response.json()["error"]) == (500, f"model 'ask' failed: {cause}")


def relay(model, **fields):
    return {"model": model, "fields": json.dumps(fields)}


def test_a_function_calls_other_models(client):
    assert answer(client, "ask", text="a") == ["AA", [0, 1]]
    assert answer(client, "Relay", **relay("shout", text="a", times=None)) == ["relayed", {"said": "A"}]
    assert answer(client, "Relay", **relay("negate", x=2)) == ["relayed", {"y": -2}]
    assert infer(client, "joined", to=12)["result"].tolist() == [1, 2, 1, 3]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (relay("shout", text="raise"), "KeyError: 'volume'"),
        (relay("shout", text="refuse"), "text must be polite"),
        (relay("shout", txt="a"), "no input 'txt'; did you mean 'text'?"),
        (relay("shout", text="a", times=1.5), "invalid field 'times': expected int64, got float64"),
        (relay("shuot"), "unknown model"),
    ],
)
def test_a_failed_call_is_an_exception_with_the_cause(client, fields, cause):
    status, message = failure(client, "Relay", **fields)
    assert status == "INTERNAL"
    assert message.startswith(f"the call to model '{fields['model']}' failed: ")
    assert cause in message


def predict(server, model, body=None, **options):
    return httpx.post(f"http://{server.http}/v2/models/{model}/predict", json=body, timeout=60, **options)


def test_predict_takes_the_arguments_and_gives_the_result(server):
    assert predict(server, "shout", {"text": "hi", "times": 2}).json() == {"said": "HIHI"}
    rows = [{"text": "a"}, {"text": "b", "times": None}]
    assert predict(server, "shout", rows).json() == [{"said": "A"}, {"said": "B"}]
    assert predict(server, "shout", {"text": "refuse"}).status_code == 400
    assert predict(server, "shout", {"text": "raise"}).status_code == 500
    assert predict(server, "invert", [{"values": [2]}] * 4).json() == [[0.5, 4]] * 4


def test_predict_takes_nested_values_and_files(server):
    picture = f"data:image/png;base64,{base64.b64encode(png((8, 8))).decode()}"
    fields = {"matrix": [[1, 2]], "words": ["a"], "points": [{"x": 1}], "colour": "blue", "picture": picture}
    summary = predict(server, "kinds", fields).json()
    assert summary.pop("thumbnail").startswith("data:image/png;base64,")
    seen = "(None, 'fast', 'BLUE', 1, b'')"
    assert summary == {"seen": seen, "doubled": [[2, 4]], "words": ["a"], "nearest": {"x": 1, "y": 0}}
    assert predict(server, "kinds", fields | {"words": []}).json()["words"] == []
    refused = predict(server, "kinds", fields | {"points": [{"y": 1}]})
    assert refused.status_code == 400
    assert "'points[0]': Object missing required field `x`" in refused.json()["error"]


def test_predict_streams_a_generator(server):
    lines = predict(server, "count", {"to": 2}).text.splitlines()
    assert [line for line in lines if line.startswith("data:")][:2] == ["data: 0", "data: 1"]


def test_the_example_in_the_openapi_document_is_a_good_request(server):
    paths = httpx.get(f"http://{server.http}/openapi.json", timeout=60).json()["paths"]
    for model in ("shout", "kinds"):
        content = paths[f"/v2/models/{model}/predict"]["post"]["requestBody"]["content"]["application/json"]
        response = predict(server, model, content["example"])
        assert response.status_code == 200, response.text
