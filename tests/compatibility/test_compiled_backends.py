"""A model for a backend that is compiled for Triton is refused with the way forward, and the others serve."""

import pytest
from support.loader import floats, tensors
from support.onnx_models import identity, onnx_file

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import ask, http_client

TENSORS = tensors("input", "x") + tensors("output", "y")
ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""
REFUSED = {
    "llama": ('backend: "tensorrtllm"', {"1/rank0.engine": "engine"}, 'backend: "vllm"'),
    "t5": ('backend: "fastertransformer"', {}, 'backend: "vllm"'),
    "decode": ('backend: "dali"', {"1/model.dali": "pipeline"}, "nvidia.dali in a Python model"),
    "by_platform": ('platform: "dali"', {"1/model.dali": "pipeline"}, "nvidia.dali in a Python model"),
    "in_house": ('backend: "ranker"', {"1/libtriton_ranker.so": "library"}, "from a Python model"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name, (config, files, _) in REFUSED.items():
        write_model(repository, name, config + TENSORS, files)
    write_model(repository, "misspelt", 'backend: "onnxruntim"', onnx_file(identity("FP32", [2])))
    write_model(repository, "onnx", None, onnx_file(identity("FP32", [2])))
    write_model(repository, "rewritten", 'backend: "dali"' + TENSORS, {"1/model.py": ECHO})
    with ServerProcess(repository, "--exit-on-error=false") as server:
        yield server


def reason(server, name):
    with http_client(server) as client:
        (entry,) = [entry for entry in client.get_model_repository_index() if entry["name"] == name]
    assert entry["state"] == "UNAVAILABLE"
    return entry["reason"]


@pytest.mark.parametrize("name", REFUSED)
def test_the_refusal_gives_the_way_forward(server, name):
    found = reason(server, name)
    assert "config.pbtxt:1" in found and "is compiled for Triton" in found
    assert REFUSED[name][2] in found and "or write a backend" in found
    assert "did you mean" not in found and "pip install" not in found


def test_a_misspelt_name_is_not_taken_for_one(server):
    assert "did you mean 'onnxruntime'?" in reason(server, "misspelt")


@pytest.mark.parametrize("name", ["onnx", "rewritten"])
def test_other_models_serve_and_so_does_a_script_under_the_old_name(server, name):
    assert ask(server, "http", name, [({"x": floats(1, 2)}, ())])[0]["y"].tolist() == [1, 2]
