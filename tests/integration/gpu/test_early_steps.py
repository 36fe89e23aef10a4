"""Steps of an ensemble that share a worker are ordered by events: on the doubles, and on a real GPU."""

import collections
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from support.gpu_doubles.fixtures import HARDWARE, GpuServer
from support.gpu_models import backend_for, write_gpu_model
from support.tensorrt_models import graph, parameters, rows
from tritonclient.utils import InferenceServerException

from despina.testing import write_model
from despina.testing.protocols import ask
from despina.testing.rig import wait_until

ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }"
# It faults on values of 2,000 or more, which the probe of its rows does not try.
LOOKUP = graph(
    """g (float[N, 3] x) => (float[N, 3] y) <float[2] table = {5, 7}, float thousand = {1000}> {
        thousands = Div(x, thousand) index = Cast<to = 7>(thousands) y = Gather(table, index) }"""
)


def tensors(inputs="x", outputs="y", width=3):
    sides = [("input", name) for name in inputs.split()] + [("output", name) for name in outputs.split()]
    return "max_batch_size: 8 " + " ".join(
        f'{s} {{ name: "{n}" data_type: TYPE_FP32 dims: {width} }}' for s, n in sides
    )


def step(model, target, **sources):
    maps = " ".join(f'input_map {{ key: "{name}" value: "{source}" }}' for name, source in sources.items())
    return f'step {{ model_name: "{model}" model_version: -1 {maps} output_map {{ key: "y" value: "{target}" }} }}'


def ensemble(*steps):
    return f'platform: "ensemble" {tensors()} ensemble_scheduling {{ {" ".join(steps)} }}'


def chain(*models):
    names = ["x", *(f"after_{number}" for number in range(len(models) - 1)), "y"]
    return ensemble(*(step(model, names[at + 1], x=names[at]) for at, model in enumerate(models)))


@pytest.fixture(scope="module", params=HARDWARE)
def server(request, tmp_path_factory):
    models, backend = tmp_path_factory.mktemp("models"), backend_for(request.param)
    for name in ("first", "second", "third"):
        write_gpu_model(backend, models, name, f"{tensors()} {ON_GPU} dynamic_batching {{}}")
    write_gpu_model(backend, models, "apart", f"{tensors()} {ON_GPU} {parameters(**{'despina.hosting': 'process'})}")
    write_gpu_model(backend, models, "sum", f"{tensors('x old', 'y new')} {ON_GPU}", "add_up")
    write_model(models, "three", chain("first", "second", "third"), {})
    write_model(models, "twice", chain("first", "first", "second"), {})
    write_model(models, "across", chain("first", "apart", "third"), {})
    branches = step("first", "a", x="x"), step("second", "b", x="a"), step("sum", "c", x="a", old="b")
    write_model(models, "diamond", ensemble(*branches, step("sum", "y", x="c", old="x")), {})
    if request.param == "doubles":
        write_model(models, "lookup", f'backend: "tensorrt" {tensors()} {ON_GPU}', {"1/model.onnx": LOOKUP})
        write_model(models, "faulty", chain("lookup", "second", "third"), {})
    stall = models.with_name("stall")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_DOUBLES_STALL", str(stall))
        with GpuServer(request.param, models) as server:
            server.stall = stall
            yield server


on_doubles = pytest.mark.parametrize("server", ["doubles"], indirect=True)


def answer(server, model, x):
    return ask(server, "http", model, [({"x": x}, ())])[0]["y"]


def events(server, since):
    return collections.Counter(re.findall(r"GPU double: (.*)", server.log[since:]))


def counter(server, name):
    text = httpx.get(f"http://{server.metrics}/metrics").text
    found = collections.Counter()
    for model, value in re.findall(rf'^{name}{{.*model="(\w+)".*}} (\S+)', text, re.MULTILINE):
        found[model] += float(value)
    return found


def early_steps(server):
    return counter(server, "despina_cuda_early_steps_total")


@contextlib.contextmanager
def stalled(server, model, x, launches):
    """Sends a request while no wait on the host ends, and so no kernel runs. Yields its future answer."""
    start = len(server.log)
    server.stall.touch()
    with ThreadPoolExecutor() as threads:
        try:
            future = threads.submit(answer, server, model, x)
            wait_until(lambda: events(server, start)["stalled"] == launches, "the launches")
            assert events(server, start)["run on GPU 0 profile 0"] == launches
            assert not (future.done() or events(server, start)["sleep"] or events(server, start)["synchronize stream"])
            yield future
        finally:
            server.stall.unlink()


def test_ensembles_under_load_keep_their_own_rows(server):
    before, inputs = early_steps(server), [rows(1 + index % 3) + index for index in range(120)]
    cases = [("three", 8), ("twice", 8), ("diamond", 5), ("across", 8), ("second", 2)] * (len(inputs) // 5)
    with ThreadPoolExecutor(12) as threads:
        answers = threads.map(lambda case, x: answer(server, case[0], x), cases, inputs)
        for (_, factor), x, y in zip(cases, inputs, answers, strict=True):
            assert_array_equal(y, factor * x, strict=True)
    early = early_steps(server) - before
    assert early["second"] == 3 * 24 and early["sum"] and not early["apart"]
    assert not +counter(server, "nv_inference_request_failure") and not +counter(
        server, "despina_cuda_ipc_fallbacks_total"
    )


@on_doubles
def test_three_steps_are_queued_before_the_host_has_waited_for_any(server):
    answer(server, "three", rows(2))
    start, before = len(server.log), early_steps(server)
    with stalled(server, "three", rows(2), launches=3) as future:
        queued = events(server, start)
    assert_array_equal(future.result(), 8 * rows(2))
    assert early_steps(server) - before == {"second": 1, "third": 1}
    # Between two steps, a result leaves the engine's buffer, and joins the next batch.
    copies = {"copy host to device": 1, "copy device to device": 4, "copy device to host": 1}
    assert queued == copies | {"run on GPU 0 profile 0": 3, "stalled": 3}
    # Each step waits once for its own report. The first two then put their results in the server's pool.
    assert events(server, start) - queued == {"sleep": 3, "copy device to device": 2, "synchronize stream": 2}


@on_doubles
def test_a_step_in_another_process_starts_only_when_its_input_is_finished(server):
    with stalled(server, "across", rows(2), launches=1) as future:
        assert counter(server, "nv_inference_pending_request_count")["apart"] == 0
    assert_array_equal(future.result(), 8 * rows(2))


@on_doubles
def test_a_worker_that_is_killed_with_three_steps_queued_costs_no_answer(server):
    with stalled(server, "three", rows(3), launches=3) as future:
        # The shared worker has threads for each of its instances.
        max(psutil.Process(server.process.pid).children(recursive=True), key=psutil.Process.num_threads).kill()
        wait_until(lambda: "moves to a new one" in server.log, "the worker's end")
    assert_array_equal(future.result(), 8 * rows(3))
    assert_array_equal(answer(server, "diamond", rows(1)), 5 * rows(1))  # The idle instances are back too.


@on_doubles
def test_a_fault_in_the_first_step_fails_the_request_and_is_not_blamed_on_the_others(server):
    good = np.float32([[0, 1000, 0]])
    assert answer(server, "faulty", good).tolist() == [[20, 28, 20]]
    with stalled(server, "faulty", good + 9000, launches=3) as future:
        pass
    with pytest.raises(InferenceServerException, match=r"model 'lookup' failed.* fatal CUDA error"):
        future.result()
    assert answer(server, "faulty", good).tolist() == [[20, 28, 20]]
    assert_array_equal(answer(server, "diamond", rows(1)), 5 * rows(1))
    assert set(re.findall(r"model '(\w+)': .*restarting it", server.log)) == {"lookup"}
