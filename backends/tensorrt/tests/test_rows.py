import numpy as np
import pytest
from support.gpu_doubles.fixtures import HARDWARE, GpuServer
from support.tensorrt_models import DOUBLE, graph, rows

from despina.testing import write_model
from despina.testing.protocols import ask, http_client

CENTRE = graph(
    "g (float[N, 3] x) => (float[N, 3] y) { axes = Constant<value_ints=[0]>() m = ReduceMean(x, axes) y = Sub(x, m) }"
)


@pytest.mark.parametrize("hardware", HARDWARE)
def test_only_independent_rows_are_joined(tmp_path, hardware):
    for name, model in {"double": DOUBLE, "centre": CENTRE}.items():
        write_model(tmp_path / "models", name, 'backend: "tensorrt"', {"1/model.onnx": model})
    with GpuServer(hardware, tmp_path / "models") as server, http_client(server) as client:
        assert ["dynamic_batching" in client.get_model_config(name) for name in ("double", "centre")] == [True, False]
        sent = [rows(count) for count in (1, 2, 1, 4)]
        for x, answer in zip(sent, ask(server, "grpc", "centre", [({"x": x}, ()) for x in sent]), strict=True):
            np.testing.assert_allclose(answer["y"], x - x.mean(0))
