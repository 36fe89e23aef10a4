"""Where model control meets sequences, streams, calls between models and crashes."""

import os
import signal
import threading

import numpy as np
import pytest
from support.control import PYTHON, chain, ok, script, serve, write_adder
from support.python_models import later, open_request
from support.triton import wait_until

import despina
from despina.base.control import ModelMetadata
from despina.builtin.on_demand import budget
from despina.engine.execution import ensemble
from despina.engine.models import loader
from despina.testing import write_model

X = {"x": np.zeros((1, 1), np.float32)}
PATIENCE = 60
ZEROS = '{ key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } }'
WARM = f'{PYTHON}model_warmup [{{ name: "w" batch_size: 1 inputs {ZEROS} }}]'
STATEFUL = PYTHON + "sequence_batching { max_sequence_idle_microseconds: 600000000 }"


def relay(callee, before="pass"):
    """A model.py that passes on another model's answer, or its error."""
    call = f"pb.InferenceRequest(model_name='{callee}', requested_output_names=['y'], inputs=[pb.Tensor('x', x)])"
    return {"1/model.py": script(before=f"{before}; return {call}.exec()")}


def answer(call):
    return later(call.result).result(PATIENCE)["y"].item()


def state(server, model):
    return next(row.get("state") for row in server.index() if row["name"] == model)


@pytest.mark.parametrize("callee", ["self", "warming", "ensemble", "serving"])
def test_a_load_that_waits_for_itself_fails(tmp_path, callee):
    write_model(tmp_path, "self", WARM, relay(callee))
    write_model(tmp_path, "warming", WARM, relay("self"))
    write_model(tmp_path, "ensemble", chain("self"), {})
    write_model(tmp_path, "serving", PYTHON, relay("self"))
    with despina.Server(tmp_path, load_on_demand=True) as server, pytest.raises(despina.Error, match="deadlock"):
        answer(server.submit("self", X))


def test_a_loading_model_is_not_kept_waiting_for_its_own_metadata(tmp_path, monkeypatch):
    write_adder(tmp_path, "curious", 1)
    start = loader.Instance.start

    async def ask_first(instance):
        await instance.calls.call(ModelMetadata("curious"))
        return await start(instance)

    monkeypatch.setattr(loader.Instance, "start", ask_first)
    with despina.Server(tmp_path, load_on_demand=True) as server, pytest.raises(despina.Error, match="no available"):
        answer(server.submit("curious", X))


def test_a_warm_up_may_call_a_model_that_is_queued_behind_it(tmp_path):
    models = tmp_path / "models"
    write_adder(models, "callee", 4)
    write_model(models, "caller", WARM, relay("callee", f"wait_for('{tmp_path}/go')"))
    with despina.Server(models, load_on_demand=True, model_load_thread_count=1) as server:
        calls = [server.submit("caller", X)]
        wait_until((tmp_path / "go.reached").exists)
        calls.append(server.submit("callee", X))
        wait_until(lambda: state(server, "callee") == "LOADING")
        (tmp_path / "go").touch()
        assert list(map(answer, calls)) == [4, 4]


def test_a_warm_up_may_call_a_fellow_step_that_was_asked_for_first(tmp_path):
    models = tmp_path / "models"
    write_model(models, "first", PYTHON, {"1/model.py": script("x + 1", f"wait_for('{tmp_path}/go')")})
    write_model(models, "second", WARM, relay("first"))
    write_model(models, "both", chain("first", "second"), {})
    with despina.Server(models, load_on_demand=True) as server:
        calls = [server.submit("first", X)]
        wait_until((tmp_path / "go.reached").exists)
        calls.append(server.submit("both", X))
        wait_until(lambda: state(server, "second") == "LOADING")
        (tmp_path / "go").touch()
        assert list(map(answer, calls)) == [1, 2]


def test_a_warm_up_that_calls_a_model_with_no_room_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_PATIENCE", 0.5)
    takes = ' parameters { key: "despina.memory_mb" value { string_value: "2" } }'
    write_adder(tmp_path, "callee", 4, config=takes)
    write_model(tmp_path, "caller", WARM + takes, relay("callee"))
    with (
        despina.Server(tmp_path, load_on_demand=True, model_memory_budget_mb=3) as server,
        pytest.raises(despina.Error, match="it needs 2 MB"),
    ):
        answer(server.submit("caller", X))


@pytest.mark.parametrize("config", [PYTHON, WARM], ids=["cold", "warmed"])
def test_a_worker_that_dies_just_after_it_has_started_fails_the_load(tmp_path, monkeypatch, config):
    record = f"pathlib.Path('{tmp_path}/pid').write_text(str(os.getpid()))"
    write_model(tmp_path / "models", "brief", config, {"1/model.py": script(initialize=record)})
    batches, died, heard = loader.warm_up_batches, loader.Instance.died, []

    def kill_first(*arguments):
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        wait_until(lambda: heard)
        return batches(*arguments)

    monkeypatch.setattr(loader, "warm_up_batches", kill_first)
    monkeypatch.setattr(loader.Instance, "died", lambda *arguments: heard.append(died(*arguments) or True))
    with (
        despina.Server(tmp_path / "models", model_control_mode="explicit") as server,
        pytest.raises(despina.Error, match="killed by SIGKILL"),
    ):
        later(server.load, "brief").result(PATIENCE)


def test_a_sequence_that_is_still_on_its_way_through_an_ensemble_outlasts_a_reload(tmp_path):
    models = tmp_path / "models"
    write_model(models, "gate", PYTHON, {"1/model.py": script(before=f"wait_for('{tmp_path}/go')")})
    write_model(models, "memory", STATEFUL, {"1/model.py": script("1")})
    write_model(models, "pipeline", chain("gate", "memory"), {})
    with despina.Server(models, model_control_mode="explicit", load_model=["*"]) as server:
        steps = [server.submit("pipeline", X, sequence_id=7, sequence_start=True)]
        wait_until((tmp_path / "go.reached").exists)
        write_model(models, "memory", STATEFUL, {"1/model.py": script("22")})
        server.load("memory")
        steps.append(server.submit("pipeline", X, sequence_id=7, sequence_end=True))
        server.index()  # The step has been admitted.
        (tmp_path / "go").touch()
        assert list(map(answer, steps)) == [1, 1]


@pytest.mark.parametrize("delay", ["an earlier step", "a call", "a load"])
def test_a_sequence_whose_start_was_accepted_can_end_after_sigterm(tmp_path, delay):
    models, wait = tmp_path / "models", f"wait_for('{tmp_path}/go')"
    write_model(models, "gate", PYTHON, {"1/model.py": script(before=wait)})
    write_model(models, "memory", STATEFUL, {"1/model.py": script("1", wait if delay == "a load" else "pass")})
    if delay == "a call":
        code = relay("memory", wait)["1/model.py"]
        flags = "correlation_id=request.correlation_id(), flags=request.flags(), model_name="
        write_model(models, "front", PYTHON, {"1/model.py": code.replace("model_name=", flags)})
    else:
        write_model(models, "front", chain("gate", "memory") if delay == "an earlier step" else chain("memory"), {})
    with serve(models, "--load-on-demand=true", "--exit-timeout-secs=120") as api:
        first = later(api.infer, "front", sequence_id=7, sequence_start=True)
        wait_until((tmp_path / "go.reached").exists)
        api.server.process.terminate()
        wait_until(lambda: "starts no new sequence" in api.request("none", sequence_id=8, sequence_start=True).text)
        (tmp_path / "go").touch()
        assert first.result(PATIENCE) == api.infer("front", sequence_id=7, sequence_end=True) == 1
        assert api.server.process.wait(PATIENCE) == 0


def test_a_cancelled_request_takes_its_mirrored_copy_along(tmp_path):
    models = tmp_path / "models"

    def endless(version):
        start = f"pathlib.Path('{tmp_path}/{version}.began').touch()"
        wait = "[time.sleep(0.01) for _ in iter(request.is_cancelled, True)]"
        return script(before=f"{start}; {wait}; pathlib.Path('{tmp_path}/{version}.ended').touch()")

    write_model(models, "endless", PYTHON, {"1/model.py": endless(1)})
    with serve(models, "--model-control-mode=explicit", "--load-model=endless") as api:
        write_model(models, "endless", None, {"2/model.py": endless(2)})
        ok(api.rollout("endless", "stage", version=2, mirror=1))
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}]
        with open_request(api.server, "models/endless/infer", inputs=inputs):
            wait_until(lambda: len(list(tmp_path.glob("*.began"))) == 2)
        wait_until(lambda: len(list(tmp_path.glob("*.ended"))) == 2)
        assert api.rollout("endless").json()["mirrored"] == {"sent": 1, "failed": 0, "skipped": 0}


def test_a_crashed_version_on_trial_leaves_its_ensemble_ready(tmp_path):
    write_model(tmp_path, "step", PYTHON, {"1/model.py": script("1")})
    write_model(tmp_path, "pipeline", chain("step"), {})
    with serve(tmp_path, "--model-control-mode=explicit", "--load-model=pipeline", "--max-worker-restarts=0") as api:
        write_model(tmp_path, "step", None, {"2/model.py": script(before="os._exit(1)")})
        ok(api.rollout("step", "stage", version=2, share=0.9))
        assert api.request("step", version=2).status_code == 500
        assert api.versions("step") == [1]
        assert all(api.ready() and api.ready("pipeline") for _ in range(10))


@pytest.mark.parametrize("first_fails", [False, True])
def test_a_sequence_keeps_its_order_past_a_step_with_several_instances(tmp_path, first_fails):
    models = tmp_path / "models"
    slow = f"x == 1 and wait_for('{tmp_path}/go'); assert x != {first_fails:d}"
    pair = PYTHON + "instance_group { count: 2 kind: KIND_CPU }"
    write_model(models, "prepare", pair, {"1/model.py": script("x", before=slow)})
    digits = script("self.total", "self.total = 0", "self.total = self.total * 10 + x")
    write_model(models, "memory", STATEFUL, {"1/model.py": digits})
    write_model(models, "pipeline", chain("prepare", "memory"), {})
    with despina.Server(models) as server:

        def step(digit, **flags):
            return server.submit("pipeline", {"x": np.float32([[digit]])}, sequence_id=7, **flags)

        assert answer(step(9, sequence_start=True)) == 9
        late, *others = step(1), step(2), step(3, sequence_end=True)
        wait_until(lambda: server.statistics("prepare")[0]["inference_count"] == 3)
        (tmp_path / "go").touch()
        assert list(map(answer, others)) == ([92, 923] if first_fails else [912, 9123])
        if not first_fails:
            assert answer(late) == 91


def loading(target):
    """A model.py that loads `target` when it is sent a 1."""
    return {"1/model.py": script("5", before=f"x == 1 and pb.load_model('{target}')")}


@pytest.mark.parametrize("target", ["warming", "ensemble", "roundabout"])
def test_a_load_whose_warm_up_needs_the_model_that_asked_for_it_fails(tmp_path, target):
    write_model(tmp_path, "asker", PYTHON, loading(target))
    write_model(tmp_path, "warming", WARM, relay("asker"))
    write_model(tmp_path, "ensemble", chain("warming"), {})
    write_model(tmp_path, "between", PYTHON, relay("asker"))
    write_model(tmp_path, "roundabout", WARM, relay("between"))
    with despina.Server(tmp_path, model_control_mode="explicit", load_model=["asker", "between"]) as server:
        with pytest.raises(despina.Error, match=r"deadlock: model '.*' calls"):
            answer(server.submit("asker", {"x": np.float32([[1]])}))
        assert not server.ready(target)
        later(server.load, target).result(PATIENCE)
        assert answer(server.submit(target, X)) == 5


def test_a_second_instance_can_answer_the_warm_up_of_a_model_that_the_first_loads(tmp_path):
    write_model(tmp_path, "asker", PYTHON + "instance_group { count: 2 kind: KIND_CPU }", loading("warming"))
    write_model(tmp_path, "warming", WARM, relay("asker"))
    with despina.Server(tmp_path, model_control_mode="explicit", load_model=["asker"]) as server:
        assert answer(server.submit("asker", {"x": np.float32([[1]])})) == 5
        assert server.ready("warming")


def test_a_load_that_a_model_asks_for_passes_one_whose_warm_up_waits_for_that_model(tmp_path):
    models = tmp_path / "models"
    code = script("5", before=f"x == 1 and (wait_for('{tmp_path}/go'), pb.load_model('plain'))")
    write_model(models, "asker", PYTHON, {"1/model.py": code})
    write_model(models, "warming", WARM, relay("asker", f"pathlib.Path('{tmp_path}/go').touch()"))
    write_adder(models, "plain", 1)
    options = {"model_control_mode": "explicit", "load_model": ["asker"], "model_load_thread_count": 1}
    with despina.Server(models, **options) as server:
        asking = server.submit("asker", {"x": np.float32([[1]])})
        wait_until((tmp_path / "go.reached").exists)
        later(server.load, "warming").result(PATIENCE)
        assert answer(asking) == 5
        assert server.ready("plain")


def test_cancelling_held_ensemble_requests_takes_work_in_proportion_to_their_number(tmp_path):
    models = tmp_path / "models"
    write_model(models, "gate", PYTHON, {"1/model.py": script("3", before=f"wait_for('{tmp_path}/go')")})
    write_model(models, "limited", chain("gate").replace("step {", "max_inflight_requests: 1 step {"), {})

    def lines_run_to_cancel(count):
        calls = [server.submit("limited", X) for _ in range(count)]
        server.index()  # They have all been admitted.
        before = len(lines)
        for call in reversed(calls):
            call.cancel()
        for call in calls:
            with pytest.raises(despina.Error, match="cancelled"):
                call.result()
        return len(lines) - before

    def trace(frame, *_):
        return lines.append(frame.f_lineno) or trace if frame.f_code.co_filename == ensemble.__file__ else None

    lines, earlier = [], threading.gettrace()
    threading.settrace(trace)
    try:
        with despina.Server(models) as server:
            first, second = server.submit("limited", X), server.submit("limited", X)
            wait_until((tmp_path / "go.reached").exists)
            few, many = lines_run_to_cancel(50), lines_run_to_cancel(500)
            (tmp_path / "go").touch()
            assert answer(first) == answer(second) == 3
    finally:
        threading.settrace(earlier)
    assert 0 < many < 12 * few
