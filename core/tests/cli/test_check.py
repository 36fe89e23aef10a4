"""`despina check`, run as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.workloads import tensor, tiny
from despina.builtin.check.advice import _threads
from despina.server.plugins import load_plugins
from despina.testing import write_model

ONNX = {"1/model.onnx": tiny.model}
WARM = 'model_warmup { batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 16 zero_data: true } } }\n'
PYTHON = 'backend: "python"\n' + tensor("input", "x", [1]) + tensor("output", "y", [1])
SCRIPT = """\
import os
import psutil
from . import helper

try:
    import optional_speedups
except ImportError:
    pass

print("a model's own output")


class TritonPythonModel:
    def initialize(self, args):
        assert not psutil.Process(os.getppid()).net_connections("inet")

    def execute(self, requests):
        return []
"""
MANY = """\
max_bach_size: 8
input { name: "x" data_type: FLOAT32 dims: [16] }
instance_group { kind: KIND_CPU gpus: [99] }
output { name: "y" dims: [0] label_filename: "lost.txt" }
dynamic_batching { preferred_batch_size: [4] }
parameters { key: "despina.hosting" value { string_value: "cloud" } }
"""


def check(*arguments):
    command = [sys.executable, "-m", "despina", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    threads = f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{os.cpu_count() + 1}" }} }}'
    step = 'step { model_name: "many" model_version: -1 output_map { key: "y" value: "y" } }'
    for name, config, files in (
        ("good", WARM, ONNX),
        ("script", PYTHON, {"1/model.py": SCRIPT, "1/helper.py": "import numpy"}),
        ("many", MANY, {}),
        ("unclosed", 'nme: "x"\ninput {\n', ONNX),
        ("rules", "max_batch_size: 2\ndynamic_batching { preferred_batch_size: [4]\npriority_levels: 2 }", ONNX),
        ("imports", PYTHON, {"1/model.py": "import numpy\nimport not_installed.anywhere"}),
        ("pipeline", f'platform: "ensemble"\nensemble_scheduling {{ {step} }}', {}),
        ("decoder", 'backend: "dali"', {"1/model.dali": "x"}),
        ("custom", 'backend: "mine"', {"1/libtriton_mine.so": "x"}),
        ("unbatched", f"{tiny.signature(8)}{WARM}optimization {{ gather_kernel_buffer_threshold: 1 }}", ONNX),
        ("rowless", tensor("input", "x", [-1, 16]) + tensor("output", "y", [-1, 16]), ONNX),
        ("patient", f"{WARM}dynamic_batching {{ max_queue_delay_microseconds: 60000000 }}\n{threads}", ONNX),
    ):
        write_model(folder, name, config, files)
    return folder


@pytest.fixture(scope="module")
def report(models):
    result = check(models, "--json")
    assert result.returncode == 1, result.stderr
    document = json.loads(result.stdout.replace(f"{models}/", ""))
    return {**document, **{model["name"]: model for model in document["models"]}}


def starts(messages, *beginnings):
    return len(messages) == len(beginnings) and all(map(str.startswith, messages, beginnings))


def test_sound_models_pass_with_no_port_open(report):
    for name in ("good", "script"):
        assert (report[name]["faults"], report[name]["warnings"], report[name]["versions"]) == ([], [], ["1"])


def test_every_fault_is_reported_once_and_none_follows_from_another(report):
    assert starts(
        report["many"]["faults"],
        "many/1 holds nothing",
        "many/config.pbtxt:1: unknown field 'max_bach_size'; did you mean 'max_batch_size'?",
        "many/config.pbtxt:2: 'FLOAT32' is not a value of 'data_type'",
        "many/config.pbtxt:3: instance group 'many_0' asks for GPU 99",
        "many/config.pbtxt:4: cannot read many/lost.txt",
        "many/config.pbtxt:4: output 'y' has dims [0]",
        "many/config.pbtxt:6: 'despina.hosting' is 'cloud'",
    ), report["many"]["faults"]
    assert starts(report["unclosed"]["faults"], "unclosed/config.pbtxt:1: unknown", "unclosed/config.pbtxt:2: expected")
    assert starts(report["rules"]["faults"], "rules/config.pbtxt:2: preferred", "rules/config.pbtxt:2: default_prio")
    assert "depends on 'many'" in report["pipeline"]["faults"][0]
    assert "not_installed" in report["imports"]["faults"][0]


def test_the_usual_mistakes(report):
    assert starts(
        report["unbatched"]["warnings"],
        "unbatched/config.pbtxt:1: max_batch_size is 8 but requests are never joined",
        "unbatched/config.pbtxt:5: 'optimization.gather_kernel_buffer_threshold' is ignored",
    )
    assert starts(
        report["rowless"]["warnings"], "rowless/config.pbtxt: batching is off", "rowless/config.pbtxt: there is no warm"
    )
    assert starts(
        report["patient"]["warnings"],
        f"patient/config.pbtxt:3: {os.cpu_count() + 1} threads",
        "patient/config.pbtxt:2: a lone request waits 60000 ms",
    )


def test_needs(report):
    needs = {need["name"]: (need["status"].partition(",")[0], need["models"]) for need in report["needs"]}
    assert needs.pop("despina-onnxruntime")[0] == "installed"
    assert needs == {
        "despina-python": ("installed", ["imports", "script"]),
        "numpy": ("installed", ["imports", "script"]),
        "psutil": ("installed", ["script"]),
        "module not_installed": ("MISSING", ["imports"]),
        "backend dali": ("a compiled Triton backend", ["decoder"]),
        "backend mine": ("a compiled Triton backend", ["custom"]),
    }


def test_the_printed_config_can_be_saved_and_loaded(models, report, tmp_path):
    result = check(models / "good", "--print-config", "--strict")
    assert result.returncode == 0 and result.stdout.endswith("1 model, 0 faults, 0 warnings\n")
    text = "\n".join(line for line in result.stdout.splitlines() if line.startswith("    "))
    again = check(write_model(tmp_path, "good", text, ONNX), "--json")
    assert json.loads(again.stdout)["models"][0]["config"] == report["good"]["config"]


def test_a_warning_fails_only_a_strict_check(models):
    flags = (f"--model-repository={models}", "--model-control-mode=explicit", "--load-model=rowless")
    assert (check(*flags).returncode, check(*flags, "--strict").returncode) == (0, 1)


def test_an_empty_repository_does_not_pass(tmp_path):
    result = check(tmp_path)
    assert result.returncode == 1 and "holds no model" in result.stderr


@pytest.mark.parametrize("key", ["NUM_THREADS", "INFERENCE_NUM_THREADS", "TF_NUM_INTRA_THREADS", "cpu_nthread"])
def test_every_backends_threads_are_counted(key):
    group = {"kind": "KIND_CPU", "count": 1, "passive": False}
    (advice,) = _threads({"instance_group": [group], "parameters": {key: {"string_value": "99999"}}})
    assert advice.message.startswith("99999 threads compete")


def test_a_plugins_faults_are_reported_beside_others_and_only_if_certain(tmp_path):
    def parameter(key, value):
        return f'parameters {{ key: "despina.{key}" value {{ string_value: "{value}" }} }}\n'

    # Auto-complete could still add the dynamic batcher that a latency target needs.
    write_model(tmp_path, "m", parameter("max_backlog", "many") + parameter("latency_target_ms", 5), {})
    faults = json.loads(check(tmp_path, "--json").stdout.replace(f"{tmp_path}/", ""))["models"][0]["faults"]
    assert starts(faults, "m/1 holds nothing", "m/config.pbtxt:1: 'despina.max_backlog' is 'many'"), faults


def test_it_works_with_every_other_built_in_disabled(models):
    others = [each.name for each in load_plugins().plugins if each.origin == "built-in" and each.name != "check"]
    result = check(models / "good", *(f"--disable-plugin={name}" for name in others))
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "1 model, 0 faults, 0 warnings"), result.stderr
