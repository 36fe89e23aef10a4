"""What operators and load balancers ask: readiness, metrics, loading, unloading, and ORCA's load report."""

import json

import httpx
import pytest

from despina.testing import ServerProcess, write_model

ADMIN, USER = "admin-key-0123456789", "infer-key-0123456789"
TEXT = """backend: "python"
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: 1 }
"""
# Its request sets the gauges, and gives the labels of each.
GAUGED = """
import json
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.family = pb.MetricFamily("nv_trt_llm_kv_cache_block_metrics", "Blocks", pb.MetricFamily.GAUGE)

    def execute(self, requests):
        text = requests[0].inputs()[0].as_numpy()
        for labels, kinds in json.loads(text[0]):
            for kind, value in kinds.items():
                gauge = self.family.Metric({**labels, "kv_cache_block_type": kind})
                gauge.set(value)
                gauge.value()
        return [pb.InferenceResponse([pb.Tensor("text_output", text)])]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    for name, program in {"gauged": GAUGED, "spare": GAUGED, "broken": "raise ValueError('no weights')"}.items():
        write_model(folder / "models", name, TEXT, {"1/model.py": program})
    (folder / "keys").write_text(f"administration {ADMIN}\ninference {USER}\n")
    flags = ("--model-control-mode=explicit", "--load-model=gauged", f"--api-key-file={folder}/keys", "--frontends=2")
    with ServerProcess(folder / "models", *flags) as server:
        yield server


def ask(server, method, path, key=ADMIN, headers=(), **options):
    headers = dict(headers) | ({"authorization": f"Bearer {key}"} if key else {})
    return httpx.request(method, f"http://{server.http}{path}", headers=headers, timeout=120, **options)


def test_readiness_is_open_and_the_metrics_need_a_key(server):
    assert ask(server, "GET", "/health/ready", None).status_code == 200
    assert ask(server, "GET", "/metrics", None).status_code == 401
    page = ask(server, "GET", "/metrics", USER)
    assert page.headers["content-type"].startswith("text/plain")
    assert 'nv_inference_request_success{model="gauged"' in page.text


@pytest.mark.parametrize("flag", ["--allow-metrics=false", "--metrics-address=127.0.0.1"])
def test_metrics_that_are_kept_off_the_port_stay_off_it_and_a_failed_load_is_not_ready(tmp_path, flag):
    write_model(tmp_path, "empty", 'backend: "python"', {"1/other": ""})
    with ServerProcess(tmp_path, flag, "--exit-on-error=false") as server:
        assert ask(server, "GET", "/metrics").status_code == 404
        assert ask(server, "GET", "/health/ready").status_code == 400


def test_an_administrator_loads_and_unloads(server):
    def change(action, key=ADMIN):
        return ask(server, "POST", f"/v1/models/spare/{action}", key)

    assert [change(action, USER).status_code for action in ("load", "unload")] == [403, 403]
    assert (change("unload").status_code, change("unload").json()["detail"]) == (400, "model 'spare' is not loaded")
    assert change("load").json().items() >= {"id": "spare", "object": "model"}.items()
    assert ask(server, "GET", "/v1/models/spare", USER).json()["ready"]
    again = change("load")
    assert (again.status_code, again.json()["error"]["message"]) == (400, "model 'spare' is already loaded")
    assert change("unload").json() == {"status": "success", "model": "spare"}
    assert ask(server, "GET", "/v2/models/spare/ready").status_code == 400


@pytest.mark.parametrize(("model", "words"), [("broken", "no weights"), ("absent", "absent")])
def test_a_load_that_fails_says_why(server, model, words):
    reply = ask(server, "POST", f"/v1/models/{model}/load")
    assert reply.status_code == 400 and words in reply.json()["detail"]


def test_outside_explicit_mode_nothing_is_unloaded(openai_server):
    reply = ask(openai_server, "POST", "/v1/models/shout/unload")
    assert reply.status_code == 400 and "--model-control-mode=explicit" in reply.json()["detail"]


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_the_load_report(server, route):
    def report(format, *caches):
        path, headers = f"/v2/models/gauged/{route}", {"endpoint-load-metrics-format": format} if format else {}
        for _ in range(2):  # The first sets the gauges.
            reply = ask(server, "POST", path, USER, headers, json={"text_input": json.dumps(caches)})
        assert reply.status_code == 200
        return reply.headers.get("endpoint-load-metrics")

    own, second, other = {"model": "gauged"}, {"model": "gauged", "instance": "1"}, {"model": "other"}
    full = {"used": 9, "max": 9, "tokens_per": 8}
    assert report("json", (own, {"used": 0, "max": 0}), (second, dict.fromkeys(full, 0)), (other, full)) is None
    assert report("text", (own, {"used": 1, "max": 3, "tokens_per": 64})) == (
        "TEXT named_metrics.kv_cache_utilization=0.333333, named_metrics.max_token_capacity=192"
    )
    assert report("json", (second, {"used": 1, "max": 5, "tokens_per": 8})) == (
        'JSON {"named_metrics":{"kv_cache_utilization":0.25,"max_token_capacity":232}}'
    )
    assert [report("binary"), report(""), report("json", (own, {"used": float("nan")}))] == [None] * 3
