"""Placement, metrics, ensembles and CUDA shared memory through a server: on the doubles, and on real GPUs."""

import collections
import gc
import re

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_array_equal
from prometheus_client.parser import text_string_to_metric_families
from support.gpu_doubles.fixtures import HARDWARE, GpuServer, on
from support.gpu_models import backend_for, write_gpu_model
from support.gpu_requirements import require
from support.tensorrt_models import DOUBLE, SPREAD, graph, rows, shapes
from tritonclient.utils import InferenceServerException, cuda_shared_memory

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import PROTOCOLS, ask, http_client

TENSORS = """max_batch_size: 8
    input { name: "x" data_type: TYPE_FP32 dims: 3 }
    output { name: "y" data_type: TYPE_FP32 dims: 3 }"""
OLD_AND_NEW = """
    input { name: "old" data_type: TYPE_FP32 dims: 3 }
    output { name: "new" data_type: TYPE_FP32 dims: 3 }"""
FIRST_GPU = "instance_group { kind: KIND_GPU gpus: 0 }"
PAIRED = "dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 20000000 }"
WHERE = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.place = f"{args['model_instance_kind']} {args['model_instance_device_id']}"

    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", np.array([self.place], object))]) for _ in requests]
"""
NEGATE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        values = (pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [pb.InferenceResponse([pb.Tensor("y", -x)]) for x in values]
"""


def chain(first, second):
    step = 'step {{ model_name: "{}" model_version: -1 input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'  # noqa: E501
    steps = step.format(first, "x", "between") + step.format(second, "between", "y")
    return f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {steps} }}'


def lay_out(repository, backend):
    for name, extra in {
        "everywhere": "",
        "double": FIRST_GPU,
        "twice": "instance_group { kind: KIND_GPU gpus: 0 count: 2 }",
        "paired": FIRST_GPU + PAIRED,
    }.items():
        write_gpu_model(backend, repository, name, f"{TENSORS} {extra}")
    if backend == "tensorrt":
        limits = shapes("shape:1x1", "shape:8x2", "shape:8x9")
        config = f'backend: "tensorrt" max_batch_size: 8 {FIRST_GPU} optimization {{ {limits} }}'
        write_model(repository, "spread", config, {"1/model.onnx": SPREAD})
    config = f'backend: "python" {TENSORS} instance_group {{ kind: KIND_CPU }}'
    write_model(repository, "negate", config, {"1/model.py": NEGATE})
    tensors = (
        'input { name: "x" data_type: TYPE_FP32 dims: [1, 3] } output { name: "y" data_type: TYPE_STRING dims: 1 }'
    )
    write_model(repository, "where", f'backend: "python" {tensors} {FIRST_GPU}', {"1/model.py": WHERE})
    for first, second in [("double", "twice"), ("paired", "paired"), ("double", "negate")]:
        write_model(repository, f"{first}_{second}", chain(first, second), {})


@pytest.fixture(scope="module", params=HARDWARE)
def server(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    lay_out(repository, backend_for(request.param))
    with GpuServer(request.param, repository, "--allow-client-shm=true") as server:
        yield server


def answers(server, model, *inputs, protocol="http"):
    return [answer["y"] for answer in ask(server, protocol, model, [({"x": x}, ()) for x in inputs])]


def samples(server, name):
    families = text_string_to_metric_families(httpx.get(f"http://{server.metrics}/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name.removesuffix("_total") == name]


def events(server, since=0):
    """What the doubles have done. Real GPUs do not say."""
    return collections.Counter(re.findall(r"GPU double: (.*)", server.log[since:]))


def test_a_model_that_names_no_kind_gets_an_instance_on_every_gpu(server):
    with http_client(server) as client:
        (group,) = client.get_model_config("everywhere")["instance_group"]
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_GPU", 1, list(range(len(server.uuids))))
    inputs = [rows(8) + number for number in range(64)]
    assert_array_equal(answers(server, "everywhere", *inputs), 2 * np.array(inputs))


def test_a_python_model_is_told_its_gpu(server):
    assert answers(server, "where", rows(1))[0].tolist() == [b"GPU 0"]


def test_gpu_metrics_have_a_series_for_each_gpu(server):
    total, used = (samples(server, f"nv_gpu_memory_{part}_bytes") for part in ("total", "used"))
    assert [sample.labels for sample in total] == [{"gpu_uuid": uuid} for uuid in server.uuids]
    assert 0 < used[0].value < total[0].value
    if server.hardware == "doubles":
        lines = httpx.get(f"http://{server.metrics}/metrics").text.splitlines()
        label = f'{{gpu_uuid="{server.uuids[1]}"}}'
        expected = [f"nv_gpu_utilization{label} 0.25", f"nv_gpu_power_limit{label} 700"]
        assert {*expected, f"nv_energy_consumption{label} 0", "# TYPE nv_energy_consumption counter"} <= set(lines)


def test_a_models_series_carry_the_uuid_of_its_gpu_if_it_has_just_one(server):
    def counts(model):
        found = samples(server, "nv_inference_count")
        return {sample.labels.get("gpu_uuid"): sample.value for sample in found if sample.labels["model"] == model}

    before = counts("twice")[server.uuids[0]]
    answers(server, "twice", rows(3))
    assert counts("twice")[server.uuids[0]] == before + 3
    assert set(counts("twice")) - {None} == {server.uuids[0]}
    assert set(counts("everywhere")) == {server.uuids[0] if len(server.uuids) == 1 else None}
    assert set(counts("negate")) == {None}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("model", "sizes"), [("double_twice", [2]), ("paired_paired", [1, 2])])
def test_ensemble_steps_hand_over_on_the_device(server, protocol, model, sizes):
    start, inputs = len(server.log), list(map(rows, sizes))
    for answer, x in zip(answers(server, model, *inputs, protocol=protocol), inputs, strict=True):
        assert_array_equal(answer, 4 * x)
    if server.hardware == "doubles":
        done = events(server, start)
        assert (done["run on GPU 0 profile 0"], done["copy host to device"], done["copy device to host"]) == (2, 1, 1)


def test_a_step_on_the_cpu_gets_a_copy(server):
    assert_array_equal(answers(server, "double_negate", rows(2))[0], -2 * rows(2))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_requests_with_different_shape_tensors_each_get_their_own_shape(server, protocol):
    if server.hardware == "real":
        require(["tensorrt"])
    cases = [(1, 2), (3, 2), (2, 5), (1, 9), (2, 2)]
    questions = [({"x": rows(count, 1), "shape": np.array([width])}, ()) for count, width in cases]
    for (count, width), answer in zip(cases, ask(server, protocol, "spread", questions), strict=True):
        assert_array_equal(answer["y"], rows(count, 1).repeat(width, 1), strict=True)


@pytest.fixture
def region(server):
    """Device memory of this process, with six floats at its start."""
    with on(server.hardware):
        region = cuda_shared_memory.create_shared_memory_region("region", 256, 0)
        cuda_shared_memory.set_shared_memory_region(region, [rows(2)])
        yield region
        # Both free their resources as they die, which must be while the doubles are there.
        region.__del__()
        del region._base_addr
        cuda_shared_memory._dlpack_stream.clear()
        gc.collect()


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("model", "factor"), [("double", 2), ("negate", -1)])
def test_cuda_shared_memory(server, region, protocol, model, factor):
    module = getattr(tritonclient, protocol)
    handle = cuda_shared_memory.get_raw_handle(region)

    def status():
        if protocol == "http":
            return [entry["byte_size"] for entry in client.get_cuda_shared_memory_status()]
        return [entry.byte_size for entry in client.get_cuda_shared_memory_status().regions.values()]

    def infer(output_offset):
        x, y = module.InferInput("x", [2, 3], "FP32"), module.InferRequestedOutput("y")
        x.set_shared_memory("region", 24)
        y.set_shared_memory("region", 24, output_offset)
        client.infer(model, [x], outputs=[y])

    with module.InferenceServerClient(getattr(server, protocol)) as client:
        with pytest.raises(InferenceServerException, match="the CUDA allocation has"):
            client.register_cuda_shared_memory("region", handle, 0, 1 << 40)
        client.register_cuda_shared_memory("region", handle, 0, 48)
        assert status() == [48]
        infer(24)
        with pytest.raises(InferenceServerException, match="region"):
            infer(25)
        client.unregister_cuda_shared_memory("region")
        assert status() == []
        with pytest.raises(InferenceServerException, match="region"):
            infer(24)
    assert_array_equal(
        cuda_shared_memory.get_contents_as_numpy(region, np.float32, [2, 2, 3]), [rows(2), factor * rows(2)]
    )


def test_pytorch_can_take_the_place_of_tensorrt_in_these_tests(tmp_path):
    """As it does on a real GPU that has no TensorRT."""
    lay_out(tmp_path, "pytorch")
    write_gpu_model("pytorch", tmp_path, "add_up", f"{TENSORS} {OLD_AND_NEW}", "add_up")
    flags = ("--device=cpu", "--hosting=thread")
    with ServerProcess(tmp_path, *flags) as server:
        assert_array_equal(answers(server, "double_twice", rows(2))[0], 4 * rows(2))
        (answer,) = ask(server, "http", "add_up", [({"x": rows(1), "old": 2 * rows(1)}, ())])
    assert_array_equal([answer["y"], answer["new"]], [-3 * rows(1), 3 * rows(1)])


def test_instances_go_to_the_gpus_that_they_name(tmp_path):
    for name, gpus in [("second", 1), ("absent", 2)]:
        config = f'backend: "tensorrt" instance_group {{ kind: KIND_GPU gpus: {gpus} count: 2 }}'
        write_model(tmp_path / "models", name, config, {"1/model.onnx": DOUBLE})
    write_model(tmp_path / "models", "plain", "instance_group { kind: KIND_CPU }", {"1/model.onnx": DOUBLE})
    with GpuServer("doubles", tmp_path / "models", "--exit-on-error=false") as server, http_client(server) as client:
        assert_array_equal(answers(server, "second", rows(1))[0], 2 * rows(1))
        assert client.get_model_config("plain")["backend"] == "onnxruntime"
        index = {entry["name"]: entry for entry in client.get_model_repository_index()}
    assert index["absent"]["state"] == "UNAVAILABLE"
    assert re.search(r"(?i)gpu.* 2\b", index["absent"]["reason"])
    on_gpus = {event: count for event, count in events(server).items() if "on GPU" in event}
    # The probe of rows runs the model too, as often as its speed allows.
    assert on_gpus.keys() == {"deserialize on GPU 1", "run on GPU 1 profile 0"}
    assert on_gpus["deserialize on GPU 1"] == 1


@pytest.mark.parametrize("hosting", ["thread", "process"])
def test_without_a_gpu_the_load_fails_in_a_sentence_and_the_server_lives(tmp_path, hosting):
    config = f'parameters {{ key: "despina.hosting" value {{ string_value: "{hosting}" }} }}'
    write_model(tmp_path, "plan", config, {"1/model.plan": b"any plan"})
    write_model(tmp_path, "other", None, {"1/model.onnx": DOUBLE})
    with ServerProcess(tmp_path, "--exit-on-error=false", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        assert_array_equal(answers(server, "other", rows(1))[0], 2 * rows(1))
        with http_client(server) as client:
            (reason,) = [entry["reason"] for entry in client.get_model_repository_index() if entry["name"] == "plan"]
    assert "TensorRT needs an NVIDIA GPU" in reason
    assert "Traceback" not in server.log


@pytest.mark.parametrize("hardware", HARDWARE[:1])  # A real kernel need not notice an index that is out of range.
def test_a_kernel_fault_fails_only_its_batch_and_the_worker_is_replaced(tmp_path, hardware):
    lookup = graph("g (int64[1] x) => (float[1] y) <float[2] table = {1, 2}> { y = Gather(table, x) }")
    write_model(tmp_path, "lookup", f'backend: "tensorrt" {FIRST_GPU}', {"1/model.onnx": lookup})
    write_model(tmp_path, "double", f'backend: "tensorrt" {TENSORS} {FIRST_GPU}', {"1/model.onnx": DOUBLE})
    with GpuServer(hardware, tmp_path) as server:
        assert len(psutil.Process(server.process.pid).children()) == 1
        with pytest.raises(InferenceServerException, match="'lookup_0_0' exited after a fatal CUDA error"):
            answers(server, "lookup", np.array([9]))
        assert_array_equal(answers(server, "double", rows(1))[0], 2 * rows(1))
        assert answers(server, "lookup", np.array([1]))[0].tolist() == [2]
        assert len(psutil.Process(server.process.pid).children()) == 2
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in server.log
