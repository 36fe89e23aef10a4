"""The Dockerfile's install step, with its default arguments, in a clean environment. No image is built."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from support.onnx_models import identity, onnx_file
from support.watched import TENSORS, infer, infer_grpc, write_echo

from despina.testing import ServerProcess, write_model

ROOT = Path(__file__).parents[2]
ARGUMENTS = {
    name: value.strip('"')
    for name, value in re.findall(r"^ARG (\w+)=(.*)", (ROOT / "deploy/Dockerfile").read_text(), re.M)
}


@pytest.fixture
def source(tmp_path):
    """Only what the build context holds."""
    rules = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    ignore = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    (tmp_path / "src/deploy").mkdir(parents=True)
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tmp_path / "src" / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, tmp_path / "src" / name)
    return tmp_path / "src"


def install(source, **arguments):
    environment = {**os.environ, **ARGUMENTS, "PYTHON": os.path.realpath(sys.executable), **arguments}
    command = ["sh", source / "deploy/install.sh", source.parent / "despina"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_launch_line_for_tritons_image_starts_a_working_server(source, tmp_path, monkeypatch):
    result = install(source)
    assert result.returncode == 0, result.stdout + result.stderr
    shutil.rmtree(source)
    monkeypatch.chdir(tmp_path)
    repository = write_echo(tmp_path / "models")
    write_model(repository, "onnx", TENSORS, onnx_file(identity("FP32", [None, 2])))
    # ServerProcess puts `serve` and the repository after the command.
    command = ("sh", "-c", 'store=$2; shift 2; exec tritonserver --model-store="$store" "$@"', "sh")
    environment = {"PATH": f"{tmp_path}/despina/bin:{os.defpath}", "HOME": str(tmp_path), "PYTHONPATH": ""}
    flags = (
        "--allow-grpc=true",
        "--allow-http=true",
        "--strict-model-config=false",
        "--trace-config=mode=opentelemetry",
    )
    with ServerProcess(repository, *flags, command=command, env=environment) as server:
        assert infer(server, "echo").json()["outputs"][0]["data"] == [1, 2.5]
        assert infer_grpc(server, "onnx").tolist() == [[1, 2.5]]
        assert f"{tmp_path}/despina/bin/" in Path(f"/proc/{server.process.pid}/cmdline").read_text()
        assert server.stop() == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_backend_is_installed_with_its_runtime(source, device):
    """A stand-in for the environment's Python shows what pip would be asked for."""
    (folder := source.parent / "despina/bin").mkdir(parents=True)
    for name in ("python", "despina"):
        (folder / name).symlink_to(shutil.which("echo"))
    names = {path.name for path in (source / "backends").iterdir()} - (
        {"tensorrt", "vllm"} if device == "cpu" else set()
    )
    result = install(source, PYTHON="true", DEVICE=device, BACKENDS=" ".join(names))
    assert result.returncode == 0, result.stderr
    asked = dict(re.findall(r"\./backends/(\w+)(?:\[(\w+)\])?", result.stdout))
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
        ({"BACKENDS": "python,onnx"}, "BACKENDS has 'onnx' but takes any of: fil function onnxruntime"),
        ({"BACKENDS": "tensorrt"}, "needs DEVICE=cuda"),
        ({"BACKENDS": "python vllm"}, "the vllm backend needs DEVICE=cuda"),
        ({"EXTENSIONS": "nothing"}, "EXTENSIONS has 'nothing'"),
    ],
)
def test_a_bad_build_argument_is_named_before_anything_is_installed(source, arguments, message):
    result = install(source, **arguments)
    assert result.returncode == 2 and message in result.stderr
    assert not (source.parent / "despina").exists()
