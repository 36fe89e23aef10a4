"""`--device=cpu`, for a repository whose configs were written for GPUs."""

import json
import subprocess
import sys

import pytest
from support.loader import floats
from support.onnx_models import identity, onnx_file
from support.python_models import TENSORS, get, post, source

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import ask

SEEING = """
@staticmethod
def auto_complete_config(config):
    groups = config.as_dict()["instance_group"]
    assert all(group["kind"] == "KIND_CPU" for group in groups)
    groups.append({"kind": "KIND_GPU", "gpus": [1]})
    return config

def initialize(self, args):
    config = json.loads(args["model_config"])
    groups = [(group["kind"], group["count"], group["gpus"]) for group in config["instance_group"]]
    self.seen = [args["model_instance_kind"], groups, os.environ["CUDA_VISIBLE_DEVICES"]]

def execute(self, requests):
    return [answer(Y=np.array([json.dumps(self.seen)], object))]
"""
TENSORRT = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'
GROUPS = {
    "gpu": "instance_group { kind: KIND_GPU }",
    "listed": f"instance_group {{ kind: KIND_GPU gpus: [0, 3] count: 2 }} {TENSORRT}",
    "automatic": "instance_group { gpus: [0] count: 1 }",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, config in GROUPS.items():
        write_model(root, name, config, onnx_file(identity("FP32", [2])))
    config = f'backend: "python" {TENSORS} instance_group {{ kind: KIND_MODEL }}'
    write_model(root, "seeing", config, {"1/model.py": source(SEEING)})
    return root


@pytest.fixture(scope="module")
def server(repository):
    with ServerProcess(repository, "--device=cpu", "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


def groups(server, name):
    config = get(server, f"models/{name}/config").json()
    return [(group["kind"], group["count"], group["gpus"]) for group in config["instance_group"]]


@pytest.mark.parametrize(("name", "count"), [("gpu", 1), ("listed", 2), ("automatic", 1)])
def test_a_model_serves_and_its_config_says_cpu(server, name, count):
    assert ask(server, "http", name, [({"x": floats(1, 2)}, ())])[0]["y"].tolist() == [1, 2]
    assert groups(server, name) == [("KIND_CPU", count, [])]


def test_a_python_model_sees_only_the_cpu(server):
    seen = json.loads(post(server, "models/seeing/generate", X=1).json()["Y"])
    assert seen == ["CPU", [["KIND_CPU", 1, []]] * 2, ""]


def test_a_config_in_a_load_request_is_moved_too(server):
    config = json.dumps({"instance_group": [{"kind": "KIND_GPU", "count": 3}]})
    assert post(server, "repository/models/gpu/load", parameters={"config": config}).is_success
    assert groups(server, "gpu") == [("KIND_CPU", 3, [])]


def test_without_a_gpu_the_fault_names_the_flag_and_the_flag_clears_it(repository, monkeypatch):
    def faults(*flags):
        command = [sys.executable, "-m", "despina", "check", *(repository / name for name in GROUPS), "--json", *flags]
        return [model["faults"] for model in json.loads(subprocess.run(command, capture_output=True).stdout)["models"]]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert ["--device=cpu" in fault for (fault,) in faults()] == [True] * 3
    assert faults("--device=cpu") == [[]] * 3
