"""What a user is told when the runtime is missing, doubled or without a GPU."""

import os
import subprocess
import sys

import onnxruntime
import pytest
from support.onnx_models import identity

from despina.backend import Device, Unavailable
from despina_onnxruntime.model import OnnxModel


def python(code, path):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def test_the_plugin_imports_no_runtime(tmp_path):
    result = python("import sys, despina_onnxruntime.plugin; print('onnxruntime' in sys.modules)", tmp_path)
    assert result.stdout == "False\n"


@pytest.mark.parametrize("remains", ["None", "type(sys)('onnxruntime')"], ids=["nothing", "an empty folder"])
def test_a_missing_runtime_says_what_to_install(tmp_path, remains):
    result = python(f"import sys; sys.modules['onnxruntime'] = {remains}; import despina_onnxruntime.model", tmp_path)
    assert "ONNX Runtime cannot be imported" in result.stderr
    assert "'pip install onnxruntime', or 'pip install onnxruntime-gpu'" in result.stderr


def test_two_builds_are_reported(tmp_path):
    assert "installed together" not in python("import despina_onnxruntime.model", tmp_path).stderr
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    result = python("import despina_onnxruntime.model", tmp_path)
    assert result.returncode == 0
    assert "run 'pip uninstall onnxruntime onnxruntime-gpu'" in result.stderr


def test_the_cpu_build_refuses_a_gpu_instance(make_context, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert not OnnxModel.can_use_gpu()
    with pytest.raises(Unavailable, match=r"no CUDA support.*onnxruntime-gpu"):
        OnnxModel.describe(make_context(identity("FP32", [1]), device=Device("GPU", 0)))


def test_a_session_that_fell_back_to_the_cpu_is_refused(make_context, monkeypatch):
    # Like a GPU build with no CUDA libraries, the runtime now lists the provider and then drops it.
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda file, *_, **__: real(file, providers=listed[1:]))
    monkeypatch.setattr("despina_onnxruntime.session.wants_stream", lambda *_: False)  # A stream needs a driver.
    assert OnnxModel.can_use_gpu()
    with pytest.raises(Unavailable, match="could not start CUDAExecutionProvider"):
        OnnxModel.describe(make_context(identity("FP32", [1]), device=Device("GPU", 0)))
