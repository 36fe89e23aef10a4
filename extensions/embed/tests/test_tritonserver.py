"""The modules `tritonserver` and `tritonfrontend`, used as a program that was written for Triton uses them."""

import asyncio
import gc
import json
import os
import queue
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pydantic
import pytest
import tritonclient.grpc
import tritonserver
from support.triton import wait_until
from tritonfrontend import KServeGrpc, KServeHttp, Metrics
from tritonserver import (
    DataType,
    InstanceGroupKind,
    InvalidArgumentError,
    MemoryType,
    ModelControlMode,
    ModelLoadDeviceLimit,
    Tensor,
)

from despina.backend import BFLOAT16, DLTensor, to_bfloat16

ROOT = Path(__file__).parents[3]
X = np.float32([1, 2, 3])
ROWS = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(scope="module")
def server(repository):
    server = tritonserver.Server(
        model_repository=str(repository),
        server_id="mine",
        model_control_mode=ModelControlMode.EXPLICIT,
        startup_models=["double", "sequence", "count", "onnx"],
    )
    yield server.start(wait_until_ready=True)
    server.stop()


class Foreign:
    """Another library's tensor: DLPack is all that it offers."""

    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


def seen(response):
    first, *rest = response.outputs["seen"].to_string_array().tolist()
    return [*json.loads(first), *rest]


def test_a_request_carries_its_fields_and_its_response_outlives_it(server):
    model = server.model("double")
    parameters = {"word": "é", "number": -3, "fraction": 0.5, "switch": True}
    [response] = model.infer(inputs={"x": X, "text": ["straße", b"a\0"]}, request_id="7", parameters=parameters)
    assert (response.final, response.error, response.request_id) == (True, None, "7")
    assert response.model is model and model.version == 1
    assert seen(response)[:5] == ["7", 0, 0, parameters, "STRAßE"]
    assert response.outputs["seen"].to_bytes_array()[2] == b"A\0"
    tensor = response.outputs["y"]
    assert (tensor.data_type, tensor.shape, tensor.size, tensor.memory_type) == (DataType.FP32, [3], 12, MemoryType.CPU)
    y = np.from_dlpack(tensor)
    assert y.ctypes.data == tensor.data_ptr
    del response, tensor
    gc.collect()
    np.testing.assert_array_equal(y, X * 2, strict=True)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, Tensor.from_dlpack, Foreign, list])
def test_every_form_of_input(server, form):
    [response] = server.model("onnx").infer(inputs={"x": form(ROWS)})
    np.testing.assert_array_equal(np.from_dlpack(response.outputs["y"]), ROWS, strict=True)


@pytest.mark.parametrize(
    ("name", "fields", "kind", "words"),
    [
        ("absent", {"inputs": {"x": X}}, tritonserver.NotFoundError, "unknown model"),
        ("double", {"inputs": {"x": X.astype(float)}}, InvalidArgumentError, "data-type is 'FP64'"),
        ("double", {}, InvalidArgumentError, "missing required"),
        ("double", {"inputs": {"x": 3}}, InvalidArgumentError, "input 'x': a int is not a tensor"),
        ("double", {"inputs": {"x": [[1], []]}}, InvalidArgumentError, "input 'x': the list is not a tensor"),
        ("double", {"inputs": {"x": X}, "parameters": {"a": [1]}}, InvalidArgumentError, "parameter 'a'"),
        ("double", {"inputs": {"x": X}, "priority": -1}, InvalidArgumentError, "priority"),
        ("double", {"inputs": {"x": X}, "output_memory_type": "tpu"}, InvalidArgumentError, "not a device"),
        ("double", {"inputs": {"x": X}, "response_queue": []}, InvalidArgumentError, "SimpleQueue"),
        ("sequence", {"inputs": {"x": X}, "correlation_id": 99}, InvalidArgumentError, "START"),
    ],
)
def test_a_refusal_comes_from_the_call_itself(server, name, fields, kind, words):
    with pytest.raises(kind, match=words):
        server.model(name).infer(**fields)


def test_a_failure_is_raised_with_its_response_or_yielded(server):
    request = server.model("double").create_request(inputs={"x": X}, parameters={"fail": True})
    responses = request.model.infer(request)
    with pytest.raises(tritonserver.UnsupportedError, match="failed as asked") as caught:
        next(responses)
    assert caught.value.args[-1].final and list(responses) == []
    [response] = request.model.infer(request, raise_on_error=False)
    assert isinstance(response.error, tritonserver.UnsupportedError)
    with pytest.raises(InvalidArgumentError, match="cannot move the outputs to GPU"):
        next(server.model("onnx").infer(inputs={"x": ROWS}, output_memory_type="GPU:63"))


def test_sequences(server):
    model = server.model("sequence")
    steps = [next(model.infer(inputs={"x": X}, correlation_id=5, flags=flags)) for flags in (1, 0, 2)]
    assert [seen(step)[1:3] for step in steps] == [[5, 1], [5, 0], [5, 2]]


def test_a_stream_ends_with_its_bare_flag_and_fills_a_queue_unread(server):
    arrived = queue.SimpleQueue()
    responses = server.model("count").infer(inputs={"count": np.int32([100])}, response_queue=arrived)
    queued = [arrived.get(timeout=60) for _ in range(101)]
    assert [np.from_dlpack(each.outputs["number"]).item() for each in queued[:-1]] == list(range(100))
    assert (queued[-1].final, queued[-1].outputs) == (True, {})
    assert list(map(id, responses)) == list(map(id, queued))


def test_cancelling_runs_to_a_final_response(server, tmp_path):
    fields = {"inputs": {"x": X}, "parameters": {"hold": str(tmp_path / "held")}}
    responses = server.model("double").infer(**fields)
    wait_until((tmp_path / "held").exists)
    responses.cancel()
    with pytest.raises(tritonserver.UnknownError):
        next(responses)

    async def cancelled():
        responses = server.model("double").async_infer(raise_on_error=False, **fields)
        responses.cancel()
        return [(response.final, type(response.error)) async for response in responses]

    assert asyncio.run(cancelled()) == [(True, tritonserver.UnknownError)]


@pytest.mark.parametrize("room", [0, 1])
def test_async_iteration_and_its_queue(server, room):
    async def main():
        arrived = asyncio.Queue(room)
        responses = server.model("count").async_infer(inputs={"count": np.int32([5])}, response_queue=arrived)
        iterated = [response async for response in responses]
        assert [id(await arrived.get()) for _ in iterated] == list(map(id, iterated))
        return [np.from_dlpack(each.outputs["number"]).item() for each in iterated if not each.final]

    assert asyncio.run(main()) == [0, 1, 2, 3, 4]


def test_questions_about_the_server_and_its_models(server):
    assert server.live() and server.ready() and server.metadata()["name"] == "mine"
    onnx, count = server.model("onnx"), server.model("count", 1)
    assert onnx.ready() and not any(server.model(*each).ready() for each in [("absent",), ("",), ("onnx", 2)])
    assert onnx.metadata()["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert onnx.config()["max_batch_size"] == 8 and count.statistics()["model_stats"][0]["name"] == "count"
    assert [each.batch_properties().name for each in (onnx, count)] == ["FIRST_DIM", "UNKNOWN"]
    assert [each.transaction_properties().name for each in (onnx, count)] == ["ONE_TO_ONE", "DECOUPLED"]
    models = server.models()
    assert ("onnx", 1) in models and ("spare", -1) in models and "onnx" not in models
    assert str(models["onnx", 1]) == "{'name': 'onnx', 'version': 1, 'state': 'READY'}" and models["onnx"].version == -1
    with pytest.raises(KeyError):
        server.models(exclude_not_ready=True)["spare"]


def test_model_control(server, repository, tmp_path):
    files = {"config": json.dumps({"backend": "onnxruntime"}), "file:1/model.onnx": b""}
    files["file:1/model.onnx"] = (repository / "onnx/1/model.onnx").read_bytes()
    assert server.load("sent", files).ready()
    server.unload("sent", wait_until_unloaded=True, polling_interval=0.01)
    assert server.models()["sent", 1].state == "UNAVAILABLE"
    with pytest.raises(InvalidArgumentError, match="unrecognized load parameter"):
        server.load("spare", {"config": 1})

    shutil.copytree(repository / "onnx", tmp_path / "folder")
    server.register_model_repository(str(tmp_path), {"folder": "renamed"})
    with pytest.raises(tritonserver.AlreadyExistsError):
        server.register_model_repository(str(tmp_path))
    assert next(server.load("renamed").infer(inputs={"x": ROWS})).outputs["y"].shape == [2, 4]
    server.unregister_model_repository(str(tmp_path))
    with pytest.raises(InvalidArgumentError):
        server.unregister_model_repository(str(tmp_path))
    with pytest.raises(tritonserver.UnavailableError):
        server.poll_model_repository()


def test_start_stop_and_start_again(repository, tmp_path):
    lines = []
    server = tritonserver.Server(
        tritonserver.Options(str(tmp_path), "mine", ModelControlMode.POLL),
        log_info=True,
        log_callback=lambda level, file, line, time, message: lines.append((level.name, message)) or 1 / 0,
        pinned_memory_pool_size=1,
    )
    for name in ("first", "second"):
        with pytest.raises(InvalidArgumentError, match="not started"):
            server.ready()
        assert server.start() is server
        with pytest.raises(InvalidArgumentError, match="already started"):
            server.start()
        with pytest.raises(tritonserver.UnsupportedError):
            server.register_model_repository(str(repository))
        shutil.copytree(repository / "onnx", tmp_path / name)
        server.poll_model_repository()
        responses = server.model(name).infer(inputs={"x": ROWS})
        server.stop()
        np.testing.assert_array_equal(np.from_dlpack(next(responses).outputs["y"]), ROWS)
    assert lines.count(("WARN", "the option pinned_memory_pool_size has no effect on Despina, and is ignored")) == 2


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"model_repository": []}, InvalidArgumentError),
        ({"model_repository": "/no/such/folder"}, tritonserver.InternalError),
        ({"model_load_device_limits": [ModelLoadDeviceLimit(InstanceGroupKind.GPU, 0, 2.0)]}, InvalidArgumentError),
        ({"model_repository": 3}, TypeError),
        ({"exit_timeout": "3"}, TypeError),
        ({"model_control_mode": "explicit"}, TypeError),
        ({"startup_models": "one"}, TypeError),
    ],
)
def test_options_fail_only_at_start(tmp_path, fields, kind):
    server = tritonserver.Server(**{"model_repository": str(tmp_path), **fields})
    with pytest.raises(kind):
        server.start()


def test_a_wait_for_readiness_can_run_out(tmp_path):
    (tmp_path / "broken/1").mkdir(parents=True)
    server = tritonserver.Server(model_repository=tmp_path, exit_on_error=False)
    with pytest.raises(tritonserver.UnavailableError):
        server.start(wait_until_ready=True, timeout=0)
    server.stop()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_tensors_share_memory_both_ways(dtype, shape):
    array = np.ones(shape, dtype)
    tensor = Tensor.from_dlpack(Foreign(array))
    back = np.from_dlpack(tensor)
    array[...] = 0
    np.testing.assert_array_equal(back, array, strict=True)
    assert tensor.to_host() is tensor.to_device("CPU") is tensor
    assert tritonserver.MemoryBuffer.from_dlpack(array).size == array.nbytes


def test_what_a_tensor_refuses():
    text = Tensor.from_string_array([["é", 3]])
    assert text.to_string_array().tolist() == [["é", "3"]] and text.size == 11
    for refused in (
        lambda: Tensor.from_dlpack(ROWS[:, ::2]),
        lambda: Tensor.from_dlpack(Foreign(ROWS.T)),
        lambda: Tensor.from_bytes_array(X),
        Tensor.from_dlpack(X).to_bytes_array,
        Tensor(DataType.FP32, [4], Tensor.from_dlpack(X).memory_buffer).__dlpack__,
        text.__dlpack__,
    ):
        with pytest.raises(InvalidArgumentError):
            refused()
    with pytest.raises(tritonserver.UnsupportedError):
        Tensor.from_dlpack(X).__dlpack__(stream=1)
    changed = Tensor.from_dlpack(X)
    changed.shape, changed.data_type = [3, 4], DataType.UINT8
    assert np.from_dlpack(changed).tolist() == X.view(np.uint8).reshape(3, 4).tolist()
    halves = Tensor.from_dlpack(Foreign(Tensor.from_dlpack(to_bfloat16(X))))
    capsule = halves.__dlpack__()
    assert halves.data_type == DataType.BF16 and DLTensor.of(capsule).dtype == BFLOAT16


def test_custom_metrics(server):
    family = tritonserver.MetricFamily(tritonserver.MetricKind.COUNTER, "orders_total", "Orders")
    counter = tritonserver.Metric(family, {"shop": 'a"b'})
    counter.increment(2)
    gauge = tritonserver.Metric(tritonserver.MetricFamily(tritonserver.MetricKind.GAUGE, "stock", "Stock"))
    gauge.set_value(5)
    gauge.increment(-1)
    assert (tritonserver.Metric(family, {"shop": 'a"b'}).value, gauge.kind.name) == (2, "GAUGE")
    assert {'orders_total{shop="a\\"b"} 2', "stock 4"} <= {
        line.removesuffix(".0") for line in server.metrics().splitlines()
    }
    with pytest.raises(tritonserver.UnsupportedError):
        counter.set_value(1)
    with pytest.raises(InvalidArgumentError):
        counter.increment(-1)
    with pytest.raises(InvalidArgumentError, match="already exists as a counter"):
        tritonserver.MetricFamily(tritonserver.MetricKind.GAUGE, "orders_total", "Orders")
    del gauge
    assert "stock" not in server.metrics()


def test_ports_open_and_close_on_a_running_server(server):
    http, grpc, metrics = (kind(server, kind.Options("127.0.0.1", 0)) for kind in (KServeHttp, KServeGrpc, Metrics))
    with http, grpc, metrics, httpx.Client(trust_env=False) as web:
        url = f"http://{http.address}/v2"
        assert web.get(url).json()["name"] == "mine"
        upload = {"parameters": {"config": "{}", "file:1/model.py": ""}}
        assert "--allow-model-upload" in web.post(f"{url}/repository/models/sent/load", json=upload).text
        assert "nv_inference_count" in web.get(f"http://{metrics.address}/metrics").text
        with tritonclient.grpc.InferenceServerClient(grpc.address) as client:
            assert client.is_model_ready("onnx")
        with pytest.raises(tritonserver.UnavailableError, match="is in use"):
            KServeHttp(server, KServeHttp.Options("127.0.0.1", httpx.URL(url).port)).start()
    with pytest.raises(httpx.ConnectError):
        httpx.get(url, trust_env=False)
    with http:
        assert httpx.get(f"http://{http.address}/v2/health/ready", trust_env=False).status_code == 200
    with pytest.raises(InvalidArgumentError):
        KServeHttp(server, KServeGrpc.Options())
    for fields in ({"port": 65536}, {"thread_count": 0}, {"reuse_port": "perhaps"}):
        with pytest.raises(pydantic.ValidationError):
            KServeHttp.Options(**fields)


def test_requests_leave_memory_flat(server):
    def blocks_after(requests):
        model = server.model("onnx")
        for _ in range(requests // 50):
            for responses in [model.infer(inputs={"x": ROWS}) for _ in range(50)]:
                np.from_dlpack(next(responses).outputs["y"])
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(500)
    # The statistics keep some thousands of latencies between folds.
    assert blocks_after(15_000) - before < 10_000


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | variables, cwd=ROOT)


def test_the_example_runs():
    result = python("examples/embedding/infer.py", "examples/models")
    assert (result.returncode, result.stdout) == (0, "68 212\n"), result.stderr


def test_a_program_may_end_without_stopping_its_server(repository):
    program = f"""
import numpy as np, psutil, tritonserver as t
server = t.Server(t.Options({str(repository)!r}, "a", t.ModelControlMode.EXPLICIT, ["double", "onnx"])).start()
print(*(child.pid for child in psutil.Process().children()))
for _ in range(1000):
    server.model("onnx").infer(inputs={{"x": np.ones((1, 4), np.float32)}})
"""
    result = python("-c", program)
    assert (result.returncode, result.stderr) == (0, "") and result.stdout.split()
    wait_until(lambda: not any(is_running(int(pid)) for pid in result.stdout.split()))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_nvidias_packages_are_named_if_they_are_installed_too(tmp_path):
    (tmp_path / "tritonserver-2.60.0.dist-info").mkdir()
    (tmp_path / "tritonserver-2.60.0.dist-info/METADATA").write_text("Name: tritonserver\nVersion: 2.60.0\n")
    result = python("-c", "import tritonfrontend", PYTHONPATH=str(tmp_path))
    assert "ImportError: NVIDIA's tritonserver and Despina's despina-embed are installed" in result.stderr
