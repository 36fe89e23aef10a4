"""The GPU benchmark's logic. Its figures mean nothing here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu_doubles.install import environment
from support.gpu_doubles.machine import MISUSE


def run(*arguments, **variables):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rounds=1", "--seconds=0.2", *arguments]
    root = Path(__file__).parents[3]
    return subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails():
    result = run(CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (1, "")
    assert "No NVIDIA GPU was found" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [(["onnxruntime", "--device=cpu"], {}), (["tensorrt", "--small"], environment() | {"GPU_DOUBLES_TRACE": ""})],
    ids=["cpu", "doubles"],
)
def test_it_gives_a_share_for_each_setting(arguments, variables):
    result = run(*arguments, **variables)
    assert result.returncode == 0 and MISUSE not in result.stderr, result.stderr
    shares = re.findall(rf"\| {arguments[0]}, (.*?) \| ([\d.,e-]+)%", result.stdout)
    settings = [
        f"{batching}, {count}" for batching in ("no batching", "batching") for count in ("1 instance", "2 instances")
    ]
    assert [setting for setting, _ in shares] == settings
