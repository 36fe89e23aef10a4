"""Through a server on the doubles: batches that overlap, fatal errors, CUDA shared memory and the GPU flags."""

import collections
import contextlib
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_array_equal
from support.gpu_doubles.fixtures import GpuServer, on
from support.tensorrt_models import DOUBLE, graph, rows, shapes
from tritonclient.utils import InferenceServerException, cuda_shared_memory

from despina import Error, Server
from despina.testing import write_model
from despina.testing.protocols import ask, http_client
from despina.testing.rig import wait_until

ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }"
ENGINE = f'backend: "tensorrt" {ON_GPU}'
BATCHED = f"{ENGINE} max_batch_size: 2 dynamic_batching {{}}"
LOOKUP = graph("g (int64[1] x) => (float[1] y) <float[2] table = {1, 2}> { y = Gather(table, x) }")
NEGATE = graph("g (float[N, L] x) => (float[N, L] y) { y = Neg(x) }")
TENSORS = 'input { name: "x" data_type: TYPE_FP32 dims: 3 } output { name: "y" data_type: TYPE_FP32 dims: 3 }'
SPOILER = """
import triton_python_backend_utils as pb
from despina.backend import cuda
from support.gpu_doubles.tensorrt_runtime import State

class TritonPythonModel:
    def execute(self, requests):
        x = pb.get_input_tensor_by_name(requests[0], "x").as_numpy()
        cuda.gpu(0)
        State.machine.faulted |= bool(x[0] < 0)
        if State.machine.faulted:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return [pb.InferenceResponse([pb.Tensor("y", x)])]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_model(models, "usual", BATCHED, {"1/model.onnx": DOUBLE})
    write_model(models, "eager", f"{BATCHED} optimization {{ eager_batching: true }}", {"1/model.onnx": DOUBLE})
    limits = f"optimization {{ {shapes('x:1x1', 'x:1x3', 'x:1x4')} }}"
    write_model(models, "narrow", f"{ENGINE} {limits}", {"1/model.onnx": NEGATE})
    write_model(models, "lookup", ENGINE, {"1/model.onnx": LOOKUP})
    write_model(models, "spoiler", f"{TENSORS} instance_group {{ kind: KIND_CPU }}", {"1/model.py": SPOILER})
    hold = models.with_name("hold")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_DOUBLES_HOLD", str(hold))
        with GpuServer("doubles", models, "--allow-client-shm=true") as server:
            server.hold = hold
            yield server


def answer(server, model, x):
    return ask(server, "http", model, [({"x": x}, ())])[0]["y"]


def events(server, since):
    return collections.Counter(re.findall(r"GPU double: (.*)", server.log[since:]))


def metric(server, name, model):
    text = httpx.get(f"http://{server.metrics}/metrics").text
    return float(re.search(rf'^{name}{{.*model="{model}".*}} (\S+)', text, re.MULTILINE)[1])


@contextlib.contextmanager
def computing(server, model, x):
    """Keeps the GPU busy with a first request. Yields the answers to come, and a way to add requests."""
    start, futures = len(server.log), []

    def send(x, *, uploads=0, pending=0):
        futures.append(threads.submit(answer, server, model, x))
        wait_until(lambda: events(server, start)["copy host to device"] >= uploads, "an upload")
        wait_until(lambda: metric(server, "nv_inference_pending_request_count", model) == pending, "the request")
        assert events(server, start)["copy host to device"] == uploads

    server.hold.touch()
    with ThreadPoolExecutor() as threads:
        try:
            send(x, uploads=1)
            wait_until(lambda: events(server, start)["held"] == 1, "the launch")
            yield futures, send
        finally:
            server.hold.unlink()


def test_a_full_batch_is_uploaded_while_the_last_one_computes(server):
    start, inputs = len(server.log), [rows(2), rows(1), -rows(1), rows(2) + 7]
    with computing(server, "usual", inputs[0]) as (futures, send):
        send(inputs[1], uploads=1, pending=1)  # It may still be joined.
        send(inputs[2], uploads=2, pending=2)
        send(inputs[3], uploads=2, pending=3)  # Two batches are in flight already.
    for future, x in zip(futures, inputs, strict=True):
        assert_array_equal(future.result(), 2 * x)
    done = events(server, start)
    assert done["copy host to device"] == done["run on GPU 0 profile 0"] == done["copy device to host"] == 3
    assert not (done["allocate"] or done["pageable copy"] or done["synchronize stream"] or done["synchronize context"])


def test_a_next_batch_with_a_cancelled_request_is_sent_again_after_its_workers_death(tmp_path, monkeypatch):
    for name in ("one", "other"):
        write_model(tmp_path / "models", name, BATCHED, {"1/model.onnx": DOUBLE})
    monkeypatch.setenv("GPU_DOUBLES_HOLD", str(hold := tmp_path / "hold"))
    with (
        GpuServer("doubles", tmp_path / "models") as server,
        tritonclient.grpc.InferenceServerClient(server.grpc) as client,
        ThreadPoolExecutor() as threads,
    ):
        (worker,) = psutil.Process(server.process.pid).children()
        server.hold = hold
        with computing(server, "one", rows(2)) as (futures, send):
            tensor = tritonclient.grpc.InferInput("x", rows(1).shape, "FP32").set_data_from_numpy(rows(1))
            cancelled = client.async_infer("one", [tensor], lambda result, error: None)
            wait_until(lambda: metric(server, "nv_inference_pending_request_count", "one") == 1, "the request")
            send(-rows(1), uploads=2, pending=2)
            cancelled.cancel()
            wait_until(lambda: metric(server, "nv_inference_pending_request_count", "one") == 1, "its end")
            # With two models at work, neither is blamed.
            start = len(server.log)
            other = threads.submit(answer, server, "other", rows(1))
            wait_until(lambda: events(server, start)["copy host to device"] == 1, "an upload")
            worker.kill()
        for future, x in zip([*futures, other], [rows(2), -rows(1), rows(1)], strict=True):
            assert_array_equal(future.result(), 2 * x)
    assert "run failed" not in server.log


def test_eager_batching_does_not_wait_for_a_batch_to_fill(server):
    with computing(server, "eager", rows(2)) as (futures, send):
        send(rows(1), uploads=2, pending=1)
    assert_array_equal(futures[1].result(), 2 * rows(1))
    assert "eager_batching" not in server.log


def test_a_batch_that_is_refused_leaves_its_neighbours_alone(server):
    with computing(server, "narrow", rows(1)) as (futures, send):
        send(rows(1, 5), uploads=2, pending=1)
        send(rows(1, 4), uploads=2, pending=2)
    assert_array_equal(futures[0].result(), -rows(1))
    with pytest.raises(InferenceServerException, match="between 1 and 4 but received 5"):
        futures[1].result()
    assert_array_equal(futures[2].result(), -rows(1, 4))


@pytest.mark.parametrize(("model", "host_copies"), [("usual", 0), ("spoiler", 1)])
def test_cuda_shared_memory_stays_on_the_gpu_for_a_model_that_is_there(server, model, host_copies):
    x = rows(2) if model == "usual" else rows(1)[0]
    with on("doubles"), http_client(server) as client:
        region = cuda_shared_memory.create_shared_memory_region("region", 256, 0)
        cuda_shared_memory.set_shared_memory_region(region, [x])
        client.register_cuda_shared_memory("region", cuda_shared_memory.get_raw_handle(region), 0, 256)
        given, wanted = tritonclient.http.InferInput("x", x.shape, "FP32"), tritonclient.http.InferRequestedOutput("y")
        given.set_shared_memory("region", x.nbytes)
        wanted.set_shared_memory("region", x.nbytes - 1, x.nbytes)
        with pytest.raises(InferenceServerException, match=f"should be at least {x.nbytes} bytes"):
            client.infer(model, [given], outputs=[wanted])
        wanted.set_shared_memory("region", x.nbytes, x.nbytes)
        start = len(server.log)
        assert client.infer(model, [given], outputs=[wanted]).get_output("y")["shape"] == list(x.shape)
        done = events(server, start)
        client.unregister_cuda_shared_memory("region")
        content = cuda_shared_memory.get_contents_as_numpy(region, np.float32, [2, *x.shape])
        # Both free their resources as they die, which must be while the doubles are there.
        cuda_shared_memory.destroy_shared_memory_region(region)
        del region
        cuda_shared_memory._dlpack_stream.clear()
        gc.collect()
    assert_array_equal(content[1], x if host_copies else 2 * x)
    assert done["copy device to host"] == done["copy host to device"] == host_copies


def test_of_two_batches_in_flight_only_the_one_that_faults_fails(server):
    with computing(server, "lookup", np.array([9])) as (futures, send):
        send(np.array([1]), uploads=2, pending=1)
    with pytest.raises(InferenceServerException, match="exited after a fatal CUDA error"):
        futures[0].result()
    assert futures[1].result().tolist() == [2]


def test_a_python_model_that_spoils_cuda_gets_a_new_worker(server):
    with pytest.raises(InferenceServerException, match="exited after a fatal CUDA error"):
        answer(server, "spoiler", -rows(1)[0])
    assert_array_equal(answer(server, "spoiler", rows(1)[0]), rows(1)[0])


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE", str(tmp_path / "cache"))
    write_model(tmp_path / "models", "lookup", ENGINE, {"1/model.onnx": LOOKUP})
    write_model(tmp_path / "models", "anywhere", 'backend: "tensorrt"', {"1/model.onnx": DOUBLE})
    with on("doubles") as machine:
        yield machine


def embedded(tmp_path, **options):
    return Server(model_repository=tmp_path / "models", hosting="thread", model_control_mode="explicit", **options)


def test_in_the_servers_own_process_a_fault_makes_every_gpu_model_unready(machine, tmp_path):
    with embedded(tmp_path, load_model=["*"]) as server:
        assert server.ready("anywhere") and server.live()
        with pytest.raises(Error, match="ILLEGAL_ADDRESS"):
            server.infer("lookup", {"x": np.array([9])})
        assert not (server.ready("lookup") or server.ready("anywhere") or server.ready() or server.live())


@pytest.mark.parametrize(("model", "x"), [("lookup", np.array([9])), ("spoiler", -rows(1)[0])])
def test_a_fault_in_the_servers_own_process_fails_every_liveness_probe(tmp_path, model, x):
    def probes():
        statuses = [httpx.get(f"http://{port}/v2/health/live").status_code for port in (server.http, server.metrics)]
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            return [*statuses, client.is_server_live()]

    if model == "lookup":
        write_model(tmp_path / "models", model, ENGINE, {"1/model.onnx": LOOKUP})
    else:
        config = f"{TENSORS} instance_group {{ kind: KIND_CPU }}"
        write_model(tmp_path / "models", model, config, {"1/model.py": SPOILER})
    frontends = 2 if model == "lookup" else 1
    with GpuServer("doubles", tmp_path / "models", "--hosting=thread", f"--frontends={frontends}") as server:
        assert probes() == [200, 200, True]
        with pytest.raises(InferenceServerException, match=r"ILLEGAL_ADDRESS|device-side assert"):
            answer(server, model, x)
        assert probes() == [400, 400, False]
    assert re.search(r"CUDA is unusable in the server's process.*ILLEGAL_ADDRESS.*liveness probe now fails", server.log)


def test_gpus_below_the_least_compute_capability_are_left_out(machine, tmp_path, caplog):
    machine.boards[0].capability = (7, 0)
    with embedded(tmp_path, min_supported_compute_capability=7.5) as server:
        server.load("anywhere")
        assert server.config("anywhere")["instance_group"][0]["gpus"] == [1]
        with pytest.raises(Error, match=r"(?i)gpu.* 0\b"):
            server.load("lookup")
    assert "GPU 0, NVIDIA H100, is not used" in caplog.text


def test_a_load_that_passes_a_gpus_limit_is_refused_and_undone(machine, tmp_path):
    machine.boards[1].memory = 100_000
    with embedded(tmp_path, model_load_gpu_limit=["0:0.5", "1:0.5"]) as server:
        server.load("lookup")
        with pytest.raises(Error, match=r"memory limit set for GPU 1 has exceeded.* allows 50\.0%"):
            server.load("anywhere")
        wait_until(lambda: machine.used(1) == 0, "its memory")
        assert server.ready("lookup") and not server.ready("anywhere")
    for value in ("0", "0:1.5", "a:0.5", "0:nan"):
        with pytest.raises(Error, match="takes GPU:FRACTION"):
            embedded(tmp_path, model_load_gpu_limit=[value])
