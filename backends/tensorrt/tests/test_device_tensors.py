import ctypes
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.tensorrt_models import DOUBLE, UP_TO_8, graph, infer, request, rows
from tritonclient.utils import _dlpack

from despina.backend import CudaTensor, Device, DeviceTensor, to_bfloat16


@pytest.fixture
def model(bench):
    return bench.load(bench.plan(DOUBLE, UP_TO_8))


def test_a_result_owns_its_memory_and_outlives_its_model(bench, model):
    results = [infer(model, True, x=rows(count))["y"] for count in (2, 2, 8, 1)]
    results[1] = infer(model, True, x=-rows(2))["y"][1:]
    infer(model, True, x=rows(2) + 100)
    bench.close()
    assert all(isinstance(result, DeviceTensor) for result in results)
    copies = []
    thread = threading.Thread(target=lambda: copies.extend(result.to_host() for result in results))
    thread.start()
    thread.join()
    for copy, expected in zip(copies, [rows(2), -rows(2)[1:], rows(8), rows(1)], strict=True):
        assert_array_equal(copy, 2 * expected, strict=True)


def test_slices_reshapes_and_joins_stay_on_the_device(model):
    tensor, expected = infer(model, True, x=rows(4))["y"], 2 * rows(4)
    cases = [
        (tensor[1:3], expected[1:3]),
        (tensor[3:3], expected[3:3]),
        (tensor[1:].reshape((-1, 1)), expected[1:].reshape(-1, 1)),
        (tensor[3:].concatenate([tensor[:2], tensor[2:3]]), expected[[3, 0, 1, 2]]),
    ]
    for view, values in cases:
        assert_array_equal(view.to_host(), values, strict=True)
    assert_array_equal(tensor[::2], expected[::2])
    assert_array_equal(tensor.concatenate([rows(1)]).to_host(), np.concatenate([expected, rows(1)]))
    with pytest.raises(ValueError, match="cannot reshape"):
        tensor.reshape((5, 3))


def test_a_batch_passes_between_gpus_without_the_host_and_reuses_memory(simulated):
    plan = simulated.plan(DOUBLE, UP_TO_8)
    first, second = simulated.load(plan), simulated.load(plan, device=Device("GPU", 1))
    for _ in range(2):
        simulated.machine.calls.clear()
        halves = first.execute([request(first, {"x": rows(n)}, keep_on_device=True) for n in (1, 3)])
        assert_array_equal(infer(second, x=halves[1]["y"])["y"], 4 * rows(3))
        del halves
    calls = simulated.machine.calls
    assert (calls["copy host to device"], calls["copy device to host"], calls["allocate"]) == (1, 1, 0)


@pytest.mark.parametrize(
    ("element", "values", "code"),
    [("float", rows(2), 2), ("bool", rows(2) > 3, 6), ("bfloat16", to_bfloat16(rows(2)), 4)],
)
def test_tritonclient_reads_the_capsule_which_keeps_the_memory(simulated, element, values, code):
    content = graph(f"g ({element}[N, 3] x) => ({element}[N, 3] y) {{ y = Identity(x) }}")
    tensor = infer(simulated.load(simulated.plan(content, UP_TO_8), device=Device("GPU", 1)), True, x=values)["y"]
    capsule = tensor[1:].__dlpack__(stream=None, max_version=(1, 0))
    del tensor
    simulated.close()
    header = _dlpack.get_managed_tensor(capsule).dl_tensor
    assert (header.device.device_type.value, header.device.device_id) == (2, 1)
    assert (header.dtype.type_code.value, header.dtype.bits) == (code, 8 * values.itemsize)
    assert header.shape[: header.ndim] == [1, 3]
    address = ctypes.cast(header.data, ctypes.c_void_p).value + header.byte_offset
    assert simulated.machine.view(address, values[1:].nbytes, 1).tobytes() == values[1:].tobytes()


def test_another_runtimes_strided_tensor_goes_through_the_host(simulated):
    class Transposed(DeviceTensor):
        values = rows(3).T
        shape, dtype = values.shape, values.dtype

        def __dlpack__(self, **options):
            return self.values.__dlpack__()

        def __dlpack_device__(self):
            return 2, 0

        def to_host(self):
            return self.values

    assert_array_equal(infer(simulated.load(simulated.plan(DOUBLE, UP_TO_8)), x=Transposed())["y"], 2 * rows(3).T)


@pytest.mark.gpu("pytorch")
def test_pytorch_takes_a_result_without_a_copy():
    import torch

    tensor = CudaTensor.empty((2, 3), np.dtype(np.float32), 0)
    torch.from_dlpack(tensor).copy_(torch.from_numpy(rows(2)))
    torch.cuda.synchronize()
    assert_array_equal(tensor.to_host(), rows(2))
