"""Follows docs/from-triton/migrating.md, from real Triton to Despina and back."""

import codecs
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from support.tools_models import ROW, python_model, step
from support.triton import TritonProcess

from despina.testing import ServerProcess, write_model

PAGE = (Path(__file__).parents[2] / "docs/from-triton/migrating.md").read_text(encoding="utf-8")
LINES = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", " ").splitlines()
BATCHED = f"max_batch_size: 8\n{ROW}"


def commands(start):
    found = [shlex.split(line)[len(start.split()) :] for line in LINES if line.startswith(start)]
    assert found, start
    return found


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python_model(tmp_path / "models", "ranker", f"{BATCHED}dynamic_batching {{}}", "x", "return reply(y=np.tanh(x))")
    return tmp_path / "models"


def despina(*arguments):
    result = subprocess.run([sys.executable, "-m", "despina", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def triton(*more):
    ((repository, *flags),) = commands("tritonserver")
    return TritonProcess(Path(repository.partition("=")[2]).resolve(), *flags, *more)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_check_compare_and_measure(models):
    steps = step("ranker", {"x": "x"}, {"y": "once"}) + step("ranker", {"x": "once"}, {"y": "y"})
    write_model(models, "twice", f'platform: "ensemble" {BATCHED} ensemble_scheduling {{ {steps} }}', {})
    Path("rows.csv").write_text("0.5,1,-2,3\n0,0.25,8,-1\n")
    with triton() as old:
        before = snapshot(models)
        assert "--http-thread-count has no effect" in despina("check", *commands("despina check")[0])

        # ServerProcess takes the repository as a path, and picks free ports.
        ((repository, *flags),) = commands("despina serve")
        with ServerProcess(repository.partition("=")[2], *(flag for flag in flags if "-port=" not in flag)) as new:
            addresses = {"8000": old.http, "8001": old.grpc, "9000": new.http, "9001": new.grpc}

            def here(command):
                return [re.sub(r"localhost:(\d+)", lambda port: addresses[port[1]], word) for word in command]

            every, own = (despina("compare", *here(command)) for command in commands("despina compare"))
            assert "2 of 2 models passed" in every and "1 of 1 model" in own
            assert json.loads(Path("report.json").read_text())["models"][0]["outputs"]["y"]["values"] == 16
            for command in commands("despina perf"):
                despina("perf", *here(command), "--request-count=64", "--json=figures.json")
                assert json.loads(Path("figures.json").read_text())["version"] == 1
        assert snapshot(models) == before


def test_what_triton_does_with_despina_s_additions(models):
    shutil.copytree(models / "ranker/1", models / "ranker/2")
    (models / "ranker/rollout.json").write_text('{"format": 1, "live": 1}')
    with (models / "ranker/config.pbtxt").open("a") as config:
        config.write('\nparameters { key: "despina.execution_deadline_ms" value { string_value: "60000" } }')
    marked = python_model(models, "marked", BATCHED, "x", "return reply(y=x)") / "config.pbtxt"
    marked.write_bytes(codecs.BOM_UTF8 + marked.read_bytes())

    def version(server, model):
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [0, 0, 0, 0]}]}
        answer = httpx.post(f"http://{server.http}/v2/models/{model}/infer", json=body, timeout=60)
        return answer.json().get("model_version")

    with ServerProcess(models) as new:
        assert (version(new, "ranker"), version(new, "marked")) == ("1", "1")
    with triton("--exit-on-error=false") as old:
        assert (version(old, "ranker"), version(old, "marked")) == ("2", None)
    with pytest.raises(RuntimeError, match="unrecognized option '--frontends"), triton("--frontends=2"):
        pass
