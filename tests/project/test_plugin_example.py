"""examples/plugin works as an installed package. It goes into a folder that only these servers see."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from despina.testing import ServerProcess, write_model
from despina.testing.rig import wait_until

ROOT = Path(__file__).parents[2]
FAHRENHEIT = ROOT / "examples/models/fahrenheit"
README = (ROOT / "examples/plugin/README.md").read_text(encoding="utf-8")
CONFIG = """
backend: "python" instance_group { count: 1 kind: KIND_CPU }
input { name: "x" data_type: TYPE_INT32 dims: -1 }
output { name: "y" data_type: TYPE_INT32 dims: 1 }
parameters { key: "despina.shortest_first_us" value { string_value: "100000000" } }
"""
# It answers with the request's place in line. A request that starts with 1 holds it until the test opens the gate.
COUNTER = """
import os, pathlib, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    count = 0

    def execute(self, requests):
        (request,) = requests
        first = pb.get_input_tensor_by_name(request, "x").as_numpy()[0]
        if first < 0:
            raise ValueError("negative")
        if first == 1:
            self.count = 0
            print("at the gate", flush=True)
            while not pathlib.Path(os.environ["GATE"]).exists():
                time.sleep(0.01)
        self.count += 1
        return [pb.InferenceResponse([pb.Tensor("y", np.int32([self.count]))])]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", folder]
    subprocess.run([sys.executable, "-m", *install, ROOT / "examples/plugin"], check=True)
    return folder


@pytest.fixture(scope="module")
def tokens(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        from despina_example import signed_tokens

        return signed_tokens


def despina(site, *arguments, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, "-m", "despina", *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=120)


def archive(path, *models):
    zipfile.main(["-c", str(path), *map(str, models)])
    return f"zip://{path}"


@pytest.fixture(scope="module", params=["--frontends=1", "--frontends=2"])
def server(request, site, tokens, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    counter = write_model(folder, "counter", CONFIG, {"1/model.py": COUNTER})
    (folder / "secret").write_text(secret := "s" * 32)
    (folder / "tmp").mkdir()
    flags = [f"--token-secret-file={folder}/secret", f"--audit-log={folder}/audit", "--status-port=0", request.param]
    flags += ["--model-control-mode=explicit", "--load-model=*"]
    environment = {"PYTHONPATH": str(site), "GATE": str(folder / "gate"), "TMPDIR": str(folder / "tmp")}
    with ServerProcess(archive(folder / "models.zip", counter, FAHRENHEIT), *flags, env=environment) as server:
        server.folder = folder
        server.token = lambda *groups, seconds=3600: tokens.make_token(secret, groups, int(time.time()) + seconds)
        yield server
        assert server.stop() == 0
    assert list((folder / "tmp").glob("despina-zip-*")) == []


def call(server, path, token, body=None, port="http"):
    url = f"http://{getattr(server, port)}{path}"
    method = "GET" if body is None else "POST"
    return httpx.request(method, url, json=body, headers={"X-Token": token}, trust_env=False, timeout=60)


def convert(server, token, model="fahrenheit"):
    return call(server, f"/v2/models/{model}/generate", token, {"celsius": 100})


def inputs(values):
    return [tritonclient.grpc.InferInput("x", [len(values)], "INT32").set_data_from_numpy(np.int32(values))]


def test_it_does_nothing_unless_asked(site):
    with ServerProcess(FAHRENHEIT, env={"PYTHONPATH": str(site)}) as server:
        assert convert(server, "").json()["fahrenheit"] == 212
    assert "Started status" not in server.log and "cannot be used" not in server.log


def test_its_plugins_are_listed(site):
    listing = despina(site, "plugins")
    assert listing.returncode == 0
    rows = dict(re.findall(r"(\w+) +despina-example 0.1.0 +(.*)", listing.stdout))
    assert rows.keys() == set(re.findall(r"^\| \[`(\w+)`", README, re.MULTILINE))
    assert rows["zip_archives"].startswith("Model repositories in zip files")


def test_the_readmes_commands_work(site, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in re.findall(r"^python .*", README, re.MULTILINE):
        subprocess.run(sys.executable + line.removeprefix("python"), shell=True, cwd=tmp_path, check=True)
    token = despina(site, *re.search(r"\$\(despina (.*)\)", README)[1].split(), cwd=tmp_path).stdout.strip()
    url, *flags = re.search(r"^despina serve (.*)", README, re.MULTILINE)[1].replace("8003", "0").split()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        with ServerProcess(url, *flags, env={"PYTHONPATH": str(site)}) as server:
            assert convert(server, token).json()["fahrenheit"] == 212
    assert json.loads((tmp_path / "audit.jsonl").read_text())["model"] == "fahrenheit"


def test_short_requests_overtake_long_ones(server):
    token, places, done = server.token("inference", "metrics"), {}, threading.Semaphore(0)

    def send(client, name, values):
        def answered(result, error):
            places[name] = error.status() if error else result.as_numpy("y").item()
            done.release()

        return client.async_infer("counter", inputs(values), answered, headers={"x-token": token})

    def wait_for_queue(length):
        pattern = rf'nv_inference_pending_request_count{{model="counter".*}} {length}\n'
        wait_until(lambda: re.search(pattern, call(server, "/metrics", token, port="metrics").text), "the queue")

    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        calls = [send(client, "gate", [1])]
        server.wait_for_log("at the gate")
        for count, length in enumerate([30, 10, 20, 5], 1):
            calls.append(send(client, length, [0] * length))
            wait_for_queue(count)
        calls[-1].cancel()
        wait_for_queue(3)
        (server.folder / "gate").touch()
        assert all(done.acquire(timeout=60) for _ in calls)
    assert places == {"gate": 1, 10: 2, 20: 3, 30: 4, 5: "StatusCode.CANCELLED"}


def test_the_scheduler_refuses_a_config_whose_batching_it_would_ignore(server):
    token = server.token("model-repository", "model-config")
    config = call(server, "/v2/models/fahrenheit/config", token).json()
    config |= {"dynamic_batching": {}, "parameters": {"despina.shortest_first_us": {"string_value": "1"}}}
    refusal = call(
        server, "/v2/repository/models/fahrenheit/load", token, {"parameters": {"config": json.dumps(config)}}
    )
    assert "cannot be used with 'dynamic_batching'" in refusal.json()["error"]


def test_an_archive_may_be_replaced_or_damaged_while_it_is_served(server):
    token, path = server.token("model-repository", "inference"), server.folder / "models.zip"
    original = path.read_bytes()
    with zipfile.ZipFile(path, "a") as file:
        file.write(FAHRENHEIT / "1/model.onnx", "added/1/model.onnx")
        file.writestr("added/../../escaped", "")
    assert call(server, "/v2/repository/models/added/load", token, {}).status_code == 200
    assert not (server.folder / "tmp/escaped").exists()
    path.write_bytes(original[:100])
    assert f"cannot read zip://{path}" in call(server, "/v2/repository/models/added/load", token, {}).json()["error"]
    assert convert(server, token, "added").json()["fahrenheit"] == 212
    path.write_bytes(original)


def test_a_token_opens_only_its_groups(server):
    good = server.token("inference")
    assert convert(server, good).json()["fahrenheit"] == 212
    assert convert(server, server.token("metadata")).status_code == 403
    forged = server.token("metadata").replace("metadata", "inference")
    for bad in ("", "nonsense", forged, server.token("inference", seconds=-1)):
        assert convert(server, bad).status_code == 401
    assert call(server, "/metrics", good, port="metrics").status_code == 403
    assert call(server, "/v2/health/ready", "").status_code == 200
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        assert client.infer("counter", inputs([0]), headers={"x-token": good}).as_numpy("y").size == 1
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("counter", inputs([0]))


def test_a_token_that_has_been_approved_still_expires(server):
    # One connection, so one process, which remembers its approval.
    with httpx.Client(base_url=f"http://{server.http}", trust_env=False, timeout=60) as client:

        def status():
            return client.post("/v2/models/fahrenheit/generate", json={"celsius": 0}).status_code

        def approved():
            client.headers["X-Token"] = server.token("inference", seconds=1)
            return status() == 200

        wait_until(approved, "a token to be approved")
        wait_until(lambda: status() == 401, "the token to expire")


def test_the_audit_log_has_each_outcome(server):
    token, file = server.token("inference"), server.folder / "audit"
    for id, value in [('audited\n"good"', 0), ("audited bad", -1)]:
        tensor = {"name": "x", "datatype": "INT32", "shape": [1], "data": [value]}
        call(server, "/v2/models/counter/infer", token, {"id": id, "inputs": [tensor]})
    wait_until(lambda: "audited bad" in file.read_text(), "the line")
    lines = [json.loads(line) for line in file.read_text().splitlines() if "audited" in line]
    assert [(line["id"], line["model"], line["outcome"]) for line in lines] == [
        ('audited\n"good"', "counter", "OK"),
        ("audited bad", "counter", "INTERNAL"),
    ]


def status_word(server):
    host, port = re.search(r"Started status at (\S+):(\d+)", server.log).groups()
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_the_status_port_says_up(server):
    assert status_word(server) == b"up\n"


def test_the_status_port_says_down_while_a_model_has_failed(site, tmp_path):
    write_model(tmp_path, "broken", None, {"1/model.onnx": "no model"})
    with ServerProcess(tmp_path, "--status-port=0", "--exit-on-error=false", env={"PYTHONPATH": str(site)}) as server:
        assert status_word(server) == b"down\n"
