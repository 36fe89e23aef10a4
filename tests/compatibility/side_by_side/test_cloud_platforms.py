"""The SageMaker and Vertex AI ports."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import support.triton
from compatibility.side_by_side import models
from compatibility.side_by_side.asking import Http, tensor
from compatibility.side_by_side.differences import anything
from compatibility.side_by_side.harness import Differs, Pair, documented
from support import cloud_platforms as cloud
from support.cloud_platforms import HEALTH, PREDICT, REDIRECT, TARGET

from despina.testing import ServerProcess, write_model

PAGE = "docs/operating/sagemaker-and-vertex.md"
EXPLAINED = Differs(
    "An unknown path, model or redirect",
    {"body": b"", "error": None},
    {"body": None, "error": bool},
    PAGE,
)
TYPED = Differs(
    "The `Content-Type` of `/models`", {"content-type": "text/plain"}, {"content-type": "application/json"}, PAGE
)
LISTED = Differs(
    "`GET /models` with a model loaded",
    {"body": {"models": [{}]}, "content-type": anything},
    {"body": lambda body: [model["modelName"] for model in body["models"]] == ["h"], "content-type": anything},
    PAGE,
)
METHOD = Differs("A wrong method on `/models`", {"status": 400}, {"status": 405, "content-type": anything}, PAGE)
CHANGE = Differs(
    "A redirect to load, unload, register or unregister",
    {"status": 200},
    {"status": 403, "content-type": anything},
    PAGE,
)
SUM = {"inputs": [models.A, models.B]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("platforms")


@pytest.fixture(scope="module")
def servers(root):
    for repository, name in ((root / "model", "add"), (root / "model", "pairs"), (root / "models/h/model", "add")):
        config, methods = models.LOADED[name]
        write_model(repository, name, f'backend: "python" {config}', {"1/model.py": models.source(methods)})
    # The archive's model has a name of its own, as it would have on an endpoint.
    (root / "models/h/model/add").rename(root / "models/h/model/archived")
    source, library = Path(support.triton.__file__).with_name("loopback.c"), root / "loopback.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    env = {**cloud.ROUTES, "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "add"}
    flags = ["--allow-sagemaker=true", "--allow-vertex-ai=true", "--vertex-ai-default-model=add"]
    flags += ["--model-control-mode=explicit", "--load-model=*"]
    prefix = ["env", f"LD_PRELOAD={library}", *(f"{name}={value}" for name, value in env.items())]
    triton = support.triton.TritonProcess(root / "model", *flags, prefix=prefix, more_ports=("sagemaker", "vertex-ai"))
    own = ("--sagemaker-port=0", "--vertex-ai-port=0", f"--sagemaker-models-root={root}/models")
    despina = ServerProcess(root / "model", *flags, *own, env=env)
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, (triton, despina)))
        assert {triton.sagemaker, triton.vertex_ai} < {*cloud.listening(triton)}
        despina.sagemaker, despina.vertex_ai = (cloud.address(despina, title) for title in ("Sagemaker", "Vertex AI"))
        yield Pair(triton, despina)


def sagemaker(method, path, body=None, headers=None):
    return Http(method, path, body, headers or {}, port="sagemaker")


def vertex(method, path, body=None, headers=None):
    return Http(method, path, body, headers or {}, port="vertex_ai")


def redirect(path, body=b""):
    return vertex("POST", PREDICT, body, {REDIRECT: path})


def binary(content_type):
    inputs = [tensor(name, "INT32", [1, 4], binary_data_size=16) for name in "AB"]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return text + np.arange(8, dtype=np.int32).tobytes(), {"Content-Type": f"{content_type}{len(text)}"}


def test_every_listed_difference_is_shown():
    assert {each.row for each in globals().values() if isinstance(each, Differs)} == documented(PAGE).keys()


def test_one_model_on_sagemaker(both):
    both(sagemaker("GET", "/ping"), 200)
    both(sagemaker("POST", "/invocations", SUM), 200)
    both(sagemaker("POST", "/invocations", SUM, {"Accept-Encoding": "gzip"}), 200)
    both(sagemaker("POST", "/invocations", *binary(cloud.SAGEMAKER_BINARY)), 200)
    both(sagemaker("POST", "/invocations", {"inputs": [models.A]}), 400)
    both(sagemaker("POST", "/ping", b""), 405)
    both(sagemaker("GET", "/invocations"), 405)
    both(sagemaker("GET", "/v2"), 400, EXPLAINED)


def test_many_models_on_sagemaker(both, root):
    target, load = {TARGET: "h.tar.gz"}, {"model_name": "h", "url": f"{root}/models/h/model"}
    both(sagemaker("GET", "/models"), 200, TYPED)
    both(sagemaker("PUT", "/models", b""), 405, METHOD)
    both(sagemaker("POST", "/models", load, target), 200, TYPED)
    both(lambda server: {"status": sagemaker("POST", "/models", load, target)(server)["status"]}, 409)
    both(sagemaker("GET", "/models"), 200, LISTED)
    both(sagemaker("GET", "/models/h"), 200, TYPED)
    both(sagemaker("POST", "/models/h/invoke", SUM, target), 200)
    body, headers = binary(cloud.SAGEMAKER_BINARY)
    both(sagemaker("POST", "/models/h/invoke", body, headers | target), 200)
    both(sagemaker("DELETE", "/models/h", None, target), 200, TYPED)
    for method, path in (("GET", "/models/h"), ("DELETE", "/models/h"), ("POST", "/models/h/invoke")):
        both(sagemaker(method, path, b"", target), 404, EXPLAINED)


def test_vertex_ai(both):
    both(vertex("GET", HEALTH), 200)
    both(vertex("POST", PREDICT, SUM), 200)
    both(vertex("POST", PREDICT, *binary(cloud.VERTEX_BINARY)), 200)
    both(vertex("POST", HEALTH, b""), 405)
    both(vertex("GET", PREDICT), 405)
    both(vertex("GET", "/v2"), 400, EXPLAINED)


def test_redirects_on_vertex_ai(both):
    both(redirect("v2/models/pairs/infer", {"inputs": [tensor("X", "FP32", [1, 2], [1.5, 2.5])]}), 200)
    for path in (
        "health/live",
        "health/ready",
        "models/add",
        "models/add/versions/1/ready",
        "systemsharedmemory/status",
    ):
        both(redirect(f"v2/{path}"), 200)
    both(redirect("v2/repository/index", {"ready": True}), 200)
    both(redirect("v2"), 200, view=lambda body: body["name"])
    both(redirect("v2/models/add/config"), 200, view=lambda body: body["max_batch_size"])
    both(redirect("v2/models/pairs/stats"), 200, view=lambda body: body["model_stats"][0]["inference_count"])
    for path in ("/v2", "v2/models/add/generate", "v2/logging"):
        both(redirect(path), 400, EXPLAINED)
    both(redirect("v2/repository/models/absent/unload"), 403, CHANGE)
