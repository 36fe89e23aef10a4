"""A codec is remembered, and the model behind its URL changes. The ports are in other processes than the engine."""

import json
import socket

import httpx
import pytest
from support import onnx_models
from support.tools_models import python_model

from despina.testing import ServerProcess, write_model
from despina.testing.rig import wait_until

KEY = "k" * 40
LABELLED = 'max_batch_size: 2 output { name: "y" data_type: TYPE_FP32 dims: 2 label_filename: "labels.txt" }'


def write_labelled(folder, name, labels):
    files = {"1/model.onnx": onnx_models.identity("FP32", [None, 2]), "labels.txt": "\n".join(labels)}
    write_model(folder, name, LABELLED, files)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("changing")


@pytest.fixture(scope="module")
def http(folder, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"inference,administration {KEY}\n")
    flags = ("--model-control-mode=explicit", "--load-on-demand=true", "--frontends=2", f"--api-key-file={keys}")
    with ServerProcess(folder, *flags) as server:
        # One connection, so that one process and its codecs get every request.
        headers = {"Authorization": f"Bearer {KEY}"}
        with httpx.Client(base_url=f"http://{server.http}", headers=headers, timeout=60, trust_env=False) as client:
            yield client
    assert "Traceback" not in server.log


def control(http, path, **body):
    reply = http.post(f"/v2/{path}", json=body)
    assert reply.status_code == 200, reply.text


@pytest.mark.parametrize("rows", [None, 40])
def test_a_reload_or_a_load_on_demand_brings_the_new_labels(http, folder, rows):
    name = f"pets{rows}"

    def best():
        row = {"x": [1, 0]}
        reply = http.post(f"/v2/models/{name}/predict?timing=true", json=[row] * rows if rows else row)
        assert "compute;dur=" in reply.headers["Server-Timing"]
        return {each["y"][0]["label"] for each in (reply.json() if rows else [reply.json()])}

    write_labelled(folder, name, ["cat", "dog"])
    assert best() == {"cat"}
    write_labelled(folder, name, ["horse", "cat"])
    control(http, f"repository/models/{name}/load")
    assert best() == {"horse"}
    statistics = http.get(f"/v2/models/{name}/stats").json()["model_stats"][0]
    assert statistics["inference_stats"]["fail"]["count"] == 0
    control(http, f"repository/models/{name}/unload")
    write_labelled(folder, name, ["ox", "horse"])
    assert best() == {"ox"}


def test_a_body_that_only_the_new_version_takes(http, folder):
    for size in (2, 3):
        write_model(folder, "wide", "max_batch_size: 2", {"1/model.onnx": onnx_models.identity("FP32", [None, size])})
        control(http, "repository/models/wide/load")
        assert http.post("/v2/models/wide/predict", json={"x": [1] * size}).json() == {"y": [1] * size}


def test_each_side_of_a_canary_has_its_own_codec(http, folder):
    """The two take the same rows, but they describe their shapes differently."""
    write_model(folder, "trial", "max_batch_size: 2", {"1/model.onnx": onnx_models.identity("FP32", [None, 2])})
    control(http, "repository/models/trial/load")
    write_model(folder, "trial", None, {"2/model.onnx": onnx_models.identity("FP32", [None, None])})
    control(http, "repository/models/trial/rollout/stage", version=2, share=0.5)
    for number in range(40):
        assert http.post("/v2/models/trial/predict", json={"x": [number, 1]}).json() == {"y": [number, 1]}
    counts = [each["inference_count"] for each in http.get("/v2/models/trial/stats").json()["model_stats"]]
    assert sum(counts) == 40 and len(counts) == 2 and all(counts)
    rows = [[number, 0] for number in range(99)]
    assert http.post("/v2/models/trial/predict", json=rows).json() == [{"y": row} for row in rows]


def test_keys_guard_the_routes_and_the_models_schemas(http, folder):
    write_labelled(folder, "secret", ["a", "b"])
    control(http, "repository/models/secret/load")
    anonymous = {"Authorization": ""}
    for path in ("/v2/models/secret/predict", "/v1/models/secret:predict"):
        reply = http.post(path, json={}, headers=anonymous)
        assert reply.status_code == 401 and isinstance(reply.json()["error"], str)
    assert "secret" not in http.get("/openapi.json", headers=anonymous).text
    assert "/v2/models/secret/predict" in http.get("/openapi.json").text


def test_a_hang_up_cancels_a_list_of_which_few_batches_were_sent(http, folder):
    config = 'max_batch_size: 1 input { name: "x" data_type: TYPE_FP32 dims: 1 } '
    config += 'output { name: "y" data_type: TYPE_FP32 dims: 1 }'
    started = folder / ".started"
    body = f"open({str(started)!r}, 'w').close()\nwhile not request.is_cancelled(): time.sleep(0.01)\nreturn reply(y=x)"
    python_model(folder, "stuck", config, "x", body)
    rows = json.dumps([1] * 1000)
    head = f"POST /v2/models/stuck/predict HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as client:
        client.sendall(f"{head}Content-Length: {len(rows)}\r\n\r\n{rows}".encode())
        wait_until(started.exists, "the first row")

    def ended():
        counts = http.get("/v2/models/stuck/stats").json()["model_stats"][0]["inference_stats"]
        return counts["success"]["count"] + counts["fail"]["count"]

    wait_until(lambda: ended() >= 8, "the cancellations")
    assert ended() == 8
