"""What the Dockerfile's build arguments make its install step ask for. Nothing is installed."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import tomllib
import yaml
from support.cluster.image import ROOT, copy_context

ARGUMENTS = {
    name: value.strip('"')
    for name, value in re.findall(r"^ARG (\w+)=(.*)", (ROOT / "deploy/Dockerfile").read_text(), re.M)
}
KSERVE_FORMATS = {
    "fil": {"xgboost", "lightgbm"},
    "function": {"python"},
    "onnxruntime": {"onnx"},
    "sklearn": {"sklearn", "mlflow"},
}
"""Those of each backend whose format is not named after it."""


@pytest.fixture
def source(tmp_path):
    return copy_context(tmp_path / "src")


def install(source, **arguments):
    environment = {**os.environ, **ARGUMENTS, "PYTHON": os.path.realpath(sys.executable), **arguments}
    command = ["sh", source / "deploy/install.sh", source.parent / "despina"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_kserves_runtime_lists_the_formats_of_every_backend():
    runtime = yaml.safe_load((ROOT / "deploy/kserve/runtime.yaml").read_text())
    backends = [file.parent.name for file in ROOT.glob("backends/*/pyproject.toml")]
    formats = {"triton"}.union(*(KSERVE_FORMATS.get(name, {name}) for name in backends))
    assert {each["name"] for each in runtime["spec"]["supportedModelFormats"]} == formats


def asked_of_pip(source, **arguments):
    """A stand-in for the environment's Python prints its arguments."""
    (folder := source.parent / "despina/bin").mkdir(parents=True)
    for name in ("python", "despina"):
        (folder / name).symlink_to(shutil.which("echo"))
    result = install(source, PYTHON="true", **arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("backends", "requirements", "added"),
    [("tensorrt", "", True), ("tensorrt,onnxruntime", "", False), ("tensorrt", "onnxruntime-gpu", False)],
)
def test_tensorrt_gets_one_build_of_the_fp16_converter(source, backends, requirements, added):
    asked = asked_of_pip(source, DEVICE="cuda", BACKENDS=backends, REQUIREMENTS=requirements)
    assert ("onnxruntime" in asked.split()) == added


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_backend_is_installed_with_its_runtime(source, device):
    names = {path.name for path in (source / "backends").iterdir()} - (
        {"tensorrt", "vllm"} if device == "cpu" else set()
    )
    printed = asked_of_pip(source, DEVICE=device, BACKENDS=" ".join(names))
    asked = dict(re.findall(r"\./backends/(\w+)(?:\[(\w+)\])?", printed))
    assert asked.keys() == names
    for name, extra in asked.items():
        extras = tomllib.loads((source / "backends" / name / "pyproject.toml").read_text())["project"][
            "optional-dependencies"
        ]
        runtimes = extras.keys() & ({"cpu"} if device == "cpu" else {"gpu", "cu13", "runtime"})
        assert {extra} - {""} == runtimes, name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"DEVICE": "gpu"}, "takes cpu or cuda"),
        ({"BACKENDS": "python,onnx"}, "BACKENDS has 'onnx' but takes any of: fil function"),
        ({"BACKENDS": "tensorrt"}, "needs DEVICE=cuda"),
        ({"BACKENDS": "python vllm"}, "the vllm backend needs DEVICE=cuda"),
        ({"EXTENSIONS": "nothing"}, "EXTENSIONS has 'nothing'"),
    ],
)
def test_a_bad_build_argument_is_named_before_anything_is_installed(source, arguments, message):
    result = install(source, **arguments)
    assert result.returncode == 2 and message in result.stderr
    assert not (source.parent / "despina").exists()
