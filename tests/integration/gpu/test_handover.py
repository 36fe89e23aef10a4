"""Device tensors between the server and real worker processes: on the doubles, and on real GPUs.

The doubles run a stream's work only when something waits for it, so a wait that is missing gives a wrong answer.
"""

import collections
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import support.gpu_doubles
import tritonclient.http
from numpy.testing import assert_array_equal
from prometheus_client.parser import text_string_to_metric_families
from support.gpu_doubles.fixtures import HARDWARE, GpuServer
from support.gpu_models import backend_for, write_gpu_model
from support.gpu_requirements import require
from support.tensorrt_models import parameters, rows
from tritonclient.utils import InferenceServerException

from despina.testing import write_model
from despina.testing.protocols import http_client

SCRIPTED = Path(support.gpu_doubles.__path__[0], "scripted_model.py").read_text()
POOL = 32 << 20
X = rows(2)

ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }"
TAKES = parameters(FORCE_CPU_ONLY_INPUT_TENSORS="no")
STATE = """sequence_batching {
    max_sequence_idle_microseconds: 600000000
    oldest { max_candidate_sequences: 4 %s }
    state { input_name: "old" output_name: "new" data_type: TYPE_FP32 dims: 3
            initial_state { name: "zeros" data_type: TYPE_FP32 dims: 3 zero_data: true } } }"""


def tensors(width=-1):
    return f"""max_batch_size: 8
        input {{ name: "x" data_type: TYPE_FP32 dims: {width} }}
        output {{ name: "y" data_type: TYPE_FP32 dims: {width} }}"""


def hosted(where):
    return parameters(**{"despina.hosting": where})


def chain(*models):
    names = ["x", *(f"after_{number}" for number in range(len(models) - 1)), "y"]
    steps = [
        f'step {{ model_name: "{model}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
        f'output_map {{ key: "y" value: "{target}" }} }}'
        for model, source, target in zip(models, names, names[1:], strict=False)
    ]
    return f'platform: "ensemble" {tensors(3)} ensemble_scheduling {{ {" ".join(steps)} }}'


@pytest.fixture(scope="module", params=HARDWARE)
def server(request, tmp_path_factory):
    if request.param == "real":
        require(["pytorch"])  # The scripted models compute with it.
    repository = tmp_path_factory.mktemp("models")
    for name, extra in {
        "a": TAKES,
        "b": TAKES,
        "plain": "",
        "elsewhere": TAKES,
        "stream": TAKES + "model_transaction_policy { decoupled: true }",
        "near": TAKES + hosted("thread"),
        "counter": TAKES + STATE % "" + 'output { name: "new" data_type: TYPE_FP32 dims: 3 }',
    }.items():
        write_model(repository, name, f'backend: "python" {tensors()} {ON_GPU} {extra}', {"1/model.py": SCRIPTED})
    in_pairs = STATE % "preferred_batch_size: 2 max_queue_delay_microseconds: 60000000"
    for name, kind, extra in [
        ("double", "double", hosted("thread")),
        ("isolated", "double", hosted("process")),
        ("cached", "double", "response_cache { enable: true }"),
        ("add_up", "add_up", in_pairs + hosted("thread")),
    ]:
        write_gpu_model(backend_for(request.param), repository, name, f"{tensors(3)} {ON_GPU} {extra}", kind)
    for models in ["a b", "a plain", "double isolated double", "isolated a", "double near double", "a elsewhere"]:
        write_model(repository, models.replace(" ", "_"), chain(*models.split()), {})
    flags = (f"--cuda-memory-pool-byte-size=0:{POOL}", "--cache-config=local,size=1000000", "--frontends=2")
    with GpuServer(request.param, repository, *flags) as server:
        yield server


def infer(server, model, x=X, *, options=None, outputs=("y",), **scripts):
    tensor = tritonclient.http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    wanted = [tritonclient.http.InferRequestedOutput(name) for name in outputs]
    with http_client(server) as client:
        result = client.infer(model, [tensor], outputs=wanted, parameters=scripts or None, **(options or {}))
    return result.as_numpy(outputs[-1])


def crossings(server):
    found = collections.Counter()
    for family in text_string_to_metric_families(httpx.get(f"http://{server.metrics}/metrics").text):
        for sample in family.samples if family.name.startswith("despina_cuda_ipc_") else ():
            found[f"{sample.labels['model']} {sample.labels.get('reason', 'ipc')}"] += int(sample.value)
    return found


@contextlib.contextmanager
def expect(server, routes=None, **copies):
    """How tensors crossed for each model and, where the doubles tell, how often they went `up` and `down` the bus."""
    before, start = crossings(server), len(server.log)
    yield
    assert dict(crossings(server) - before) == (routes or {})
    if server.hardware == "doubles":
        done = collections.Counter(re.findall(r"GPU double: (.*)", server.log[start:]))
        names = {"up": "copy host to device", "down": "copy device to host", "opened": "open"}
        assert {key: done[names[key]] for key in copies} == copies


TRIPLE = "y = upload(host(x)) * 3"


def test_two_workers_hand_over_on_the_device_and_open_the_memory_once(server):
    infer(server, "a_b", a=TRIPLE)
    with expect(server, {"a ipc": 1, "b ipc": 1}, down=1, opened=0):
        assert_array_equal(infer(server, "a_b", a=TRIPLE, b="y = gpu(x) * 5"), 15 * X)


def test_threads_and_workers_hand_over_in_both_directions(server):
    with expect(server, {"isolated ipc": 2}, up=1, down=1):
        assert_array_equal(infer(server, "double_isolated_double"), 8 * X)
    with expect(server, {"isolated ipc": 1, "a ipc": 1}, up=1, down=1):
        assert_array_equal(infer(server, "isolated_a", a="y = gpu(x) * 5"), 10 * X)


def test_a_python_model_in_a_thread_takes_and_gives_device_tensors(server):
    with expect(server, up=1, down=1):
        assert_array_equal(infer(server, "double_near_double", near="y = gpu(x) * 5"), 20 * X)
    assert_array_equal(infer(server, "near", near="y = gpu(call('b', upload(host(x)) * 3)) * 5"), 15 * X)


def test_a_model_that_has_not_asked_for_device_tensors_gets_none(server):
    with expect(server, down=1):
        assert_array_equal(infer(server, "a_plain", a=TRIPLE, plain="y = -host(x)"), -3 * X)
    with expect(server, {"a ipc": 1}, down=1):
        assert_array_equal(infer(server, "a", a="y = call('plain', upload(host(x)) * 3)", plain="y = -host(x)"), -3 * X)


def test_calls_pass_results_on_without_the_host(server):
    script = "y = gpu(call('b', call('isolated', call('double', upload(host(x)))))) * 3"
    with expect(server, {"a ipc": 6, "isolated ipc": 2, "b ipc": 2}, down=1):
        assert_array_equal(infer(server, "a", a=script, b="y = gpu(x) * 5"), 60 * X)


def test_a_caller_gets_results_where_it_prefers_them(server):
    prefer = "preferred_memory=pb.PreferredMemory(pb.TRITONSERVER_MEMORY_{}, 0)".format
    with expect(server):
        assert_array_equal(infer(server, "plain", plain=f"y = host(call('double', x, {prefer('CPU')}))"), 2 * X)
    assert_array_equal(infer(server, "a", a=f"y = gpu(call('plain', x, {prefer('GPU')})) * 3"), 3 * X)
    script = f"y = gpu(next(call('stream', x, True, {prefer('GPU')}))) * 3"
    assert_array_equal(infer(server, "a", a=script, stream="send(x)"), 3 * X)
    assert_array_equal(infer(server, "plain", plain="y = -call('double', x).as_numpy()"), -2 * X)


@pytest.mark.parametrize("model", ["a", "near"])
@pytest.mark.parametrize(
    "script",
    [
        "with side_stream(): v = named('v', upload(host(x)) * 3)",
        "v = upload(host(x)); w = named('v', v); v.mul_(3); v = w",
        "v = named('v', (upload(host(x)) * 3).__dlpack__())",
    ],
)
def test_a_tensor_is_read_after_the_work_that_was_queued_for_it(server, model, script):
    assert_array_equal(infer(server, model, **{model: script + "\ny = call('double', v)"}), 6 * X)


@pytest.mark.parametrize("model", ["a", "near"])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("with side_stream(): y = named('y', upload(host(x)) * 3)", 3 * X),
        ("y = named('y', upload(host(x)) * 3)\nwith side_stream(): y = y.as_numpy()", 3 * X),
        ("y = named('y', (upload(host(x)) * 3).T)\nwith side_stream(): y = y.as_numpy().T", 3 * X),
        ("y = call('double', x); gpu(y).mul_(3)", 6 * X),
    ],
)
def test_a_copy_to_the_host_comes_after_the_work_on_other_streams(server, model, script, expected):
    assert_array_equal(infer(server, model, **{model: script}), expected)


@pytest.mark.parametrize("model", ["a", "near"])
def test_a_model_may_overwrite_what_it_was_given_and_what_it_has_sent(server, model):
    script = "v = call('double', x); w = call('b', v); y = gpu(v) + gpu(w)"
    assert_array_equal(infer(server, model, b="gpu(x).mul_(5); y = x", **{model: script}), 12 * X)
    script = "v = upload(host(x)); w = call('b', v); v.mul_(0); v.cpu(); y = w"
    assert_array_equal(infer(server, model, **{model: script}), X)


def test_memory_is_not_reused_while_a_models_kernel_waits_to_read_it(server):
    wide = np.ones((1, 1 << 20), np.float32)
    infer(server, "a", wide, a="y = call('b', upload(host(x)))", b="with side_stream(): kept[0] = gpu(x) * 2\ny = x")
    for _ in range(6):
        infer(server, "a", 7 * wide, a="y = call('b', upload(host(x)))", b="gpu(x); y = x")
    # The default stream does not wait for the other one, but the pool has by now.
    assert_array_equal(infer(server, "b", b="y = kept.pop(0)"), 2 * wide)


def test_a_stream_longer_than_its_window_arrives_in_order(server):
    produce = "v = upload(host(x))\nfor n in range(100): send(v * n)"
    consume = "y = np.float32([[np.asarray(gpu(each).cpu())[0, 0] for each in call('stream', x, True)]])"
    with expect(server, {"stream ipc": 100, "a ipc": 100}):
        assert_array_equal(infer(server, "a", a=consume, stream=produce), [X[0, 0] * np.arange(100)])


def test_an_empty_tensor_crosses(server):
    assert infer(server, "a", X[:, :0], a="y = gpu(call('b', upload(host(x)))) * 2").shape == (2, 0)


def test_the_cache_takes_device_tensors(server):
    for _ in range(2):
        assert_array_equal(infer(server, "a", a="y = call('cached', upload(host(x)) * 3)"), 6 * X)
    with http_client(server) as client:
        (statistics,) = client.get_inference_statistics("cached")["model_stats"]
    assert statistics["inference_stats"]["cache_hit"]["count"] == 1


def test_the_pool_is_reused(server):
    script = "v = upload(host(x))\nfor _ in range(40): y = call('b', v)"
    wide = np.ones((1, POOL // 64), np.float32)
    with expect(server, {"a ipc": 80, "b ipc": 80}):
        assert_array_equal(infer(server, "a", wide, a=script), wide)


def test_what_does_not_fit_the_pool_goes_through_the_host(server):
    script = f"y = host(call('b', upload(np.ones((1, {POOL // 4 + 1}), np.float32))))[:, -2:]"
    with expect(server, {"a pool": 1}):
        assert infer(server, "a", a=script).tolist() == [[1, 1]]
    assert (
        "instance 'a_0_0': a device tensor goes through host memory, because the GPU's pool has no room" in server.log
    )


def test_a_strided_tensor_goes_through_the_host(server):
    with expect(server, {"a layout": 1}):
        assert_array_equal(infer(server, "a", a="y = host(call('b', (upload(host(x)) * 3).T))"), 3 * X.T)


def test_a_worker_that_does_not_see_the_gpu_gets_a_copy(server):
    for _ in range(2):  # It asks for the first, and is sent the second.
        with expect(server, {"a ipc": 1, "elsewhere visibility": 1}):
            assert_array_equal(infer(server, "a_elsewhere", a=TRIPLE, elsewhere="y = -host(x)"), -3 * X)


def test_a_gpu_has_each_processs_own_number(server):
    if len(server.uuids) < 2:
        pytest.skip("needs two GPUs")
    there = "assert x.__dlpack_device__() == (2, 0); y = gpu(x) * 3"
    here = "y = call('elsewhere', upload(host(x), 1)); assert y.__dlpack_device__() == (2, 1)"
    with expect(server, {"a ipc": 2, "elsewhere ipc": 2}):
        assert_array_equal(infer(server, "a", a=here, elsewhere=there), 3 * X)


def step(number, sequence):
    return {"sequence_id": sequence, "sequence_start": number == 0, "sequence_end": number == 2}


def test_implicit_state_of_a_worker_stays_on_the_device(server):
    script = "new = upload(host(x)) + (upload(host(old)) if old.is_cpu() else gpu(old)); y = x"
    with expect(server, {"counter ipc": 3}, down=0):
        for number in range(2):
            infer(server, "counter", X[:1], options=step(number, 1), counter=script)
    with expect(server, {"counter ipc": 2}, down=1):
        total = infer(server, "counter", X[:1], options=step(2, 1), outputs=("y", "new"), counter=script)
    assert_array_equal(total, 3 * X[:1])


def test_implicit_states_share_a_batch_on_the_device(server):
    def together(*steps):
        with ThreadPoolExecutor(2) as threads:
            answers = threads.map(lambda each: infer(server, "add_up", each[1] * X[:1], options=step(*each)), steps)
            return [-answer[0, 0] / X[0, 0] for answer in answers]

    assert together((0, 1), (0, 10)) == [1, 10]
    with expect(server, up=1, down=1):
        assert together((1, 1), (1, 10)) == [2, 20]
    # The new sequence's state is on the host. Whether it goes up with the inputs depends on who arrives first.
    with expect(server, down=1):
        assert together((0, 100), (2, 10)) == [100, 30]
    assert together((2, 1), (2, 100)) == [3, 200]


def test_a_tensor_outlives_the_worker_that_made_it_and_a_dead_worker_keeps_no_memory(server):
    big = f"upload(np.ones((1, {POOL * 3 // 32}), np.float32))"
    infer(server, "a", a="kept[0] = call('b', x); y = x", b=TRIPLE)
    with expect(server, {"a ipc": 2, "b ipc": 2}):
        for number in range(2):
            infer(server, "a", a=f"call('b', {big}); y = x", b=f"kept[{number}] = x; y = np.float32([[0]])")
    with expect(server, {"a pool": 1}):
        infer(server, "a", a=f"call('b', {big}); y = x")
    with pytest.raises(InferenceServerException, match="was killed by SIGKILL"):
        infer(server, "b", b="os.kill(os.getpid(), 9)")
    with expect(server, {"a ipc": 4, "b ipc": 4}):
        infer(server, "a", a=f"v = [call('b', {big}) for _ in range(2)]; y = x")
    assert_array_equal(infer(server, "a", a="y = gpu(kept.pop(0)) * 2"), 6 * X)


@pytest.mark.parametrize("hardware", HARDWARE)
def test_models_of_one_worker_hand_over_on_the_device_and_one_can_leave(tmp_path, hardware):
    for name in ("first", "second", "third"):
        write_gpu_model(backend_for(hardware), tmp_path, name, f"{tensors(3)} {ON_GPU}")
    for name in ("first", "third"):
        write_model(tmp_path, f"{name}_second", chain(name, "second"), {})
    with GpuServer(hardware, tmp_path, "--model-control-mode=explicit", "--load-model=*") as server:
        assert_array_equal(infer(server, "first_second"), 4 * X)
        # The second reads the first's own memory, unless it has had to wait until that was in the pool.
        assert +crossings(server) in ({"first ipc": 1}, {"first ipc": 1, "second ipc": 1})
        with http_client(server) as client:
            client.unload_model("first_second")
            client.unload_model("first")
        assert_array_equal(infer(server, "third_second"), 4 * X)
