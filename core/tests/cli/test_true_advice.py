"""What a model that does not load is told to do must be something that helps."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.workloads import tensor, tiny
from despina.base.errors import Error
from despina.discovery.backends import Backends
from despina.discovery.first_party import FIRST_PARTY, how_to_install
from despina.plugins import BackendSpec
from despina.repository import ModelSource, resolve
from despina.testing import write_model

ROOT = Path(__file__).parents[3]
ONNX = {"1/model.onnx": tiny.model}
PYTHON = 'backend: "python"\n' + tensor("input", "x", [1]) + tensor("output", "y", [1])
SCRIPT = "class TritonPythonModel:\n    def execute(self, requests): ..."
INSTALL_TENSORFLOW = "pip install './backends/tensorflow[cpu]'"
HOPELESS = {
    "template": 'name: "${name}"\nmax_batch_size: ${size}\n# backend: "python"\nbackend: "tensorrtllm"',
    "misnamed": 'name: "other"\ninstance_group { kind: KIND_GPU }\n\nbackend: "fastertransformer"',
    "unclosed": 'input {\n\n\nplatform: "dali"',
}


def check(*arguments):
    command = [sys.executable, "-m", "despina", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, config in HOPELESS.items():
        write_model(folder, name, None, {"config.pbtxt": config})
    write_model(folder, "engine", 'platform: "tensorrt_plan" instance_group { kind: KIND_GPU }', {"1/model.plan": "x"})
    write_model(folder, "deep", None, {"1/config.pbtxt": PYTHON, "1/model.py": SCRIPT})
    write_model(folder, "deep_ensemble", None, {"1/config.pbtxt": 'platform: "ensemble"'})
    write_model(folder, "deep_onnx", None, {"1/config.pbtxt": "max_batch_size: 2", **ONNX})
    write_model(folder, "copied", "", {"1/config.pbtxt": "", **ONNX})
    write_model(folder, "unfilled", None, {"config.pbtxt.template": PYTHON, "1/model.py": SCRIPT})
    write_model(folder, "empty", "", {})
    write_model(folder, "repeating", "input { dims: SIZE }\noutput { dims: SIZE }", ONNX)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        text = check(folder, "--json").replace(f"{folder}/", "")
    return {model["name"]: model for model in json.loads(text)["models"]}


@pytest.mark.parametrize("name", HOPELESS)
def test_that_a_model_can_never_load_comes_before_its_other_faults(report, name):
    first, *others = report[name]["faults"]
    assert re.match(rf"{name}/config.pbtxt:4: backend '\w+' is compiled for Triton", first)
    assert others and not any("compiled" in fault for fault in others)


def test_an_empty_version_needs_a_file_and_no_backend(report):
    assert report["empty"]["faults"] == ["empty/1 holds nothing; put the model's file in it"]


def test_a_fault_that_a_config_repeats_is_given_once(report):
    (fault,) = report["repeating"]["faults"]
    assert fault.startswith("repeating/config.pbtxt:1: 'SIZE'") and fault.endswith("(and at line 2)")


def test_an_engine_is_not_sent_to_the_cpu(report):
    faults = report["engine"]["faults"]
    assert "a TensorRT engine runs only on a GPU" in faults[0]
    assert "--device" not in "".join(faults)


@pytest.mark.parametrize("name", ["deep", "deep_ensemble", "deep_onnx"])
def test_a_config_inside_a_version_folder_is_to_be_moved_up(report, name):
    first = [*report[name]["faults"], *report[name]["warnings"]]
    assert sum(f"move it up to {name}/config.pbtxt" in message for message in first) == 1, first
    assert "install" not in "".join(first)


def test_a_copy_of_the_config_is_no_mistake_but_a_template_alone_is(report):
    assert "move it up" not in str(report["copied"])
    assert "config.pbtxt.template is not read under that name" in str(report["unfilled"])


@pytest.mark.parametrize(
    ("config", "file", "advice"),
    [
        ({"backend": "tensorflow"}, "model.savedmodel", INSTALL_TENSORFLOW),
        ({"platform": "tensorflow_savedmodel"}, "model.savedmodel", INSTALL_TENSORFLOW),
        ({"platform": "tensorflow_graphdef"}, "model.graphdef", INSTALL_TENSORFLOW),
        ({}, "model.savedmodel", INSTALL_TENSORFLOW),
        ({"backend": "tensorflow2"}, "model.savedmodel", "did you mean 'tensorflow'?"),
        ({"backend": "tensorrt_llm"}, "rank0.engine", "is compiled for Triton"),
        ({}, "model.dali", "is compiled for Triton"),
        ({"backend": "in_house"}, "weights", "install the package that provides it"),
        ({"platform": "caffe2_netdef"}, "model.netdef", "install the package that provides it"),
    ],
)
def test_a_backend_that_is_not_installed(tmp_path, config, file, advice):
    backends = Backends()
    backends.add(
        BackendSpec(name="tensorrt", target="a:B", platforms=("tensorrt_plan",), filenames=("model.plan",)), ""
    )
    folder = write_model(tmp_path, "m", None, {f"1/{file}": "x"})
    with pytest.raises(Error) as raised:
        source = ModelSource("m", folder, tmp_path)
        resolve(source, config, folder / "1", backends, backend_directory=tmp_path / "none", auto_complete=True)
    message = raised.value.message
    assert advice in message and "mean 'tensorrt" not in message
    assert ("pip install" in message) == (advice == INSTALL_TENSORFLOW)


def test_every_install_command_names_a_folder_and_an_extra_that_exist():
    assert {path.parent.name for path in ROOT.glob("backends/*/pyproject.toml")} == FIRST_PARTY.keys()
    for name in FIRST_PARTY:
        folder, extras = re.search(r"pip install '?([\w./]+)(?:\[([\w,]+)\]')?$", how_to_install(name)).groups()
        manifest = (ROOT / folder / "pyproject.toml").read_text()
        assert extras is None or all(f"\n{extra} = [" in manifest for extra in extras.split(","))


def test_a_warning_that_many_models_have_is_printed_once_and_before_the_faults(tmp_path):
    for size in range(2, 12):
        write_model(tmp_path, f"m{size:02}", "\n" * size + tiny.signature(size), ONNX)
    write_model(tmp_path, "broken", "max_bach_size: 1", ONNX)
    write_model(tmp_path, "own", "optimization { gather_kernel_buffer_threshold: 1 }", ONNX)
    text = check(tmp_path)
    assert text.count("requests are never joined") == text.count("there is no warm-up") == 1
    assert "10 models have a warning like this one: m02, m03, m04, m05, m06, m07, m08, m09 and 2 more\n" in text
    assert re.search(r"own: ok.*\n  warning: .*gather_kernel_buffer_threshold", text)
    assert text.rindex("  warning: ") < text.index("broken: FAILED")
    assert text.endswith("12 models, 1 fault, 22 warnings\n")
