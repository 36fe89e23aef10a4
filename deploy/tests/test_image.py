"""The image that has been built, under each platform's launch line, as its own user and on a read-only root."""

import json
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml
from support import cloud_platforms as cloud
from support.cluster.chart import DEPLOY, container_of, render
from support.cluster.image import Container, built
from support.control import write_adder
from support.watched import get, infer, infer_grpc, post, write_echo

from despina.testing import write_model

WITNESS = """
import os
import despina

@despina.model
def witness(path: str) -> dict:
    return {"user": os.getuid(), "read_only": bool(os.statvfs(path).f_flag & os.ST_RDONLY)}
"""


@pytest.fixture(scope="module")
def models():
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder:
        (repository := Path(folder)).chmod(0o755)
        write_echo(repository)
        write_adder(repository, "adder", 1)
        write_model(repository, "witness", None, {"1/app.py": WITNESS})
        yield repository


def check_serves(container, http, grpc):
    """Through another loopback address, at which only a server on all interfaces answers."""
    assert (container.http, container.grpc) == (f"0.0.0.0:{http}", f"0.0.0.0:{grpc}")
    container.http, container.grpc = f"127.0.0.2:{http}", f"127.0.0.2:{grpc}"
    assert infer(container, "echo").json()["outputs"][0]["data"] == [1, 2.5]
    assert infer_grpc(container, "adder", [[1]]).tolist() == [[2]]
    assert post(container, "/v2/models/witness/predict", {"path": "/"}).json() == {"user": 10001, "read_only": True}


def check_stops(container):
    assert container.stop() == 0
    assert "Traceback" not in container.log and "cannot be used" not in container.log


def test_with_no_arguments_it_has_the_console_and_the_plain_and_openai_routes(models):
    with Container(mounts={"/models": models}) as container:
        check_serves(container, 8000, 8001)
        assert "<html" in get(container, "/ui/").text
        assert post(container, "/v1/models/adder:predict", {"instances": [[1]]}).json() == {"predictions": [2]}
        assert get(container, "/v1/models").json()["object"] == "list"
        check_stops(container)


@pytest.mark.parametrize("command", [["tritonserver"], ["/opt/tritonserver/bin/tritonserver"], []])
def test_tritons_launch_line(models, command):
    flags = ("--model-store=/store", "--strict-model-config=false", "--trace-config=mode=opentelemetry")
    with Container(*command, *flags, mounts={"/store": models}) as container:
        check_serves(container, 8000, 8001)
        check_stops(container)


def test_the_charts_launch_line(models):
    arguments = container_of(render(shutdown={"delaySeconds": 0}))["args"]
    with Container(*arguments, mounts={"/models": models}) as container:
        check_serves(container, 8000, 8001)
        assert httpx.get("http://127.0.0.2:8002/v2/health/ready", trust_env=False).status_code == 200
        check_stops(container)


def test_kserves_launch_line(models):
    [spec] = yaml.safe_load((DEPLOY / "kserve/runtime.yaml").read_text())["spec"]["containers"]
    with Container(*spec["args"], mounts={"/mnt/models": models}) as container:
        check_serves(container, 8080, 9000)
        check_stops(container)


def platform(port):
    return httpx.Client(base_url=f"http://127.0.0.2:{port}", trust_env=False, timeout=120)


def test_sagemakers_launch_line(models):
    env = {"SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "adder"}
    with Container("serve", mounts={"/opt/ml/model": models}, env=env) as container, platform(8080) as sagemaker:
        assert sagemaker.get("/ping").status_code == 200
        assert cloud.answer(sagemaker.post("/invocations", json=cloud.request(1))) == 2
        check_stops(container)


def test_sagemakers_launch_line_for_many_models(models):
    labels = built()["config"]["Labels"]
    for capability in ("accept-bind-to-port", "multi-models"):
        assert json.loads(labels[f"com.amazonaws.sagemaker.capabilities.{capability}"]) is True
    env, url = {"SAGEMAKER_MULTI_MODEL": "true", "SAGEMAKER_BIND_TO_PORT": "9100"}, "/opt/ml/models/a1/model"
    with Container("serve", mounts={url: models / "adder"}, env=env) as container, platform(9100) as sagemaker:
        assert sagemaker.post("/models", json={"model_name": "a1", "url": url}).status_code == 200
        assert cloud.answer(sagemaker.post("/models/a1/invoke", json=cloud.request(1))) == 2
        assert sagemaker.delete("/models/a1").status_code == 200
        check_stops(container)


def test_vertex_ais_launch_line(models):
    # With no address from the image, as in one of a user's own.
    env = {"AIP_MODE": "PREDICTION", "AIP_HTTP_PORT": "7080", "AIP_STORAGE_URI": "/store", "DESPINA_HOST": ""}
    container = Container("--vertex-ai-default-model=adder", mounts={"/store": models}, env=env | cloud.ROUTES)
    with container, platform(7080) as vertex:
        assert vertex.get(cloud.HEALTH).status_code == 200
        assert cloud.answer(vertex.post(cloud.PREDICT, json=cloud.request(1))) == 2
        assert (container.http, container.grpc, container.metrics) == ("", "", "127.0.0.1:8002")
        check_stops(container)
