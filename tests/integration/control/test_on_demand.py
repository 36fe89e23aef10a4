"""Loading at the first request, unloading when idle, and the memory budget."""

import concurrent.futures
import random

import numpy as np
import pytest
from support.control import PYTHON, TENSORS, adder, chain, error, ok, script, serve, write_adder
from support.triton import wait_until

import despina
from despina.builtin.on_demand import budget as budgeting
from despina.testing import write_model

X = {"x": np.zeros((1, 1), np.float32)}


def takes(megabytes):
    return f'parameters {{ key: "despina.memory_mb" value {{ string_value: "{megabytes}" }} }}'


def loaded(server):
    return {row["name"] for row in server.index(ready=True)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("cold")


@pytest.fixture(scope="module")
def api(models):
    with serve(models, "--load-on-demand=true", "--model-load-thread-count=1") as api:
        yield api


def test_the_first_requests_share_one_load(api, models):
    write_adder(models, "part", 1)
    write_model(models, "whole", chain("part", "part"), {})
    assert api.ready("whole") and not api.loaded() & {"whole", "part"}
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda x: api.infer("whole", x), range(8))) == list(range(2, 10))
    assert api.server.log.count("loaded 'part'") == 1


def test_metadata_loads_a_model_too(api, models):
    write_adder(models, "asked", 1)
    assert not api.http.get("models/asked/versions/2/ready").is_success
    assert ok(api.http.get("models/asked")).json()["inputs"][0]["name"] == "x"
    assert "version 2 is not found" in error(api.request("asked", version=2), 404)


@pytest.mark.parametrize(
    ("name", "config", "wanted"),
    [("newest", None, [3]), ("chosen", "version_policy { specific { versions: [1, 2] } }", [1, 2])],
)
def test_a_version_is_ready_only_if_a_load_would_serve_it(api, models, name, config, wanted):
    def ready():
        return [number for number in range(5) if api.http.get(f"models/{name}/versions/{number}/ready").is_success]

    write_adder(models, name, 1, 2, 3, config=config)
    assert ready() == wanted and name not in api.loaded()
    assert api.answers(name, wanted[-1]) and ready() == wanted


def test_unknown_and_broken_models_leave_the_server_ready(api, models):
    assert "is not found" in error(api.request("nothing"), 404)
    assert not api.ready("nothing") and not api.index("nothing")
    write_model(models, "broken", None, {"1/model.onnx": ""})
    for _ in range(3):
        assert "is empty" in error(api.request("broken"), 503)
    assert api.ready()
    write_adder(models, "broken", 3)
    wait_until(lambda: api.answers("broken", 3))
    assert api.server.log.count("failed to load 'broken'") < 3


def test_a_warm_up_may_call_a_model_that_is_not_loaded(api, models):
    write_adder(models, "callee", 4)
    call = "pb.InferenceRequest(model_name='callee', requested_output_names=['y'], inputs=[pb.Tensor('x', x)]).exec()"
    data = '{ key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } }'
    config = f'{PYTHON}model_warmup [{{ name: "w" batch_size: 1 inputs {data} }}]'
    write_model(
        models, "caller", config, {"1/model.py": script(f"pb.get_output_tensor_by_name({call}, 'y').as_numpy()")}
    )
    assert api.infer("caller") == 4


def test_waiting_requests_keep_their_order_and_can_be_cancelled(tmp_path):
    code = script("self.count", f"self.count = 0; wait_for('{tmp_path}/go')", "self.count += 1")
    write_model(tmp_path / "models", "counter", PYTHON, {"1/model.py": code})
    with despina.Server(tmp_path / "models", load_on_demand=True) as server:
        calls = [server.submit("counter", X) for _ in range(4)]
        misfit = server.submit("counter", {"z": X["x"]})
        calls[1].cancel()
        with pytest.raises(despina.Error, match="cancelled while its model was loading"):
            calls.pop(1).result()
        (tmp_path / "go").touch()
        assert [call.result()["y"].item() for call in calls] == [1, 2, 3]
        with pytest.raises(despina.Error, match="'z'"):
            misfit.result()


def test_idle_models_go_unless_they_are_pinned_busy_or_needed(tmp_path):
    models = tmp_path / "models"
    for name in ("idle", "pinned", "step", "part"):
        write_adder(models, name, 1)
    write_model(models, "pipeline", chain("step"), {})
    write_model(models, "whole", chain("part"), {})
    write_model(models, "busy", PYTHON, {"1/model.py": script("1", before=f"wait_for('{tmp_path}/go')")})
    options = {"model_idle_secs": 0.2, "pin_model": ["pinned", "pipeline"], "model_control_mode": "explicit"}
    with despina.Server(models, load_on_demand=True, **options) as server:
        assert loaded(server) == {"pinned", "pipeline", "step"}
        running = server.submit("busy", X)
        wait_until((tmp_path / "go.reached").exists)
        server.load("idle", config='{"max_batch_size": 3}')
        server.infer("whole", X)
        wait_until(lambda: loaded(server) == {"pinned", "pipeline", "step", "busy"})
        (tmp_path / "go").touch()
        running.result()
        wait_until(
            lambda: (
                {"name": "busy", "version": "1", "state": "UNAVAILABLE", "reason": "idle for 0.2 s"} in server.index()
            )
        )
        assert server.config("idle")["max_batch_size"] == 3


def test_a_rollout_outlasts_an_eviction(tmp_path):
    write_adder(tmp_path, "cold", 1, 2)
    with serve(tmp_path, "--load-on-demand=true", "--model-idle-secs=0.2", "--model-control-mode=explicit") as api:
        assert ok(api.rollout("cold", "promote", version=1, persist=False)).json()["previous"] == 2
        wait_until(lambda: not api.loaded())
        assert api.infer("cold") == 1


def test_the_least_recently_used_makes_room(tmp_path):
    for amount, name in enumerate("abcd"):
        write_adder(tmp_path, name, amount, ballast=900_000)
    write_adder(tmp_path, "double", 9, config=takes(2))
    write_adder(tmp_path, "huge", 9, config=takes(2.5))
    write_model(tmp_path, "cd", chain("c", "d"), {})
    with despina.Server(tmp_path, load_on_demand=True, model_memory_budget_mb=3, pin_model="a") as server:
        for name, after in (
            ("b", "a b"),
            ("c", "a b c"),
            ("b", "a b c"),
            ("d", "a b d"),
            ("double", "a double"),
            ("cd", "a c d cd"),
            ("b", "a d b"),
        ):
            server.infer(name, X)
            assert loaded(server) == set(after.split()), name
        with pytest.raises(despina.Error, match="but --model-memory-budget-mb is 3 and pinned models take 1 MB"):
            server.infer("huge", X)
        assert loaded(server) == {"a", "d", "b"} and server.ready()


def test_a_busy_model_is_waited_for_and_never_evicted(tmp_path, monkeypatch):
    models = tmp_path / "models"
    write_model(models, "busy", PYTHON + takes(2), {"1/model.py": script("1", before=f"wait_for('{tmp_path}/go')")})
    for name in ("impatient", "patient"):
        write_adder(models, name, 2, config=takes(2))
    with despina.Server(models, load_on_demand=True, model_memory_budget_mb=3) as server:
        running = server.submit("busy", X)
        wait_until((tmp_path / "go.reached").exists)
        monkeypatch.setattr(budgeting, "_PATIENCE", 0.1)
        with pytest.raises(despina.Error, match="the models that fill it are busy"):
            server.infer("impatient", X)
        monkeypatch.setattr(budgeting, "_PATIENCE", 100)
        waiting = server.submit("patient", X)
        wait_until(lambda: any(row.get("state") == "LOADING" for row in server.index()))
        (tmp_path / "go").touch()
        assert (running.result()["y"].item(), waiting.result()["y"].item()) == (1, 2)
        assert loaded(server) == {"patient"}


def test_a_workers_memory_is_measured(tmp_path):
    for name in ("one", "two"):
        write_model(tmp_path, name, PYTHON, {"1/model.py": script("1", "self.held = np.ones(200_000_000, np.uint8)")})
    with despina.Server(tmp_path, load_on_demand=True, model_memory_budget_mb=380) as server:
        for name in ("one", "two", "one"):
            server.infer(name, X)
            assert loaded(server) == {name}


def test_constant_eviction_fails_no_request(tmp_path):
    for number in range(8):
        write_adder(tmp_path, f"m{number}", number, config=TENSORS + takes(1))
    write_model(tmp_path, "m8", chain("m3", "m5"), {})
    with despina.Server(tmp_path, load_on_demand=True, model_memory_budget_mb=4) as server:

        def client(seed):
            for number in random.Random(seed).choices(range(9), k=30):
                assert server.infer(f"m{number}", X)["y"].item() == number
                assert len(loaded(server) - {"m8"}) <= 4

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(client, range(4)))


def test_polling_follows_only_the_models_in_use(tmp_path):
    for name in ("used", "unused"):
        write_adder(tmp_path, name, 1)
    with despina.Server(tmp_path, load_on_demand=True, model_control_mode="poll", repository_poll_secs=0.05) as server:
        server.infer("used", X)
        for name in ("unused", "used"):
            write_model(tmp_path, name, None, {"2/model.onnx": adder(2)})
        wait_until(lambda: server.infer("used", X)["y"].item() == 2)
        assert loaded(server) == {"used"}
