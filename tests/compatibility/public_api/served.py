"""Facts that a running server shows: its routes and metrics, and the reports that the commands write."""

import contextlib
import csv
import io
import json
import re
import tempfile
from pathlib import Path

import httpx
from compatibility.public_api.settings import in_source
from support.onnx_models import identity, onnx_file
from support.watched import TENSORS, infer, stream, write_family, write_stream

from despina import cli
from despina.builtin.rollouts.rollout import Rollout
from despina.schema import SERVICE
from despina.testing import ServerProcess, write_model

_EVERYTHING = (
    "--cache-config=local,size=1000000",
    "--metrics-config=summary_latencies=true",
    "--metrics-config=histogram_latencies=true",
    "--allow-gpu-metrics=false",
    "--log-access=true",
)
_CACHED = TENSORS + "instance_group [{kind: KIND_CPU}] response_cache {enable: true} dynamic_batching {}"
# Objects whose keys are the user's own names, and those that are Triton's to define.
_NAMED, _OPAQUE = {"steps", "outputs", "failures"}, {"config"}


def served_facts():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        repository = write_stream(write_family(folder / "models"))
        write_model(repository, "cached", _CACHED, onnx_file(identity("FP32", [None, 2])))
        with ServerProcess(repository, *_EVERYTHING) as server:
            infer(server, "cached")
            stream(server, 1)
            return _routes(server) | _metrics(server) | _reports(server, folder)


def _get(address, path):
    return httpx.get(f"http://{address}{path}", timeout=60).raise_for_status()


def _routes(server):
    facts = {f"route gRPC {method.full_name}": "" for method in SERVICE.methods}
    for path, operations in _get(server.http, "/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            route = f"route {method.upper()} {path}"
            facts[route] = f"group {operation['tags'][0]}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            facts |= {f"{route} takes {field}": "" for field in body.get("properties", ())}
    for path in ("/docs", "/openapi.json", "/ui/"):
        _get(server.http, path)
        facts[f"route GET {path}"] = "group public"
    return facts


def _metrics(server):
    # These need a GPU, vLLM, or some event.
    names = in_source(r'\(\s*"((?:nv|despina)_\w+)",\s*"(?:counter|gauge|histogram|summary)"', "core", "extensions/*")
    names |= {f"vllm:{name}" for name in in_source(r'\b(?:counter|gauge|histogram)\("(\w+)"', "backends/vllm")}
    facts = {f"metric {name}": "" for name in names}
    for family in _get(server.metrics, "/metrics").text.split("# TYPE ")[1:]:
        name, kind = family.split()[:2]
        labels = set(re.findall(r'(\w+)="', family)) - {"le", "quantile"}
        facts[f"metric {name}"] = kind + f" by {', '.join(sorted(labels))}" * bool(labels)
        facts |= {f"metric {name} reason={reason}": "" for reason in re.findall(r'reason="(\w+)"', family)}
    return facts


def _run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(list(map(str, arguments))) == 0, output.getvalue()
    return output.getvalue()


def _reports(server, folder):
    file, table, documents, facts = folder / "report.json", folder / "report.csv", [], {}
    for load in (["-m", "pipeline"], ["-m", "echo", "--request-rate-range=1000", "--streaming", "-i", "grpc"]):
        address = server.grpc if "grpc" in load else server.http
        _run("perf", "-u", address, *load, "--request-count=4", "--json", file, "-f", table)
        documents.append(("perf --json", json.loads(file.read_text())))
        facts |= {f"report perf -f {column}": "" for column in next(csv.reader(table.read_text().splitlines()))}
    _run("compare", server.http, server.http, "-m", "cached", "--samples=1", "--json", file)
    documents += [
        ("compare --json", json.loads(file.read_text())),
        ("check --json", json.loads(_run("check", folder / "models/cached", "--json", _EVERYTHING[0]))),
        ("rollout.json", json.loads(Rollout(1).encode())),
        ("rollout status", _get(server.http, "/v2/repository/models/cached/rollout").json()),
    ]
    httpx.post(f"http://{server.http}/v2/logging", json={"log_format": "JSON"}, timeout=60).raise_for_status()
    infer(server, "cached", id="named")
    server.wait_for_log('"request_id":"named"')
    documents += [("log", json.loads(line)) for line in server.log.splitlines() if '"request_id":"named"' in line]
    for title, document in documents:
        facts |= {f"report {title} {path[1:]}": "" for path in _paths(document)}
        # A new number for a format is a break, unless the old one is still read.
        facts |= {f"report {title} {key}": f"= {document[key]}" for key in ("version", "format") if key in document}
    return facts


def _paths(value, path=""):
    name = path.rpartition(".")[2]
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    elif isinstance(value, dict) and name not in _OPAQUE:
        for key, item in value.items():
            inner = f"{path}.{'*' if name in _NAMED else key}"
            yield inner
            yield from _paths(item, inner)
