"""The GPU benchmark's logic. Its figures mean nothing here. `make test-gpu-kit` runs its PyTorch models."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.gpu_doubles.install import environment
from support.gpu_doubles.machine import MISUSE

BATCHING = ("no batching", "batching")
ROWS = [
    *(f"Share of bare, {batching}, {count}" for batching in BATCHING for count in ("1 instance", "2 instances")),
    "Gain from batching",
    *(f"Gain from a second instance, {batching}" for batching in BATCHING),
]


def run(*arguments, **variables):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rounds=1", "--seconds=0.3", *arguments]
    root = Path(__file__).parents[3]
    return subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails():
    result = run(CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (1, "")
    assert "No NVIDIA GPU was found" in result.stderr


def figures(*arguments, **variables):
    """Each row of each table, by the table's title."""
    result = run(*arguments, **variables)
    assert result.returncode == 0 and MISUSE not in result.stderr, result.stderr
    tables = re.findall(r"\*\*(\S+), cut down, on \w+\*\*\n\n((?:\|.*\n)+)", result.stdout)
    return {title: dict(re.findall(r"\| (.*?) \| ([\d.,e-]+[%x] .*)", table)) for title, table in tables}


def test_it_gives_shares_gains_and_the_gpus_utilization():
    rows = figures("tensorrt", "--small", **environment() | {"GPU_DOUBLES_TRACE": ""})["MLP"]
    assert list(rows) == [*ROWS, "Share of bare, CUDA shared memory"]
    assert any("| 25% |" in row for row in rows.values())
