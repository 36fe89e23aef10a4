"""`--disable-plugin=cuda`, on a machine that has GPUs."""

from support.gpu_doubles.fixtures import GpuServer
from support.python_models import TENSORS, infer, outputs, post, write_puppet

ON_DEVICE = """
from despina.backend import CudaTensor
response = pb.InferenceResponse([pb.Tensor.from_dlpack("Y", CudaTensor.copy(x + 1, 0))])
"""


def test_there_are_no_gpus_and_a_device_tensor_goes_through_the_host(tmp_path):
    write_puppet(tmp_path, "plain")
    write_puppet(tmp_path, "placed", TENSORS + " instance_group { kind: KIND_GPU }")
    flags = ("--disable-plugin=cuda", "--model-control-mode=explicit", "--load-model=plain")
    with GpuServer("doubles", tmp_path, *flags) as server:
        error = post(server, "repository/models/placed/load").json()["error"]
        assert "no GPUs are available" in error
        assert "disabled plugins: cuda" in error
        assert outputs(infer(server, "plain", [3], plain=ON_DEVICE)) == {"Y": [4]}
