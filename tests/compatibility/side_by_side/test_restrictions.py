"""A server that keeps its models as they are, and restricts groups of its API."""

import pytest
from compatibility.side_by_side import models
from compatibility.side_by_side.asking import SERVICE, Call, Http, Stream, infer_call
from compatibility.side_by_side.harness import start_pair

from despina.testing import write_model

GROUPS = "health,metadata,inference,shared-memory,model-config,model-repository,statistics,trace,logging"
ROUTES = {
    "GET": (
        *("", "/health/live", "/health/ready", "/logging", "/trace/setting", "/models/stats"),
        *(f"/models/probe{suffix}" for suffix in ("", "/ready", "/config", "/stats", "/trace/setting")),
        *(f"/{kind}sharedmemory/status" for kind in ("system", "cuda")),
    ),
    "POST": (
        *(f"/models/probe/{action}" for action in ("infer", "generate", "generate_stream")),
        *(f"/repository/{action}" for action in ("index", "models/probe/load", "models/probe/unload")),
        "/systemsharedmemory/unregister",
    ),
}
KEY = [("triton-grpc-protocol-door", "open")]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    repository = tmp_path_factory.mktemp("restricted")
    config, methods = models.LOADED["probe"]
    write_model(repository, "probe", f'backend: "python" {config}', {"1/model.py": models.source(methods)})
    flags = (f"--{flag}={GROUPS}:door=open" for flag in ("http-restricted-api", "grpc-restricted-protocol"))
    with start_pair(repository, *flags) as pair:
        yield pair


def test_routes_need_the_header(both):
    for method, paths in ROUTES.items():
        for path in paths:
            both(Http(method, f"/v2{path}", b""), 403)
    both(Http("GET", "/v2/models/probe", headers={"door": "shut"}), 403)
    both(Http("GET", "/v2/models/probe", headers={"Door": "open"}), 200)


def test_methods_need_the_metadata(both):
    for method in sorted({*SERVICE.methods_by_name} - {"ModelStreamInfer"}):
        both(Call(method), "UNAVAILABLE")
    both(Stream(infer_call("probe")), "UNAVAILABLE")
    both(infer_call("probe", metadata=[("door", "open")]), "UNAVAILABLE")
    both(infer_call("probe", metadata=KEY), "OK")


def test_loading_needs_explicit_mode(both):
    for action in ("load", "unload"):
        both(Http("POST", f"/v2/repository/models/probe/{action}", b"", {"door": "open"}), 503)
        both(Call(f"RepositoryModel{action.title()}", KEY, model_name="probe"), "UNAVAILABLE")
