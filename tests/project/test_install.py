"""Each documented way of installing gives a working server outside the checkout."""

import os
import shutil
import subprocess
import sys
import uuid
import zipfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import tomllib
from support import minilm_reference
from support.onnx_models import add_sub
from support.programs import conda_environment
from tritonclient.http import InferInput
from tritonclient.utils import shared_memory

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import PROTOCOLS, ask, http_client

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")

ECHO_CONFIG = """
input { name: "x" data_type: TYPE_FP32 dims: [2] }
output { name: "y" data_type: TYPE_FP32 dims: [2] }
"""
ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""
FUNCTION = """
import despina

@despina.model
def double(x: int) -> int:
    return 2 * x
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree's files, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    settings = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message=All files"]):
        run("git", *settings, *command, cwd=folder)
    return folder


def build(project, folder):
    """A wheel, built from the source distribution."""
    run(*UV, "build", project, "--out-dir", folder, "--python", sys.executable)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def wheels(clone, tmp_path_factory):
    return [build(clone / name, tmp_path_factory.mktemp("wheel")) for name in ("core", "backends/onnxruntime")]


@pytest.fixture(scope="module")
def more_wheels(clone, tmp_path_factory):
    names = [name for name in bundled_projects() if name not in ("core", "backends/onnxruntime")]
    return [build(clone / name, tmp_path_factory.mktemp("wheel")) for name in names]


def install(venv, projects, *arguments, **options):
    """Pip installs Despina's own packages, with no index. For speed, uv first brings what those declare they need."""
    needs = {"pip"}
    for project in projects:
        file = tomllib.loads((ROOT / project / "pyproject.toml").read_text())
        needs.update(file["build-system"]["requires"], file["project"]["dependencies"])
        needs.update(file["project"].get("optional-dependencies", {}).get("cpu", ()))
    python = venv / "bin/python"
    run(*UV, "venv", venv, "--python", sys.executable)
    run(*UV, "pip", "install", "--python", python, *(need for need in needs if not need.startswith("despina")))
    run(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", *arguments, **options)
    assert Path(run(python, "-c", "import despina; print(despina.__file__, end='')")).is_relative_to(venv)


def bundled_projects():
    bundled = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [requirement.partition("{root:uri}/")[2] for requirement in bundled]


def check_server(venv, repository):
    """It serves a repository, a function and a model from the hub."""
    a, b, text = np.float32([1, 2]), np.float32([10, 20]), "The weather is lovely today."
    write_model(repository, "onnx", None, {"1/model.onnx": add_sub([2])})
    write_model(repository, "echo", ECHO_CONFIG, {"1/model.py": ECHO})
    Path("app.py").write_text(FUNCTION)
    served = (repository, "app.py", "Xenova/all-MiniLM-L6-v2")
    with ServerProcess(*served, command=[str(venv / "bin/despina")]) as server:
        assert httpx.post(f"http://{server.http}/v2/models/double/predict", json={"x": 21}, timeout=60).json() == 42
        reply = httpx.post(
            f"http://{server.http}/v1/embeddings", json={"model": "all-MiniLM-L6-v2", "input": text}, timeout=60
        )
        vector = np.array(reply.json()["data"][0]["embedding"])
        np.testing.assert_allclose(vector / np.linalg.norm(vector), minilm_reference.embed(text), atol=1e-5)
        for protocol in PROTOCOLS:
            assert ask(server, protocol, "onnx", [({"a": a, "b": b}, ())])[0]["sum"].tolist() == [11, 22]
            assert ask(server, protocol, "echo", [({"x": a}, ())])[0]["y"].tolist() == [1, 2]
        assert server.stop() == 0


@pytest.mark.parametrize("target", [".", "git+{url}"])
def test_the_root_installs_the_core_and_the_usual_backends(clone, tmp_path, target):
    folder = clone if target == "." else None
    install(tmp_path / "venv", bundled_projects(), target.format(url=clone.as_uri()), cwd=folder)
    check_server(tmp_path / "venv", tmp_path / "models")


def test_the_wheels_install_a_server(wheels, more_wheels, tmp_path):
    core, backend = wheels
    install(tmp_path / "venv", bundled_projects(), core, f"{backend}[cpu]", *more_wheels)
    check_server(tmp_path / "venv", tmp_path / "models")


def test_the_core_and_one_backend_are_enough(wheels, tmp_path):
    core, backend = wheels
    install(tmp_path / "venv", ("core", "backends/onnxruntime"), core, f"{backend}[cpu]")
    write_model(tmp_path / "models", "onnx", None, {"1/model.onnx": add_sub([2])})
    inputs = {"a": np.float32([1, 2]), "b": np.float32([10, 20])}
    with ServerProcess("models", command=[str(tmp_path / "venv/bin/despina")]) as server:
        for protocol in PROTOCOLS:
            assert ask(server, protocol, "onnx", [(inputs, ())])[0]["sum"].tolist() == [11, 22]
        assert server.stop() == 0


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_the_wheels_serve_on_later_pythons(wheels, more_wheels, tmp_path, version):
    (core, backend), venv, models = wheels, tmp_path / "venv", tmp_path / "models"
    run(*UV, "venv", venv, "--python", conda_environment(f"python={version}") / "bin/python")
    pinned = ("--python", venv / "bin/python", "--constraints", ROOT / "constraints.txt")
    run(*UV, "pip", "install", *pinned, core, f"{backend}[cpu]", *more_wheels)
    assert run(venv / "bin/python", "--version").startswith(f"Python {version}.")
    despina = str(venv / "bin/despina")

    Path("onnx.onnx").write_bytes(add_sub([None, 2]))
    run(despina, "add", "onnx.onnx")
    write_model(models, "echo", ECHO_CONFIG.replace("[2]", "[-1]"), {"1/model.py": ECHO})
    run(despina, "check", models)
    flags, warnings = ("--frontends=2", "--allow-client-shm=true"), {"PYTHONWARNINGS": "default::DeprecationWarning"}
    with ServerProcess(models, *flags, command=[despina], env=warnings) as server:
        a, large = np.float32([[1, 2]]), np.arange(200_000, dtype=np.float32)
        for protocol in PROTOCOLS:
            assert ask(server, protocol, "onnx", [({"a": a, "b": 10 * a}, ())])[0]["sum"].tolist() == [[11, 22]]
            np.testing.assert_array_equal(ask(server, protocol, "echo", [({"x": large}, ())])[0]["y"], large)
        np.testing.assert_array_equal(echo_from_shared_memory(server, large), large)
        assert "33" in run(despina, "infer", "onnx", "a=1,3", "b=10,30", "-u", server.http)
        run(despina, "perf", "-m", "onnx", "-u", f"grpc://{server.grpc}", "--request-count=50")
        assert "2 of 2 models passed" in run(despina, "compare", server.http, f"grpc://{server.grpc}", "--samples=2")
        assert server.stop() == 0
    assert "Traceback" not in server.log and "DeprecationWarning" not in server.log


def echo_from_shared_memory(server, x):
    key = f"/despina-{uuid.uuid4().hex[:8]}"
    region = shared_memory.create_shared_memory_region("in", key, x.nbytes)
    try:
        shared_memory.set_shared_memory_region(region, [x])
        with http_client(server) as client:
            client.register_system_shared_memory("in", key, x.nbytes)
            tensor = InferInput("x", list(x.shape), "FP32").set_shared_memory("in", x.nbytes)
            return client.infer("echo", [tensor]).as_numpy("y")
    finally:
        shared_memory.destroy_shared_memory_region(region)


def test_the_gpu_extra_resolves_to_the_gpu_build_alone(wheels):
    core, backend = wheels
    command = ("pip", "compile", "-", "--no-annotate", "--no-header", "--python", sys.executable)
    pins = run(*UV, *command, "--python-platform=x86_64-manylinux_2_28", input=f"{core}\n{backend}[gpu]\n")
    assert [line.split("==")[0] for line in pins.splitlines() if line.startswith("onnxruntime")] == ["onnxruntime-gpu"]


def test_the_wheels_hold_the_licence_and_the_typing_marker(wheels):
    for wheel, package in zip(wheels, ("despina", "despina_onnxruntime"), strict=True):
        with zipfile.ZipFile(wheel) as archive:
            assert f"{package}/py.typed" in archive.namelist()
            (licence,) = (name for name in archive.namelist() if name.endswith(".dist-info/licenses/LICENSE"))
            assert archive.read(licence) == (ROOT / "LICENSE").read_bytes()


def test_every_package_has_its_own_copy_of_the_licence():
    for project in ["core", *ROOT.glob("backends/*"), *ROOT.glob("extensions/*")]:
        # A source distribution leaves a link out.
        licence = ROOT / project / "LICENSE"
        if (ROOT / project / "pyproject.toml").exists():
            assert not licence.is_symlink() and licence.read_bytes() == (ROOT / "LICENSE").read_bytes(), licence
