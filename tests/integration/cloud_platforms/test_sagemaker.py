"""`despina sagemaker` with one model, as SageMaker starts and calls it."""

import os

import httpx
import numpy as np
import pytest
from support.cloud_platforms import (
    SAGEMAKER_BINARY,
    PlatformServer,
    address,
    answer,
    binary_request,
    client,
    listening,
    request,
)
from support.control import write_adder
from support.onnx_models import identity, onnx_file

import despina
from despina.cli import main
from despina.testing import write_model

KEY, ADMIN = "inference-0123456789", "administration-0123456789"
LIMIT = 1 << 20


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, "same", "max_batch_size: 0", onnx_file(identity("FP32", [1, None])))
    write_adder(folder, "other", 1)
    return folder


@pytest.fixture(scope="module")
def server(archive, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"inference {KEY}\nadministration {ADMIN}\n")
    env = {
        "SAGEMAKER_BIND_TO_PORT": "0",
        "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "same",
        "SAGEMAKER_TRITON_THREAD_COUNT": "4",
        "SAGEMAKER_TRITON_MODEL_LOAD_GPU_LIMIT": "0.5",
        "SAGEMAKER_TRITON_ADDITIONAL_ARGS": f"--api-key-file {keys} --http-max-input-size={LIMIT}",
    }
    with PlatformServer("sagemaker", archive, env=env) as server:
        yield server
        assert server.stop() == 0


@pytest.fixture(scope="module")
def platform(server):
    with client(server, "Sagemaker", headers={"Authorization": f"Bearer {KEY}"}) as platform:
        yield platform


def test_it_opens_one_port_and_loads_one_model(server, platform):
    assert listening(server) == [address(server, "Sagemaker")]
    reply = platform.post("/invocations", json=request(3))
    assert (answer(reply), reply.json()["model_name"]) == (3, "same")
    assert "loaded 'same'" in server.log and "loaded 'other'" not in server.log


def test_a_variable_that_does_nothing_is_warned_about(server):
    assert "SAGEMAKER_TRITON_MODEL_LOAD_GPU_LIMIT has no effect" in server.log
    assert "--sagemaker-thread-count has no effect" in server.log


@pytest.mark.parametrize("size", [3, 100_000])
def test_binary_tensors_have_their_length_in_the_content_type(platform, size):
    x = np.arange(size, dtype=np.float32)[None]
    reply = platform.post("/invocations", **binary_request(SAGEMAKER_BINARY, x))
    assert reply.content[int(reply.headers["content-type"].removeprefix(SAGEMAKER_BINARY)) :] == x.tobytes()
    # httpx offers gzip.
    assert not {"inference-header-content-length", "content-encoding"} & {*reply.headers}


def test_a_length_of_zero_is_a_raw_request(platform):
    raw = np.float32([1, 2]).tobytes()
    reply = platform.post("/invocations", content=raw, headers={"Content-Type": f"{SAGEMAKER_BINARY}0"})
    assert reply.content[int(reply.headers["content-type"].removeprefix(SAGEMAKER_BINARY)) :] == raw


@pytest.mark.parametrize("length", ["x", "-1", "", "9" * 30, "1000"])
def test_a_bad_length_is_refused(platform, length):
    reply = platform.post("/invocations", json=request(1), headers={"Content-Type": SAGEMAKER_BINARY + length})
    assert reply.status_code == 400 and "header size" in reply.json()["error"]


def test_keys_and_limits_apply(platform):
    def status(method, path, key):
        return platform.request(method, path, json=request(1), headers={"Authorization": f"Bearer {key}"}).status_code

    assert status("GET", "/ping", "none") == 200
    assert [status("POST", "/invocations", key) for key in ("none", ADMIN, KEY)] == [401, 403, 200]
    assert [status("POST", "/models/a/invoke", key) for key in ("none", ADMIN, KEY)] == [401, 403, 404]
    for method, path in (("GET", "/models"), ("POST", "/models"), ("GET", "/models/a"), ("DELETE", "/models/a")):
        assert [status(method, path, key) for key in ("none", KEY)] == [401, 403]
    assert status("GET", "/models", ADMIN) == 200
    assert "exceeds the maximum" in platform.post("/invocations", content=bytes(LIMIT + 1)).json()["error"]
    for path in ("/invocations", "/models"):
        assert platform.post(path, headers={"Origin": "https://example.com"}).status_code == 403


def test_the_http_ports_own_routes_are_not_there(platform):
    for path in ("/v2/models/same/infer", "/v2/repository/models/other/load", "/docs"):
        assert platform.post(path, json=request(1)).status_code == 400


def test_invocations_can_generate_and_one_model_needs_no_name(archive):
    with despina.Server(archive / "other", sagemaker_port=0, sagemaker_inference_type="generate_stream") as server:
        assert server.addresses["sagemaker"].startswith("127.0.0.1:")
        reply = httpx.post(f"http://{server.addresses['sagemaker']}/invocations", json={"x": 2}, trust_env=False)
    assert reply.text.startswith("data: {") and '"y":3.0' in reply.text


@pytest.mark.parametrize(("mode", "status"), [("ready", 400), ("live", 200)])
def test_ping_is_the_probe_that_was_chosen(tmp_path, mode, status):
    write_model(tmp_path, "broken", "max_bach_size: 1", {})
    with despina.Server(tmp_path, exit_on_error=False, sagemaker_port=0, sagemaker_ping_mode=mode) as server:
        url = f"http://{server.addresses['sagemaker']}"
        assert httpx.get(f"{url}/ping", trust_env=False).status_code == status
        assert "DEFAULT_MODEL_NAME" in httpx.post(f"{url}/invocations", trust_env=False).json()["error"]


NAMED = {"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "same"}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({}, "holds several models (other, same); set SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"),
        ({"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "third"}, "is 'third', but"),
        ({"SAGEMAKER_MULTI_MODEL": "maybe"}, "takes true or false"),
        (NAMED | {"SAGEMAKER_TRITON_INFERENCE_TYPE": "chat"}, "takes infer or generate or generate_stream"),
        (NAMED | {"SAGEMAKER_SAFE_PORT_RANGE": "9"}, "takes LOW-HIGH"),
        (
            NAMED | {"SAGEMAKER_SAFE_PORT_RANGE": "9000-9099", "SAGEMAKER_TRITON_ALLOW_METRICS": "true"},
            "--metrics-port is 8002, which is outside",
        ),
    ],
)
def test_a_container_that_cannot_serve_says_why(archive, monkeypatch, capsys, env, words):
    monkeypatch.setattr(os, "environ", {**os.environ, **env})
    assert main(["sagemaker", str(archive), "--host=127.0.0.1"]) == 1
    assert words in capsys.readouterr().err
