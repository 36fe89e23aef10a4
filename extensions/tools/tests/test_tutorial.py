"""Runs the commands of docs/serving/tutorial.md."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.workloads import mlp, session
from despina.testing import ServerProcess, load_config

TUTORIAL = Path(__file__).parents[3] / "docs/serving/tutorial.md"


def test_four_commands_give_a_tuned_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    add, tune, serve, infer = map(shlex.split, re.findall(r"```sh\n(.*)\n```", TUTORIAL.read_text()))
    rows = mlp.inputs(3)["x"]
    Path("ranker.onnx").write_bytes(mlp.model)
    np.savetxt("rows.csv", rows, delimiter=",")

    def run(*command):
        result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(*add)
    untuned = load_config("models/ranker")
    # A later flag wins. A busy machine cannot promise 20 ms, and two trials show that the command works.
    printed = run(*tune, "--latency-budget=5s", "--time-budget=8s", "--trials=2")
    tuned = load_config("models/ranker")
    assert (tuned != untuned) == ("Saved in" in printed) != ("Keep the current config" in printed)
    assert "<svg" in Path("ranker-tuning.html").read_text()

    assert serve[1] == "serve"
    with ServerProcess(*serve[2:], command=serve[:1]) as server:
        found = re.findall(r"class (\d) +(\S+)", run(*infer, "-u", server.http))
    scores = session(mlp.model).run(None, {"x": rows})[0]
    assert [int(index) for index, _ in found] == np.argsort(-scores)[:, :3].ravel().tolist()
    assert [float(score) for _, score in found] == pytest.approx(-np.sort(-scores)[:, :3].ravel(), abs=1e-3)
