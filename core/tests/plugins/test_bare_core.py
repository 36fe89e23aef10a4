"""The core needs none of its built-in plugins to serve."""

from pathlib import Path

import httpx

from despina.discovery.manager import BUILT_IN
from despina.server.plugins import load_plugins
from despina.testing import ServerProcess, write_model

FAHRENHEIT = Path(__file__).parents[3] / "examples/models/fahrenheit"
CONFIG = """
backend: "python" max_batch_size: 4 dynamic_batching {}
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""
DOUBLE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        inputs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", 2 * x)]) for x in inputs]
"""


def test_with_every_built_in_disabled_a_server_serves_onnx_and_python_models(tmp_path):
    write_model(tmp_path, "double", CONFIG, {"1/model.py": DOUBLE})
    names = [plugin.name for plugin in load_plugins().plugins if plugin.origin == BUILT_IN]
    with ServerProcess(tmp_path, str(FAHRENHEIT), *(f"--disable-plugin={name}" for name in names)) as server:
        with httpx.Client(base_url=f"http://{server.http}", trust_env=False, timeout=60) as client:
            for model, name, expected in [("fahrenheit", "celsius", [68, 212]), ("double", "x", [40, 200])]:
                body = {"inputs": [{"name": name, "datatype": "FP32", "shape": [2, 1], "data": [20, 100]}]}
                assert client.post(f"/v2/models/{model}/infer", json=body).json()["outputs"][0]["data"] == expected
            assert client.get("/v2/health/ready").status_code == 200
            assert f"disabled plugins: {', '.join(names)}" in client.get("/docs").json()["error"]
        assert (server.grpc, server.metrics) == ("", "")
        assert server.stop() == 0
    assert "Traceback" not in server.log
