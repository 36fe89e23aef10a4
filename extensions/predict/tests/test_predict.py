import base64
import gzip
import io
import json
import os
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
from PIL import Image
from support.predict_models import churn, customers

from despina.cli import main
from despina.testing import ServerProcess

KSERVE = "kserve==0.21.0"
JSON = {"Content-Type": "application/json"}


def predict(http, model, body, query=""):
    reply = http.post(f"/v2/models/{model}/predict{query}", content=json.dumps(body), headers=JSON)
    assert reply.status_code == 200, reply.text
    return json.loads(reply.text, parse_constant=pytest.fail)


def refusal(http, model, body, query="", status=400):
    reply = http.post(f"/v2/models/{model}/predict{query}", content=json.dumps(body), headers=JSON)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def test_a_broken_form_leaves_nothing_in_the_log(http, server):
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    reply = http.post("/v2/models/bytes/predict", content=b"--b\r\nno header\r\n", headers=form)
    assert "invalid character" in reply.json()["error"]
    http.get("/v2/after-the-broken-form")
    server.wait_for_log("after-the-broken-form")
    assert "python_multipart" not in server.log


def test_nan_and_the_infinities_can_be_told_apart(http):
    row = ["NaN", "Infinity", "-Infinity", 0.5]
    for model in ("fp16", "fp32", "bf16"):
        assert predict(http, model, {"x": row}, "?nan=text") == {"y": row}
    assert predict(http, "fp32", [{"x": [0.1] * 4}, {"x": row}], "?nan=text") == [{"y": [0.1] * 4}, {"y": row}]
    assert "must be null or text" in refusal(http, "fp32", {"x": row}, "?nan=0")


def png(size=(20, 12)):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def test_an_object_gives_an_object_and_a_list_a_list(http):
    assert predict(http, "double", {"x": [1, 2, 3, 0.1]}) == {"y": [2, 4, 6, 0.2]}
    assert predict(http, "double", [{"x": [1, 2, 3, 4]}]) == [{"y": [2, 4, 6, 8]}]
    assert predict(http, "double", []) == []
    assert predict(http, "shout", {"text": "zü"}) == {"loud": "Zü"}
    assert predict(http, "fp32", {"x": [1]}) == {"y": [1]}
    assert predict(http, "echo", [{"x": [1]}, {"x": [2, 3]}]) == [{"y": [1]}, {"y": [2, 3]}]


def test_a_long_list_keeps_its_order_and_is_batched(http):
    def counts():
        statistics = http.get("/v2/models/int64/stats").json()["model_stats"][0]
        return np.array([statistics["inference_count"], statistics["execution_count"]])

    rows, before = [[number] * (1 + number // 1000) for number in range(3000)], counts()
    assert predict(http, "int64", [{"x": row} for row in rows]) == [{"y": row} for row in rows]
    assert (counts() - before).tolist() == [3000, 750]


@pytest.mark.parametrize(
    ("model", "sent", "answer"),
    [
        ("fp32", [None, float("inf"), 0.1], [None, None, 0.1]),
        ("fp16", [0.5, 65504], [0.5, 65504]),
        ("bf16", [1.5, 257], [1.5, 256]),
        ("int8", [-128, 3.0], [-128, 3]),
        ("uint64", [2**64 - 1], [2**64 - 1]),
        ("bool", [True, 0], [True, False]),
        ("bytes", ["", "data: a, b", "data:;base64,YQ=="], ["", "data: a, b", "a"]),
        ("fp32", [], []),
    ],
)
def test_datatypes(http, model, sent, answer):
    assert predict(http, model, {"x": sent}) == {"y": answer}


@pytest.mark.parametrize(
    ("model", "value"),
    [
        *(("int8", value) for value in (128, 1.5, None, "1", {}, [1])),
        *(("fp16", 70000), ("fp32", 1e39), ("bf16", 3.4e38), ("uint64", -1), ("uint64", 2**64)),
        *(("int64", -(2**63) - 1), ("bool", 2), ("bytes", 1), ("bytes", None), ("bytes", "data:;base64,?")),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_its_row_and_field(http, model, value):
    message = refusal(http, model, [{"x": []}, {"x": [value]}])
    assert message.startswith("row 1: ") and "'x'" in message


def test_faults_name_their_cause(http):
    assert refusal(http, "shout", [{"text": "a"}, {"txet": "b"}]) == "row 1: unknown field 'txet'; did you mean 'text'?"
    assert refusal(http, "shout", [{}]) == "row 0: field 'text' is absent"
    assert refusal(http, "double", {"x": [1, 2]}) == "field 'x': it takes shape [4], not shape [2]"
    assert "did you mean 'double'" in refusal(http, "duoble", {}, status=404)
    assert "did you mean 'timing'" in refusal(http, "double", {}, "?timign=true")
    assert "no output 'z'" in refusal(http, "double", {}, "?outputs=z")
    assert refusal(http, "shout", ["a"] * 4 + ["fail"] + ["b"] * 99, status=500).startswith("rows 4 to 7: ")
    assert "parse" in http.post("/v2/models/double/predict", content="{", headers=JSON).json()["error"]


@pytest.mark.parametrize("model", ["animals", "pipeline"])
def test_labels_come_with_their_scores(http, model):
    best = [{"label": "dog", "score": 0.5}, {"label": "fish: cod", "score": 0.25}]
    assert predict(http, model, {"x": [1, 4, 1, 2]}, "?top=2") == {"scores": best}
    assert [len(each["scores"]) for each in predict(http, model, [[1, 4, 1, 2]] * 2)] == [4, 4]
    assert predict(http, model, {"x": [1, 4, 1, 2]}, "?top=0") == {"scores": [0.125, 0.5, 0.125, 0.25]}


def test_features_go_by_name_and_categories_by_value(http):
    table = customers(200, seed=1)
    table.loc[0, ["age", "tier"]] = None
    rows = json.loads(table[table.columns[::-1]].to_json(orient="records"))
    expected = churn().predict(table)
    for body in (rows, [[row[name] for name in table] for row in rows]):
        np.testing.assert_allclose([each["output__0"] for each in predict(http, "churn", body)], expected, atol=1e-6)
    row = rows[1]
    assert http.post("/v2/models/churn/predict", data=row).json()["output__0"] == pytest.approx(expected[1])
    assert "0 is not a category of feature 'tier'" in refusal(http, "churn", row | {"tier": 0})
    assert "'age'" in refusal(http, "churn", row | {"age": "old"})
    assert "unknown field 'id'" in refusal(http, "churn", row | {"id": 1})
    del row["age"]
    assert "row 1: field 'age' is absent" in refusal(http, "churn", rows)


def test_an_image_comes_in_three_ways_and_is_prepared_as_infer_does_it(http, server, tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(data := png())
    assert main(["infer", "picture", str(tmp_path / "a.png"), "--json", f"--url=http://{server.http}"]) == 0
    expected = json.loads(capsys.readouterr().out)
    path = "/v2/models/picture/predict"
    assert http.post(path, files={"x": ("a.png", data)}).json() == expected
    assert http.post(path, content=data, headers={"Content-Type": "image/png"}).json() == expected
    assert predict(http, "picture", [{"x": url(data)}] * 2) == [expected] * 2
    exact = png((8, 8))
    pixels = np.asarray(Image.open(io.BytesIO(exact))).transpose(2, 0, 1)
    assert predict(http, "picture", {"x": url(exact)}, "?pixels=0..255") == {"y": pixels.tolist()}


def test_decoding_is_bounded(http):
    Image.new("1", (9000, 9000)).save(bomb := io.BytesIO(), "PNG")
    assert "9000 by 9000 pixels" in refusal(http, "picture", {"x": url(bomb.getvalue())})
    assert "maximum of 2000000 bytes at row 3" in refusal(http, "large_picture", [url(png())] * 50)
    assert "cannot be read" in refusal(http, "picture", {"x": url(png()[:200])})
    zipped = JSON | {"Content-Encoding": "gzip"}
    assert http.post("/v2/models/fp32/predict", content=gzip.compress(b" " * 3000000), headers=zipped).is_client_error
    reply = http.post("/v2/models/fp32/predict", content=gzip.compress(b"[%b[1]]" % (b"[1]," * 999)), headers=zipped)
    assert (reply.headers["Content-Encoding"], reply.json()) == ("gzip", [{"y": [1]}] * 1000)


def test_bytes_that_are_not_text(http):
    path = "/v2/models/bytes/predict"
    upload = {"text": ("a", b"\xff")}
    assert "?files=loud" in http.post("/v2/models/shout/predict", files=upload).json()["error"]
    reply = http.post("/v2/models/shout/predict?files=loud", files=upload)
    assert reply.json() == {"loud": "data:application/octet-stream;base64,/w=="}
    assert http.post(path, files=[("x", ("a", b"a")), ("x", (None, "b"))]).json() == {"y": ["a", "b"]}
    cut = b'--b\r\nContent-Disposition: form-data; name="x"\r\n\r\nab'
    reply = http.post(path, content=cut, headers={"Content-Type": "multipart/form-data; boundary=b"})
    assert "ends before its last boundary" in reply.json()["error"]
    latin = {"Content-Type": "text/plain; charset=latin-1"}
    assert http.post(path, content=b"\xe9", headers=latin).json() == {"y": ["é"]}
    reply = http.post(path, content=b"a-", headers={"Content-Type": "text/plain; charset=punycode"})
    assert "charset 'punycode' is not known" in reply.json()["error"]


def test_a_streaming_model_answers_with_events(http):
    reply = http.post("/v2/models/words/predict", json={"text": "a b"})
    assert reply.headers["Content-Type"] == "text/event-stream"
    assert reply.text == 'data: {"word":"a-"}\n\ndata: {"word":"b-"}\n\n'
    assert "streams" in refusal(http, "words", [{"text": "a"}])


def test_a_list_is_the_steps_of_a_sequence(http):
    sums = predict(http, "total", [1, 2, 3], "?sequence_id=7&sequence_start=true")
    assert sums == [{"sum": 1}, {"sum": 3}, {"sum": 6}]
    assert predict(http, "total", [4, 5], "?sequence_id=7&sequence_end=true")[-1] == {"sum": 15}
    assert "START" in refusal(http, "total", {"n": 1}, "?sequence_id=7")


@pytest.mark.parametrize(
    ("model", "body", "answer"),
    [
        ("fp32", {"instances": [[1], {"x": [2, 3]}]}, {"predictions": [[1], [2, 3]]}),
        ("fp32", {"inputs": [[1], [2]], "signature_name": "serving_default"}, {"outputs": [[1], [2]]}),
        ("fp32", {"inputs": {"x": [[1], [2]]}}, {"outputs": [[1], [2]]}),
        ("unbatched", {"instances": [[1, 2], [3, 4]]}, {"predictions": [[1, 2], [3, 4]]}),
        ("shout", {"instances": ["a", {"b64": "Yg=="}]}, {"predictions": ["A", "B"]}),
        ("animals", {"instances": [[1, 1, 1, 1]]}, {"predictions": [[0.25] * 4]}),
        ("fp32", {"instances": []}, {"predictions": []}),
    ],
)
def test_the_v1_envelope(http, model, body, answer):
    assert http.post(f"/v1/models/{model}:predict", json=body).json() == answer
    assert http.post(f"/v1/models/{model}/versions/1:predict", json=body).json() == answer


def test_v1_and_openai_each_keep_their_form_of_errors(http):
    assert "'instances' or 'inputs'" in http.post("/v1/models/fp32:predict", json={}).json()["error"]
    assert "message" in http.post("/v1/completions", json={}).json()["error"]


def test_timing_is_in_the_header_when_asked_for_and_in_the_log(http, server):
    row = {"x": [1, 1, 1, 1]}
    assert "Server-Timing" not in http.post("/v2/models/animals/predict", json=row).headers
    reply = http.post("/v2/models/animals/predict?timing=true&id=timed", json=[row] * 3)
    queue, compute, batch = (part.partition("=")[2] for part in reply.headers["Server-Timing"].split(", "))
    assert batch == '"3"' and float(compute) >= 20  # The model sleeps for that long.
    server.wait_for_log('"timed"')
    (line,) = (json.loads(line) for line in server.log.splitlines() if '"timed"' in line)
    assert (line["queue_ms"], line["compute_ms"], line["batch_size"]) == pytest.approx(
        (float(queue), float(compute), 3), abs=0.002
    )


def test_each_models_example_runs_and_fits_its_schemas(http, repository):
    paths = http.get("/openapi.json").json()["paths"]
    for name in {folder.name for folder in repository.iterdir()} - {"total", "words"}:
        operation = paths[f"/v2/models/{name}/predict"]["post"]
        request = operation["requestBody"]["content"]["application/json"]
        jsonschema.validate(request["example"], request["schema"])
        assert not jsonschema.Draft202012Validator(request["schema"]).is_valid({})
        answer = predict(http, name, request["example"])
        if name != "large_picture":
            jsonschema.validate(answer, operation["responses"]["200"]["content"]["application/json"]["schema"])
    assert "text/event-stream" in paths["/v2/models/words/predict"]["post"]["responses"]["200"]["content"]


_KSERVE_CLIENT = """
import asyncio, json, sys

def only_loopback(event, arguments):
    host = {"socket.connect": lambda: arguments[1][0], "socket.getaddrinfo": lambda: arguments[0]}.get(event)
    if host and host() not in ("127.0.0.1", b"127.0.0.1"):
        print("reached for", host())
        raise OSError("not loopback")

sys.addaudithook(only_loopback)
from kserve import InferenceRESTClient, RESTConfig

async def main(url):
    client = InferenceRESTClient(RESTConfig(protocol="v1"))
    answer = await client.infer(url, {"instances": [[1, 2], [3, 4]]}, model_name="unbatched")
    print(json.dumps([answer, await client.is_model_ready(url, "unbatched")]))

asyncio.run(main(sys.argv[1]))
"""


def test_the_kserve_sdk(repository):
    """Its pins contradict the server's, so it has an environment of its own."""
    run = [sys.executable, "-m", "uv", "run", "--quiet", "--no-project", "--isolated", f"--with={KSERVE}", "python"]
    with ServerProcess(repository / "unbatched") as server:
        environment = os.environ | {"NO_PROXY": f"127.0.0.1,{os.environ.get('NO_PROXY', '')}"}
        printed = subprocess.check_output([*run, "-c", _KSERVE_CLIENT, f"http://{server.http}"], env=environment)
    assert json.loads(printed) == [{"predictions": [[1, 2], [3, 4]]}, True]
