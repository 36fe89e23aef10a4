"""Models that hang: the server notices, recovers, and still stops when it is told to."""

import concurrent.futures
import contextlib
import time

import numpy as np
import psutil
import pytest
from onnx import helper
from support.bystander import Bystander, serve_with_bystander
from support.onnx_models import build, onnx_file, tensor
from support.python_models import (
    DECOUPLED,
    TENSORS,
    floats,
    get,
    infer,
    later,
    metric,
    open_request,
    outputs,
    parameter,
    pending,
    post,
    source,
    state,
    write_puppet,
)
from support.triton import wait_until

from despina.testing import write_model

IN_A_THREAD = parameter("despina.hosting", "thread")
FLAGS = ("--model-control-mode=explicit", "--load-model=*")
HOLD_THE_GIL = "import re; re.match('(a+)+$', 'a' * 99 + 'b')"

BLOCKING_ASYNC = """
async def execute(self, requests):
    for request in requests:
        exec(json.loads(request.parameters()).get("code", ""))
        request.get_response_sender().send(answer(Y=values(request)), flags=1)
"""


def write_script(models, name, body, config=TENSORS):
    write_model(models, name, f'backend: "python" {config}', {"1/model.py": source(body)})


def endless_loop():
    """An ONNX model that counts to x."""
    scalars = [tensor("turn", "INT64", []), tensor("go", "BOOL", []), tensor("before", "INT64", [1])]
    nodes = [helper.make_node("Identity", ["go"], ["still"]), helper.make_node("Add", ["before", "one"], ["after"])]
    body = helper.make_graph(nodes, "body", scalars, [tensor("still", "BOOL", []), tensor("after", "INT64", [1])])
    loop = helper.make_node("Loop", ["x", "yes", "one"], ["y"], body=body)
    weights = {"one": np.int64([1]), "yes": True}
    return onnx_file(build([loop], [tensor("x", "INT64", [1])], [tensor("y", "INT64", [1])], weights))


def count_to(number):
    return {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [number]}]}


@contextlib.contextmanager
def client_of(server, model, marker, code):
    """A client whose request has begun to run the code. It hangs up when the block ends."""
    parameters = {model: f"note({str(marker)!r}); {code}"}
    with open_request(server, f"models/{model}/infer", inputs=[floats(1)], parameters=parameters) as connection:
        wait_until(marker.exists)
        yield connection


def gated(gate):
    return f"until(lambda path={str(gate)!r}: os.path.exists(path))"


def worker(server, model):
    return outputs(infer(server, model, **{model: "y = [os.getpid()]"}))["Y"]


def stuck(server, model):
    return metric(server, "despina_stuck_instances", model)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(models):
    for name in ("left", "awaited"):
        write_puppet(models, name)
    write_puppet(models, "threaded", TENSORS + IN_A_THREAD)
    for name in ("counter", "housemate"):
        write_model(models, name, "instance_group { count: 1 }", endless_loop())
    write_script(models, "blocked", BLOCKING_ASYNC, DECOUPLED)
    with serve_with_bystander(models, *FLAGS, "--hang-timeout-secs=0.3") as server:
        yield server


def test_a_worker_that_hangs_is_replaced_once_its_client_has_left(server, tmp_path):
    before = worker(server, "left")
    with Bystander(server):
        with client_of(server, "left", tmp_path / "began", HOLD_THE_GIL):
            queued = [later(infer, server, "left", [number]) for number in range(3)]
            wait_until(lambda: pending(server, "left") == 3)
        assert [outputs(each.result())["Y"] for each in queued] == [[0], [1], [2]]
    assert worker(server, "left") != before
    assert (state(server, "left"), stuck(server, "left")) == (("READY", ""), 0)
    assert metric(server, "despina_hangs_total", "left") >= 1
    server.wait_for_log("on requests that nobody waits for, and was killed")


def test_a_native_hang_in_a_shared_worker_fails_no_call_to_its_other_models(server):
    def count(model):
        return outputs(post(server, f"models/{model}/infer", **count_to(3)))["y"]

    assert count("counter") == [4]
    with Bystander(server):
        with open_request(server, "models/counter/infer", **count_to(2**62)):
            wait_until(lambda: stuck(server, "counter") == 1)
        queued = later(count, "counter")
        while not queued.done():
            assert count("housemate") == [4]
    assert (queued.result(), state(server, "counter")) == ([4], ("READY", ""))


def test_a_load_repairs_a_stuck_model_and_a_client_that_waits_is_answered(server, tmp_path):
    before = worker(server, "awaited")
    with Bystander(server), client_of(server, "awaited", tmp_path / "began", gated(tmp_path / "gate")) as client:
        wait_until(lambda: stuck(server, "awaited") == 1)
        ready, reason = state(server, "awaited")
        assert ready == "READY" and "stuck" in reason and "a client still waits" in reason
        queued = later(infer, server, "awaited")
        wait_until(lambda: pending(server, "awaited") == 1)
        assert post(server, "repository/models/awaited/load").status_code == 200
        assert worker(server, "awaited") != before
        assert queued.result().status_code == 503
        (tmp_path / "gate").touch()
        assert client.recv(12) == b"HTTP/1.1 200"


def test_a_load_abandons_a_stuck_thread(server, tmp_path):
    worker(server, "threaded")
    with Bystander(server):
        with client_of(server, "threaded", tmp_path / "began", "time.sleep(3600)"):
            pass
        wait_until(lambda: state(server, "threaded")[0] == "UNAVAILABLE")
        assert (stuck(server, "threaded"), get(server, "models/threaded/ready").status_code) == (1, 400)
        refused = infer(server, "threaded")
        assert refused.status_code == 503 and "loading the model replaces it" in refused.text
        assert post(server, "repository/models/threaded/load").status_code == 200
        assert outputs(infer(server, "threaded", [7]))["Y"] == [7]
        assert (state(server, "threaded"), stuck(server, "threaded")) == (("READY", ""), 0)
        server.wait_for_log("leaving it behind")


def test_an_async_model_whose_loop_is_blocked_is_replaced(server, tmp_path):
    path = "models/blocked/generate_stream"
    with Bystander(server):
        assert '"Y":3' in post(server, path, X=[3]).text
        with open_request(server, path, X=[1], code=f"os.mkdir({str(tmp_path / 'began')!r}); time.sleep(3600)"):
            wait_until((tmp_path / "began").exists)
        wait_until(lambda: metric(server, "despina_worker_restarts_total", "blocked") == 1)
        assert '"Y":4' in post(server, path, X=[4]).text


def test_an_unload_ends_a_load_that_hangs_in_its_warm_up(server, models, tmp_path):
    sample = 'model_warmup { name: "w" batch_size: 1 inputs { key: "X" value { %s } } }'
    config = TENSORS + sample % "data_type: TYPE_FP32 dims: 1 zero_data: true"
    hang = f"def execute(self, requests): os.mkdir({str(tmp_path / 'began')!r}); time.sleep(3600)"
    write_script(models, "cold", hang, config)
    with Bystander(server):
        load = later(post, server, "repository/models/cold/load")
        wait_until((tmp_path / "began").exists)
        server.wait_for_log("model 'cold' has been loading for")
        assert post(server, "repository/models/cold/unload").status_code == 200
        assert "was unloaded" in load.result().text
        write_puppet(models, "cold", config)
        assert post(server, "repository/models/cold/load").status_code == 200


def test_sigterm_ends_a_server_whose_models_hang_in_every_way(tmp_path):
    models, forever = tmp_path / "models", "time.sleep(3600)"
    write_puppet(models, "busy")
    write_puppet(models, "untidy", TENSORS + IN_A_THREAD)
    write_model(models, "native", "instance_group { count: 1 }" + IN_A_THREAD, endless_loop())
    for name, config in (("closing", TENSORS), ("closing_thread", TENSORS + IN_A_THREAD)):
        write_script(models, name, f"def execute(self, requests): pass\ndef finalize(self): {forever}", config)
    with serve_with_bystander(models, *FLAGS, "--exit-timeout-secs=0.5") as server, contextlib.ExitStack() as stack:
        with Bystander(server):
            for name, config in (("loading", TENSORS), ("loading_thread", TENSORS + IN_A_THREAD)):
                write_puppet(models, name, config, at_import=f"os.mkdir({str(tmp_path / name)!r}); {forever}")
                stack.enter_context(open_request(server, f"repository/models/{name}/load"))
                wait_until((tmp_path / name).exists)
            thread = "threading.Thread(target=time.sleep, args=(3600,), daemon=False).start()"
            outputs(infer(server, "untidy", untidy=thread))
            child = "import subprocess; subprocess.Popen(['sleep', '3600'])"
            waiting = stack.enter_context(
                client_of(server, "busy", tmp_path / "began", f"{child}; {thread}; {forever}")
            )
            assert outputs(post(server, "models/native/infer", **count_to(3)))["y"] == [4]
            for _ in range(2):
                stack.enter_context(open_request(server, "models/native/infer", **count_to(2**62)))
            wait_until(lambda: pending(server, "native") == 1)
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert server.stop() == 0
        assert waiting.recv(12) == b"HTTP/1.1 503"
    wait_until(lambda: not any(map(is_alive, family)))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_sigterm_ends_a_server_whose_own_loop_or_interpreter_is_held(tmp_path):
    """Each server takes the whole margin, so the two run side by side."""

    def status(name, finalize, block_the_loop):
        models, began = tmp_path / name, tmp_path / f"{name}.began"
        body = f"""
        def execute(self, requests):
            loop = requests[0]._request.outlet._responder._loop
            loop.call_soon_threadsafe(lambda: (os.mkdir({str(began)!r}), time.sleep(3600)))

        def finalize(self):
            {finalize}
        """
        write_script(models, "m", body, TENSORS + IN_A_THREAD)
        with serve_with_bystander(models, "--exit-timeout-secs=0") as server:
            if block_the_loop:
                later(infer, server, "m")
                wait_until(began.exists)
            started = time.monotonic()
            return server.stop(), time.monotonic() - started > 7

    with concurrent.futures.ThreadPoolExecutor() as pool:
        loop = pool.submit(status, "loop", "pass", True)
        gil = pool.submit(status, "gil", "import ctypes; ctypes.PyDLL(None).sleep(3600)", False)
        assert loop.result() == gil.result() == (1, True)
