"""A model that crashes, hangs or loads harms no other, whether or not they share a worker."""

import contextlib
import itertools
import json
import os
import re
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import psutil
import pytest
from support import faulty_backend
from support.bystander import Bystander, serve_with_bystander
from support.faulty_backend import ANSWER, CONFIG, CRASH, HANG, WAIT
from support.loader import parameters, tensors
from support.onnx_models import identity, onnx_file

from despina import Error, Server
from despina.testing import write_model
from despina.testing.rig import wait_until

TWO_INSTANCES = "instance_group { count: 2 }"


class Rig:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.background = ThreadPoolExecutor(8)
        self._loaded = []
        self._numbers = itertools.count()

    def post(self, path, body=None):
        request = urllib.request.Request(f"http://{self.server.http}/v2/{path}", json.dumps(body or {}).encode())
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return json.loads(response.read() or "{}")
        except urllib.error.HTTPError as error:
            with error:
                return json.load(error)

    def try_load(self, config, files):
        name = f"model{next(self._numbers)}"
        write_model(self.folder / "models", name, config, files)
        self._loaded.append(name)
        return name, self.post(f"repository/models/{name}/load").get("error")

    def load(self, config="", files=None):
        name, error = self.try_load(config if files else CONFIG + config, files or {"1/model.txt": "unused"})
        assert error is None
        return name

    def infer(self, model, datatype="INT32", **inputs):
        """The outputs' first values, or `error`."""
        given = [{"name": key, "datatype": datatype, "shape": [1], "data": [value]} for key, value in inputs.items()]
        answer = self.post(f"models/{model}/infer", {"inputs": given})
        return answer if "error" in answer else {each["name"]: each["data"][0] for each in answer["outputs"]}

    def pid(self, model):
        return self.infer(model, x=ANSWER)["pid"]

    def keep_busy(self, model, order=WAIT):
        """Starts a batch that does not end in the model's present process. A `WAIT` ends in any other."""
        (self.folder / "go").write_text(str(self.pid(model)))
        answer = self.background.submit(self.infer, model, x=order)
        wait_until((self.folder / f"{model} is running").exists, "the batch to begin")
        return answer

    def workers(self):
        return psutil.Process(self.server.process.pid).children()

    def unload(self, name):
        self.post(f"repository/models/{name}/unload")

    def unload_all(self):
        while self._loaded:
            self.unload(self._loaded.pop())
        wait_until(lambda: not self.workers(), "the workers to exit")


@contextlib.contextmanager
def rig_with(folder, *flags):
    flags = ("--model-control-mode=explicit", "--load-model=bystander", f"--backend-config=signals={folder}", *flags)
    with serve_with_bystander(folder / "models", *flags, env=faulty_backend.install(folder / "site")) as server:
        rig = Rig(server, folder)
        with rig.background:
            yield rig
        assert server.stop() == 0
        assert "a background task failed" not in server.log


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    with rig_with(tmp_path_factory.mktemp("default")) as rig:
        yield rig


@pytest.fixture(scope="module")
def crowded_server(tmp_path_factory):
    with rig_with(tmp_path_factory.mktemp("crowded"), "--max-shared-workers=1") as rig:
        yield rig


@pytest.fixture
def rig(default_server):
    yield default_server
    default_server.unload_all()


@pytest.fixture
def crowded(crowded_server):
    """A server on which all models of a backend share one worker, as they do in a large repository."""
    yield crowded_server
    crowded_server.unload_all()


def graph(text):
    return onnx_file(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {text}').SerializeToString())


# Under default settings.


def test_an_integer_division_that_overflows_fails_only_its_own_request(rig):
    divide = rig.load(files=graph("g (int32[1] a, int32[1] b) => (int32[1] y) { y = Div(a, b) }"))
    neighbour = rig.load(parameters(**{"despina.hosting": "shared"}), onnx_file(identity("FP32", [1])))
    with Bystander(rig.server), Bystander(rig.server, model=neighbour):
        answer = rig.infer(divide, a=-(2**31), b=-1)
        assert rig.infer(divide, a=6, b=3) == {"y": 2}
    if os.uname().machine == "x86_64":  # Elsewhere the division wraps around.
        assert re.fullmatch(f"model '{divide}' failed: the worker of .* was killed by SIGFPE", answer["error"])
        assert any(f"model '{divide}'" in line and "SIGFPE" in line for line in rig.server.log.splitlines())


COST_BY_VALUE = """g (int64[1] n) => (float[1] y) <int64[1] one = {1}> {
    shape = Concat<axis = 0>(n, n)
    square = ConstantOfShape<value = float[1] {0}>(shape)
    product = MatMul(square, square)
    total = ReduceSum(product)
    y = Reshape(total, one)
}"""


def test_a_quick_graph_whose_cost_comes_from_a_value_runs_outside_the_server(rig):
    model = rig.load(files=graph(COST_BY_VALUE))
    for _ in range(100):
        assert rig.infer(model, "INT64", n=1) == {"y": 0}
    (worker,) = rig.workers()
    with Bystander(rig.server) as bystander:
        # Stopping its process makes its next run as long as need be, without costing the machine anything.
        worker.suspend()
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
        answer, calls = rig.background.submit(rig.infer, model, "INT64", n=500), bystander.calls
        wait_until(lambda: bystander.calls > calls + 10, "the bystander's calls")
        assert not answer.done()
        worker.resume()
        assert answer.result() == {"y": 0}


def test_a_safe_graph_takes_no_worker(rig):
    rig.load(files=graph("g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"))
    assert not rig.workers()


def test_a_load_that_holds_the_gil_stalls_neither_the_server_nor_a_model_of_its_backend(rig):
    neighbour = rig.load()
    with Bystander(rig.server):
        loading = rig.background.submit(rig.load, parameters(hold_gil=3))
        while not loading.done():
            rig.background.submit(rig.pid, neighbour).result(timeout=2)
    assert rig.pid(loading.result()) != rig.pid(neighbour)


def test_pytorch_stays_out_of_the_server(rig):
    source = """
import ctypes, torch

class Model(torch.nn.Module):
    def forward(self, x):
        ctypes.PyDLL(None).sleep(int(x))
        return x
"""
    config = tensors("input", "x", datatype="INT32", dims=[1]) + tensors("output", "y", datatype="INT32", dims=[1])
    with Bystander(rig.server, memory=2 << 30):
        model = rig.load(f'backend: "pytorch" {config}', {"1/model.py": source})
        assert rig.infer(model, x=3) == {"y": 3}
    assert not any("libtorch" in each.path for each in psutil.Process(rig.server.process.pid).memory_maps())


def test_instances_share_a_worker_and_their_weights_and_a_crash_fails_only_its_own_batch(rig):
    model = rig.load(TWO_INSTANCES)
    (worker,) = rig.workers()
    (rig.folder / "go").write_text("")
    first = rig.background.submit(rig.infer, model, x=WAIT)
    wait_until((rig.folder / f"{model} is running").exists, "the batch to begin")
    second = rig.infer(model, x=ANSWER)
    (rig.folder / "go").write_text("0")
    assert first.result() == second == {"pid": worker.pid, "weights": second["weights"]}

    (rig.folder / f"{model} is running").unlink()
    innocent = rig.keep_busy(model)
    assert "was killed by SIGSEGV" in rig.infer(model, x=CRASH)["error"]
    assert innocent.result()["pid"] != worker.pid


def test_a_worker_that_is_killed_from_outside_comes_back(rig):
    model = rig.load(TWO_INSTANCES)
    os.kill(before := rig.pid(model), signal.SIGKILL)
    rig.server.wait_for_log(f"model '{model}': the worker of instance")
    assert rig.pid(model) != before


# Where models share a worker.


def test_a_crash_fails_only_its_own_batch_and_its_model_then_gets_a_worker_of_its_own(crowded):
    guilty, busy, idle = crowded.load(), crowded.load(), crowded.load()
    assert len({before := crowded.pid(guilty), crowded.pid(busy), crowded.pid(idle)}) == 1
    innocent = crowded.keep_busy(busy)
    with Bystander(crowded.server):
        error = crowded.infer(guilty, x=CRASH)["error"]
        assert error == f"model '{guilty}' failed: the worker of instance '{guilty}_0' was killed by SIGSEGV"
        assert innocent.result()["pid"] != before
        assert (after := crowded.pid(busy)) == crowded.pid(idle) != crowded.pid(guilty)
        assert "error" in crowded.infer(guilty, x=CRASH)
        assert crowded.pid(busy) == after
    assert f"model '{busy}':" not in crowded.server.log and f"model '{idle}':" not in crowded.server.log


def test_a_cancelled_requests_inputs_are_not_read_again_after_anothers_crash(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", faulty_backend.install(tmp_path / "site")["PYTHONPATH"])
    monkeypatch.syspath_prepend(tmp_path / "site")
    for name in ("guilty", "innocent"):
        write_model(tmp_path / "models", name, CONFIG, {"1/model.txt": "unused"})
    with Server(tmp_path / "models", max_shared_workers=1, backend_config=[f"signals={tmp_path}"]) as server:

        def submit(model, order):
            return server.submit(model, {"x": np.int32([order])})

        for _ in range(5):  # After quick requests, later ones are sent ahead.
            pid = submit("innocent", ANSWER).result()["pid"].item()
        (tmp_path / "go").write_text(str(pid))
        running = submit("innocent", WAIT)
        wait_until((tmp_path / "innocent is running").exists, "the batch to begin")
        cancelled = server.submit("innocent", {"x": (buffer := np.int32([ANSWER]))})
        for _ in range(2):  # Each takes a turn of the server's loop, by the end of which the request has been sent.
            server.index()
        cancelled.cancel()
        with pytest.raises(Error, match="cancelled"):
            cancelled.result()
        buffer[0] = CRASH
        with pytest.raises(Error, match="SIGSEGV"):
            submit("guilty", CRASH).result()
        assert running.result()["pid"] != pid
        assert "pid" in submit("innocent", ANSWER).result().outputs
    assert "model 'innocent':" not in caplog.text


def test_a_load_that_crashes_fails_alone(crowded):
    busy = crowded.load()
    innocent = crowded.keep_busy(busy)
    _, error = crowded.try_load(CONFIG + parameters(crash_at_load="true"), {"1/model.txt": "unused"})
    assert "was killed by SIGSEGV" in error
    assert "pid" in innocent.result()
    assert "pid" in crowded.infer(busy, x=ANSWER)


def test_unloading_leaves_the_others_where_they_are(crowded):
    leaving, staying = crowded.load(TWO_INSTANCES), crowded.load()
    worker = psutil.Process(crowded.pid(staying))
    files = worker.num_fds()
    crowded.unload(leaving)
    wait_until(lambda: worker.num_fds() <= files - 4, "its sockets to close")
    assert crowded.pid(staying) == worker.pid


def test_a_model_with_sequences_shares_with_no_other(crowded):
    crowded.load(), crowded.load("sequence_batching { }"), crowded.load()
    assert len(crowded.workers()) == 2


def test_killing_a_hung_batch_loses_nothing_of_the_others(tmp_path):
    with rig_with(tmp_path, "--max-shared-workers=1", "--execution-deadline-ms=3000") as rig:
        hung, busy = rig.load(), rig.load()
        failing = rig.keep_busy(hung, HANG)
        answers = []
        while not failing.done():
            answers.append(rig.pid(busy))
        assert "passed its execution deadline of 3000 ms" in failing.result()["error"]
        assert len({answers[0], rig.pid(busy), rig.pid(hung)}) == 3
