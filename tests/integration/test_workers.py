"""Worker processes: crashes, deadlines, restarts, and what is left when the server ends."""

import itertools
import os
import signal
import threading

import numpy as np
import psutil
import pytest
from support.python_models import (
    DECOUPLED,
    TENSORS,
    floats,
    get,
    infer,
    later,
    lines,
    metric,
    open_request,
    outputs,
    parameter,
    pending,
    post,
    state,
    statistics,
    stream,
    tell,
    write_ensemble,
    write_puppet,
)
from support.triton import wait_until

from despina.testing import ServerProcess
from despina.testing.protocols import PROTOCOLS, ask

# A file in the model's hidden folder makes the next start wait, or fail.
GUARDED = """
folder = os.path.dirname(os.path.dirname(__file__)) + "/.signals"
while os.path.exists(folder + "/wait"): time.sleep(0.005)
if os.path.exists(folder + "/fail"): os._exit(9)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_puppet(root, "a", at_import=GUARDED)
    (root / "a/.signals").mkdir()
    write_puppet(root, "other")
    write_puppet(root, "streaming", DECOUPLED)
    write_puppet(root, "pair", TENSORS + "instance_group { count: 2 }")
    write_puppet(root, "hurried", TENSORS + parameter("despina.execution_deadline_ms", 3000))
    write_ensemble(root, "chain", "other X=X : Y=t", "a X=t : Y=Y")
    return root


@pytest.fixture(scope="module")
def server(repository):
    flags = ("--model-control-mode=explicit", "--load-model=*", "--max-worker-restarts=2")
    with ServerProcess(repository, *flags) as server:
        yield server


def worker(server, model):
    return tell(server, model, "told = os.getpid()")


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hold(server, model, folder, then=""):
    """Occupy a model until `folder/go` exists. The requests before it are quick, so later ones are sent ahead."""
    for _ in range(3):
        outputs(infer(server, model))
    code = f"note('{folder}/held'); until(lambda: os.path.exists('{folder}/go')); {then}"
    held = later(infer, server, model, **{model: code})
    wait_until((folder / "held").exists)
    return held


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os._exit(3)", "exited with status 3"),
        ("import ctypes; ctypes.string_at(0)", "was killed by SIGSEGV"),
        ("os.abort()", "was killed by SIGABRT"),
    ],
)
def test_a_crash_fails_only_its_own_request(server, tmp_path, code, cause):
    before = worker(server, "a")
    crashing = hold(server, "a", tmp_path, code)
    waiting = []
    for number in range(5):
        waiting.append(later(infer, server, "a", [number], a=f"note('{tmp_path}/ran', int(x[0]))"))
        wait_until(lambda: pending(server, "a") == len(waiting))
    (tmp_path / "go").touch()
    assert crashing.result().status_code == 500
    assert crashing.result().json()["error"].startswith("model 'a' failed: the worker of instance 'a_0")
    assert cause in crashing.result().json()["error"]
    assert [outputs(reply.result())["Y"] for reply in waiting] == [[0], [1], [2], [3], [4]]
    assert lines(tmp_path / "ran") == list("01234")
    assert worker(server, "a") != before


def test_a_crash_amid_quick_requests_neither_loses_nor_repeats_the_others(server, tmp_path):
    held = hold(server, "a", tmp_path)
    code = f"note('{tmp_path}/ran', int(x[0])); x[0] == 6 and os._exit(1)"
    waiting = []
    for number in range(12):
        waiting.append(later(infer, server, "a", [number], a=code))
        wait_until(lambda: pending(server, "a") == len(waiting))
    (tmp_path / "go").touch()
    assert [reply.result().status_code for reply in (held, *waiting)] == [200] * 7 + [500] + [200] * 5
    assert lines(tmp_path / "ran") == list(map(str, range(12)))


def test_a_segfault_logs_the_line_of_the_model(server):
    infer(server, "other", other="import ctypes; ctypes.string_at(0)")
    worker(server, "other")
    assert "Segmentation fault" in server.log
    assert 'other/1/model.py", line' in server.log


def test_a_forked_child_cannot_disturb_the_worker(server, tmp_path):
    code = f"""
if not (child := os.fork()):
    note('{tmp_path}/said', show(ask('other').exec()))
    os._exit(0)
os.waitpid(child, 0)
told = os.getpid()
"""
    assert tell(server, "a", code) == worker(server, "a")
    assert lines(tmp_path / "said") == ["(1, 'a process that a model has forked cannot reach the server')"]


def test_sys_exit_fails_the_request_and_spares_the_worker(server):
    before = worker(server, "a")
    assert "SystemExit: 4" in infer(server, "a", a="raise SystemExit(4)").json()["error"]
    assert worker(server, "a") == before


def test_probes_and_the_index_tell_the_truth_during_a_restart(server, repository):
    worker(server, "a")
    restarts = metric(server, "despina_worker_restarts_total", "a")
    (repository / "a/.signals/wait").touch()
    try:
        assert infer(server, "a", a="os._exit(3)").status_code == 500
        paths = ("models/a/ready", "models/chain/ready", "health/ready", "health/live", "models/other/ready")
        assert [get(server, path).is_success for path in paths] == [False, False, False, True, True]
        assert state(server, "a")[0] == "LOADING"
        assert "exited with status 3" in state(server, "a")[1]
        waiting = later(infer, server, "a", [5])
        wait_until(lambda: pending(server, "a") == 1)
    finally:
        (repository / "a/.signals/wait").unlink()
    assert outputs(waiting.result()) == {"Y": [5]}
    assert state(server, "a") == ("READY", "")
    assert get(server, "health/ready").is_success
    assert metric(server, "despina_worker_restarts_total", "a") == restarts + 1


def test_a_crash_loop_ends_as_unavailable_until_the_model_is_loaded_again(server, repository):
    worker(server, "a")
    (repository / "a/.signals/fail").touch()
    try:
        infer(server, "a", a="os._exit(3)")
        refused = infer(server, "a")
        assert refused.status_code == 503
        assert "crash loop, 3 failures in a row" in refused.json()["error"]
        assert state(server, "a")[0] == "UNAVAILABLE"
        assert "exited with status 9" in state(server, "a")[1]
        assert not get(server, "health/ready").is_success
    finally:
        (repository / "a/.signals/fail").unlink()
    assert post(server, "repository/models/a/load").status_code == 200
    assert outputs(infer(server, "a")) == {"Y": [1]}


def test_a_worker_that_dies_while_loading_fails_the_load(server, repository):
    write_puppet(repository, "stillborn", at_import="os.abort()")
    assert "was killed by SIGABRT" in post(server, "repository/models/stillborn/load").json()["error"]
    post(server, "repository/models/stillborn/unload")


def test_one_instance_serves_while_the_other_is_down(server, tmp_path):
    held = hold(server, "pair", tmp_path)
    assert infer(server, "pair", pair="os._exit(1)").status_code == 500
    assert get(server, "models/pair/ready").is_success
    (tmp_path / "go").touch()
    assert outputs(held.result()) == {"Y": [1]}


def test_a_crash_ends_the_streams_that_the_worker_held(server):
    code = "send([1]); threading.Timer(0.1, os._exit, [2]).start(); self.kept = request"
    [[first, error]] = stream(server, "streaming", [1], streaming=code)
    assert first == [1]
    assert "exited with status 2" in error


def test_a_crash_cancels_the_calls_that_the_worker_had_made(server, tmp_path):
    inner = f"note('{tmp_path}/began'); until(request.is_cancelled); note('{tmp_path}/cancelled')"
    outer = f"s = ask('other').exec(decoupled=True); until(lambda: os.path.exists('{tmp_path}/began')); os._exit(1)"
    assert infer(server, "a", a=outer, other=inner).status_code == 500
    wait_until((tmp_path / "cancelled").exists)


@pytest.mark.parametrize("code", ["time.sleep(600)", "import re; re.match('(a+)+$', 'a' * 99 + 'b')"])
def test_a_batch_past_its_deadline_is_killed(server, code):
    worker(server, "hurried")
    reply = infer(server, "hurried", hurried=code)
    assert "passed its execution deadline of 3000 ms" in reply.json()["error"]
    assert outputs(infer(server, "hurried")) == {"Y": [1]}


def test_the_deadline_is_for_each_batch_and_not_for_the_queue(server):
    replies = [later(infer, server, "hurried", hurried="time.sleep(0.4)") for _ in range(10)]
    assert [reply.result().status_code for reply in replies] == [200] * 10


def test_requests_that_wait_in_the_worker_can_still_be_cancelled(server, tmp_path):
    for _ in range(3):  # After quick requests, later ones are sent ahead.
        outputs(infer(server, "a"))
    failures = statistics(server, "a")["inference_stats"]["fail"]["count"]
    code = f"note('{tmp_path}/ran', int(x[0]))"
    # Cancellations reach a worker in order, so it has the waiting request's before this one lets it go on.
    busy = f"note('{tmp_path}/held'); until(request.is_cancelled)"
    with open_request(server, "models/a/infer", inputs=[floats(1)], parameters={"a": busy}):
        wait_until((tmp_path / "held").exists)
        with open_request(server, "models/a/infer", inputs=[floats(1)], parameters={"a": code}):
            wait_until(lambda: pending(server, "a") == 1)
            kept = later(infer, server, "a", [2], a=code)
            wait_until(lambda: pending(server, "a") == 2)
        wait_until(lambda: statistics(server, "a")["inference_stats"]["fail"]["count"] == failures + 1)
        assert pending(server, "a") == 1
    assert outputs(kept.result())["Y"] == [2]
    assert lines(tmp_path / "ran") == ["2"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_large_tensors_stay_right_while_their_blocks_are_reused(server, protocol):
    random = np.random.default_rng(0)
    arrays = [random.random(size, np.float32) for size in (150_528, 16_384, 16_383, 0, 1, 3_000_000) * 4]
    answers = ask(server, protocol, "chain", [({"X": array}, ()) for array in arrays])
    assert all(np.array_equal(answer["Y"], array) for answer, array in zip(answers, arrays, strict=True))


def test_a_large_input_that_a_model_keeps_is_not_overwritten(server):
    keep = "self.kept = getattr(self, 'kept', []) + [x[5:]]; y = [0]"
    for number in range(4):
        outputs(infer(server, "other", [number] * 20_000, other=keep))
    assert tell(server, "other", "told = [sorted(set(kept.tolist())) for kept in self.kept]") == [[0], [1], [2], [3]]


def test_a_tensor_larger_than_the_shared_memory_takes_the_socket(server):
    code = "told = float(values_of(ask('other', np.ones(70_000_000, np.float32)).exec())[0])"
    code = f"values_of = lambda response: response.output_tensors()[0].as_numpy(); {code}"
    assert tell(server, "a", code, other="y = [x.sum(dtype=float)]") == 70_000_000


def test_killing_a_worker_50_times_under_load(server):
    stop = threading.Event()
    numbers = itertools.count()
    workers = []

    def load(model):
        right, failed = 0, []
        while not stop.is_set():
            number = next(numbers)
            reply = infer(server, model, [number], a="y = [x[0], os.getpid()]", other="y = [x[0], 0]")
            if reply.status_code != 200:
                failed.append(reply.json()["error"])
                continue
            echoed, pid = outputs(reply)["Y"]
            assert echoed == number
            right += 1
            if pid and pid not in workers:
                workers.append(pid)
        return right, failed

    def counts(model):
        figures = statistics(server, model)["inference_stats"]
        return np.array([figures["success"]["count"], figures["fail"]["count"]])

    worker(server, "a")
    bystander, before = worker(server, "other"), counts("a")
    victims, others = [later(load, "a") for _ in range(6)], later(load, "other")
    try:
        for kills in range(1, 51):
            wait_until(lambda kills=kills: len(set(workers)) >= kills)
            os.kill(int(workers[-1]), signal.SIGKILL)
        wait_until(lambda: len(set(workers)) > 50)
    finally:
        stop.set()
    right = sum(victim.result()[0] for victim in victims)
    failed = [error for victim in victims for error in victim.result()[1]]
    assert len(failed) <= 50
    assert all("was killed by SIGKILL" in error for error in failed)
    assert (counts("a") - before).tolist() == [right, len(failed)]
    assert others.result()[0] > 0
    assert others.result()[1] == []
    assert worker(server, "other") == bystander


def test_restarts_leak_no_descriptors_or_mappings(server):
    def held():
        worker(server, "a")
        process = psutil.Process(server.process.pid)
        arenas = sum("memfd:despina" in region.path for region in process.memory_maps(grouped=False))
        return np.array([process.num_fds(), arenas])

    before = held()
    for _ in range(4):
        infer(server, "a", a="os._exit(1)")
        worker(server, "a")
    wait_until(lambda: all(held() <= before + np.array([2, 0])), 10)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_when_the_server_ends(tmp_path, ending):
    write_puppet(tmp_path / "models", "a")
    write_puppet(tmp_path / "models", "idle")
    (tmp_path / "scratch").mkdir()
    spawn = "import subprocess; subprocess.Popen(['sleep', '600'])"
    # The regular expression holds the GIL, so no thread of the worker can notice anything.
    stuck = f"{spawn}; note('{tmp_path}/held'); import re; re.match('(a+)+$', 'a' * 99 + 'b')"
    with ServerProcess(
        tmp_path / "models", "--exit-timeout-secs=1", env={"TMPDIR": str(tmp_path / "scratch")}
    ) as server:
        outputs(infer(server, "idle", [1] * 50_000, idle=spawn))
        later(infer, server, "a", a=stuck)
        wait_until((tmp_path / "held").exists)
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(family) == 4
        mapped = {region.path for member in family for region in member.memory_maps()}
        assert not [path for path in mapped if path.startswith("/dev/shm")]
        server.stop(ending)
        wait_until(lambda: all(map(gone, family)))
    assert not list((tmp_path / "scratch").iterdir())
    assert not list((tmp_path / "models").rglob("__pycache__"))
