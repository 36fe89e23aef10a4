"""`despina serve` under Vertex AI's variables."""

import numpy as np
import pytest
from support.cloud_platforms import (
    HEALTH,
    PREDICT,
    REDIRECT,
    ROUTES,
    VERTEX_BINARY,
    PlatformServer,
    address,
    answer,
    binary_request,
    client,
    listening,
    request,
)
from support.control import write_adder

import despina
from despina.builtin.vertex_ai.settings import defaults

KEY = "inference-0123456789"
PLATFORM = {"AIP_MODE": "PREDICTION", **ROUTES}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_adder(folder, "one", 1)
    write_adder(folder, "ten", 10)
    return folder


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"inference {KEY}\n")
    env = {**PLATFORM, "AIP_HTTP_PORT": "0", "AIP_STORAGE_URI": str(repository)}
    flags = ("--vertex-ai-default-model=one", "--metrics-port=0", f"--api-key-file={keys}")
    with PlatformServer("serve", *flags, env=env) as server:
        yield server
        assert server.stop() == 0


@pytest.fixture(scope="module")
def platform(server):
    with client(server, "Vertex AI", headers={"Authorization": f"Bearer {KEY}"}) as platform:
        yield platform


def redirect(platform, path, **options):
    return platform.post(PREDICT, headers={REDIRECT: path, **options.pop("headers", {})}, **options)


def test_the_variables_alone_start_it(server, platform):
    assert listening(server) == sorted([address(server, "Vertex AI"), server.metrics])
    assert platform.get(HEALTH).status_code == 200
    assert answer(platform.post(PREDICT, json=request(2))) == 3


def test_binary_tensors_come_back_with_the_usual_header(platform):
    reply = platform.post(PREDICT, **binary_request(VERTEX_BINARY, [[2]]))
    assert reply.content[int(reply.headers["inference-header-content-length"]) :] == np.float32(3).tobytes()


def test_a_header_reaches_other_models_and_routes(platform):
    for _ in range(2):
        assert answer(redirect(platform, "v2/models/ten/infer", json=request(2))) == 12
        assert answer(platform.post(PREDICT, json=request(2))) == 3
    assert redirect(platform, "v2/models/ten/versions/1").json()["name"] == "ten"
    assert 'nv_inference_request_success{model="ten",version="1"} 2' in redirect(platform, "metrics").text


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("v2/repository/models/ten/unload", 403),
        ("v2/repository/models/ten%2Funload", 403),
        ("v2/systemsharedmemory/region/a/register", 403),
        ("v2/cudasharedmemory/unregister", 403),
        ("v2/logging", 400),
        ("v2/models/ten/trace/setting", 400),
        ("v2/models/../repository/models/ten/unload", 400),
        ("/v2", 400),
    ],
)
def test_the_header_reaches_nothing_that_changes_the_server(platform, path, status):
    reply = redirect(platform, path)
    assert reply.status_code == status and "Vertex" in reply.json()["error"]


def test_keys_apply(platform):
    stranger = {"Authorization": "Bearer none"}
    assert platform.get(HEALTH, headers=stranger).status_code == 200
    for path in ("", "metrics", "v2", "v2/models/ten/infer"):
        assert redirect(platform, path, json=request(1), headers=stranger).status_code == 401
    assert "lacks the right" in redirect(platform, "v2/repository/index").json()["error"]


def test_only_the_platform_opens_the_port_to_other_machines():
    assert defaults(PLATFORM, [], {})["vertex_ai_address"] == "0.0.0.0"
    assert "vertex_ai_address" not in defaults(ROUTES, [], {"allow_vertex_ai": True})
    assert "vertex_ai_address" not in defaults(PLATFORM, [], {"host": "127.0.0.1"})
    assert defaults(PLATFORM, [], {"allow_vertex_ai": False}) == defaults(ROUTES, [], {}) == {}


def test_a_path_replaces_the_storage_uri():
    assert "model_repository" not in defaults(PLATFORM | {"AIP_STORAGE_URI": "/a"}, ["/b"], {})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, r"several are ready \(one, ten\); set --vertex-ai-default-model"),
        ({"vertex_ai_default_model": "tenn"}, "which is not ready; did you mean 'ten'"),
        ({"vertex_ai_health_route": ""}, "needs AIP_HEALTH_ROUTE"),
        ({"vertex_ai_predict_route": "("}, "no regular expression"),
    ],
)
def test_a_server_that_cannot_predict_does_not_start(repository, options, words):
    routes = {"vertex_ai_health_route": HEALTH, "vertex_ai_predict_route": PREDICT}
    with pytest.raises(despina.Error, match=words):
        despina.Server(repository, vertex_ai_port=0, **routes | options).start()
