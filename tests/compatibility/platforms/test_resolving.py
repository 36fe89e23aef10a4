"""Everything that the core and the CPU backends need has a wheel for Linux on Arm and for macOS."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).parents[3]
EXTRAS = {
    "core": ("cloud", "otel", "redis"),
    "backends/fil": ("sklearn",),
    "backends/onnxruntime": ("cpu",),
    "backends/openvino": (),
    "backends/function": (),
    "backends/huggingface": ("cpu", "torch"),
    "backends/python": (),
    "backends/pytorch": (),
    "backends/sklearn": ("mlflow",),
    "backends/tensorflow": ("cpu",),
    "extensions/kafka": (),
    "extensions/openai": (),
    "extensions/predict": (),
    "extensions/tools": (),
}
RUNTIMES = {"uvloop", "pysimdjson", "treelite", "numba", "onnxruntime", "openvino", "torch", "tensorflow"}


def requirements():
    for folder, extras in EXTRAS.items():
        project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for group in (project["dependencies"], *(project["optional-dependencies"][extra] for extra in extras)):
            yield from (requirement for requirement in group if not requirement.startswith("despina"))


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("platform", ["aarch64-manylinux_2_35", "aarch64-apple-darwin"])
def test_there_is_a_wheel_for_every_requirement(platform, python, tmp_path, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--only-binary=:all:", "--python", sys.executable]
    command += [f"--python-platform={platform}", f"--python-version={python}"]
    result = subprocess.run(command, input="\n".join(requirements()), capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"^(\S+)==", result.stdout, re.MULTILINE)) >= RUNTIMES
