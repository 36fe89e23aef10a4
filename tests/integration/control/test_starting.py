"""What a server does with its repositories as it starts and stops."""

import concurrent.futures
import subprocess
import sys

import httpx
import pytest
from support.control import PYTHON, chain, error, ok, script, serve, write_adder
from support.triton import wait_until

import despina
from despina.testing import write_model


@pytest.mark.parametrize(
    ("files", "sentence"),
    [
        ({"model.onnx": "x"}, "has no version folder; move model.onnx to"),
        ({"1/ranker.onnx": "x"}, "rename ranker.onnx to model.onnx"),
        ({"1/model.onnx": "x", "config.pbtxt": "\nmax_bach_size: 1"}, "config.pbtxt:2: unknown field"),
    ],
)
def test_a_model_that_cannot_load_stops_the_server_with_a_sentence(tmp_path, files, sentence):
    write_adder(tmp_path, "fine", 1)
    write_model(tmp_path, "faulty", None, files)
    ports = [f"--{wire}-port=0" for wire in ("http", "grpc", "metrics")]
    command = [sys.executable, "-m", "despina", "serve", f"--model-repository={tmp_path}", "--host=127.0.0.1", *ports]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)
    assert result.returncode == 1
    assert sentence in result.stdout and "Traceback" not in result.stdout


@pytest.mark.parametrize("strict", [True, False])
def test_without_exit_on_error_the_rest_serve(tmp_path, strict):
    write_adder(tmp_path, "fine", 1)
    write_model(tmp_path, "faulty", None, {"1/model.onnx": ""})
    with serve(tmp_path, "--exit-on-error=false", f"--strict-readiness={strict}") as api:
        assert api.infer("fine") == 1
        assert "is empty" in api.reason("faulty") and "is empty" in error(api.request("faulty"), 404)
        assert api.ready() is not strict
        assert "--model-control-mode=explicit" in error(api.load("faulty"), 503)


@pytest.mark.parametrize(("names", "loaded"), [([], ""), (["both"], "both a b"), (["*"], "both a b c")])
def test_explicit_mode_starts_with_the_named_models(tmp_path, names, loaded):
    for name in "abc":
        write_adder(tmp_path, name, 1)
    write_model(tmp_path, "both", chain("a", "b"), {})
    with despina.Server(tmp_path, model_control_mode="explicit", load_model=names) as server:
        assert {row["name"] for row in server.index(ready=True)} == set(loaded.split())


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"model_control_mode": "explicit", "load_model": "fnie"}, "did you mean 'fine'"),
        ({"load_on_demand": True, "pin_model": "fnie"}, "did you mean 'fine'"),
        ({"model_idle_secs": 5}, "--model-idle-secs needs --load-on-demand"),
        ({"model_repository": "hf://org/name"}, "hf:// repositories are not supported"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, sentence):
    write_adder(tmp_path, "fine", 1)
    with pytest.raises(despina.Error, match=sentence):
        despina.Server(tmp_path, **options).start()


def test_a_failed_load_is_retried_as_often_as_asked(tmp_path):
    flaky = f"p = pathlib.Path('{tmp_path}/tries'); p.open('a').write('.'); assert len(p.read_text()) == 3"
    write_model(tmp_path / "models", "flaky", PYTHON, {"1/model.py": script("1", flaky)})
    with serve(tmp_path / "models", "--model-load-retry-count=2") as api:
        assert api.infer("flaky") == 1


def test_with_namespacing_an_ensemble_uses_its_own_repository(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    for amount, repository in enumerate((a, b), 1):
        write_adder(repository, "prepare", amount)
        write_model(repository, f"from-{repository.name}", chain("prepare"), {})
    write_adder(b, "unique", 7)
    write_model(c, "borrower", chain("unique"), {})
    write_model(c, "chooser", chain("prepare", step=f'model_namespace: "{b}"'), {})
    flags = ["--model-namespacing=true", "--model-control-mode=explicit", "--load-model=*"]
    with serve(a, f"--model-repository={b}", f"--model-repository={c}/", *flags) as api:
        assert [api.infer(name) for name in ("from-a", "from-b", "borrower", "chooser", "unique")] == [1, 2, 7, 2, 7]
        assert error(api.request("prepare")).startswith("There are 2 identifiers of model 'prepare' in global map")
        assert api.versions("prepare") == [1, 1]
        metrics = httpx.get(f"http://{api.server.metrics}/metrics", trust_env=False).text
        counts = [line for line in metrics.splitlines() if line.startswith('nv_inference_count{model="prepare"')]
        assert {line.split()[-1]: f'namespace="{b}"' in line for line in counts} == {"1": False, "2": True}

        write_adder(b, "prepare", 20)
        ok(api.load("prepare"))
        assert [api.infer(name) for name in ("from-a", "from-b")] == [1, 20]
        assert "ambiguous" in error(api.load("prepare", config="{}"))
        write_model(c, "undecided", chain("prepare"), {})
        assert "2 other repositories have; set model_namespace" in error(api.load("undecided"))
        ok(api.unload("prepare"))
        assert api.loaded() == {"unique", "borrower"}


def test_ensembles_and_inner_calls_finish_after_sigterm(tmp_path):
    models, go = tmp_path / "models", tmp_path / "go"
    write_adder(models, "last", 10)
    call = "pb.InferenceRequest(model_name='last', requested_output_names=['y'], inputs=[pb.Tensor('x', x)]).exec()"
    answer = f"pb.get_output_tensor_by_name({call}, 'y').as_numpy()"
    write_model(models, "caller", PYTHON, {"1/model.py": script(answer, before=f"wait_for('{go}')")})
    write_model(models, "waiter", PYTHON, {"1/model.py": script("1", before=f"wait_for('{go}2')")})
    write_model(models, "pipeline", chain("waiter", "caller", "last"), {})
    with serve(models) as api, concurrent.futures.ThreadPoolExecutor() as pool:
        answers = [pool.submit(api.infer, name) for name in ("caller", "pipeline")]
        wait_until(lambda: len(list(tmp_path.glob("*.reached"))) == 2)
        api.server.process.terminate()

        def refuses_connections():
            try:
                httpx.get(f"http://{api.server.http}/v2/health/live", trust_env=False)
            except httpx.TransportError:
                return True

        wait_until(refuses_connections)
        go.touch()
        go.with_name("go2").touch()
        assert [answer.result() for answer in answers] == [10, 21]
        assert api.server.process.wait(60) == 0


def test_sigterm_does_not_wait_for_a_load(tmp_path):
    write_model(tmp_path / "models", "endless", PYTHON, {"1/model.py": script("1", f"wait_for('{tmp_path}/never')")})
    flags = ["--model-control-mode=explicit", "--exit-timeout-secs=1"]
    with concurrent.futures.ThreadPoolExecutor() as pool, serve(tmp_path / "models", *flags) as api:
        load = pool.submit(api.load, "endless")
        wait_until((tmp_path / "never.reached").exists)
        assert api.server.stop() == 0
        assert load.exception() or "stopping" in error(load.result(), 503)
