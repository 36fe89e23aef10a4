"""I/O binding and device tensors. The tests marked `gpu` also need the `gpu` extra in place of `cpu`."""

import numpy as np
import pytest
from support.onnx_models import add_sub, gemm, identity, onnx_file

from despina.backend import to_bfloat16
from despina.testing.protocols import ask
from despina_onnxruntime.binding import BoundRun
from despina_onnxruntime.session import shared_session

A, B = np.float32([[1, 2], [3, 4]]), np.float32([[10, 20], [30, 40]])
ON_GPU = "instance_group { kind: KIND_GPU count: 2 }"


def test_a_later_bound_run_leaves_earlier_results_alone(make_context):
    run = BoundRun(shared_session(make_context(add_sub([None, 2]))), None)
    first = run({"a": A.T, "b": B}, ("difference", "sum"))
    run({"a": B, "b": B}, ("difference", "sum"))
    np.testing.assert_array_equal(first["sum"], A.T + B)
    np.testing.assert_array_equal(first["difference"], A.T - B)


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_gpu_instance_answers(loader, protocol):
    name = loader.load(onnx_file(gemm(B, np.float32([1, 2]))), ON_GPU)
    np.testing.assert_allclose(ask(loader.server, protocol, name, [({"x": A}, ())])[0]["y"], A @ B + [1, 2], rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("datatype", "x"),
    [("BOOL", A > 2), ("BF16", to_bfloat16(A)), ("BYTES", np.array([["é".encode(), b""]], object))],
)
def test_datatypes_that_numpy_or_a_gpu_lacks(loader, datatype, x):
    assert (
        loader.infer(loader.load(onnx_file(identity(datatype, [None, 2])), ON_GPU), {"x": x})["y"].tolist()
        == x.tolist()
    )
