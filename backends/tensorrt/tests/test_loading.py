import _ctypes
import os
import subprocess
import sys

import pytest
from numpy.testing import assert_array_equal
from support.gpu_doubles import tensorrt_runtime
from support.tensorrt_models import (
    ADD_SUB,
    DOUBLE,
    PAIRS,
    SPREAD,
    SPREADS,
    UP_TO_8,
    UP_TO_64,
    graph,
    infer,
    parameters,
    rows,
)

from despina.backend import ConfigError, Device, InvalidArgument, Unavailable, Unsupported


def tensors(config):
    return [(entry["name"], entry["data_type"], entry["dims"]) for entry in config["input"] + config["output"]]


def test_the_config_comes_from_the_engine(bench):
    config = bench.describe(bench.plan(ADD_SUB, PAIRS))
    assert tensors(config) == [(name, "TYPE_FP32", [-1]) for name in ("a", "b", "sum", "less")]
    assert (config["max_batch_size"], config["dynamic_batching"]) == (8, {})


FULL = 'input {{ name: "x" data_type: TYPE_FP32 dims: {0} }} output {{ name: "y" data_type: TYPE_FP32 dims: {0} }}'


@pytest.mark.parametrize(
    ("config", "limit", "batches"),
    [
        ('instance_group { profile: "1" }', 64, True),
        ('instance_group [{ profile: ["0", "1"] }, { profile: "0" }]', 8, True),
        (FULL.format("3"), 8, True),
        (FULL.format("3") + " max_batch_size: 2", 2, True),
        (FULL.format("3") + " max_batch_size: 2 sequence_batching {}", 2, False),
        (FULL.format("[-1, 3]"), 0, False),
    ],
)
def test_batching_is_completed_as_on_triton(simulated, config, limit, batches):
    completed = simulated.describe(simulated.plan(DOUBLE, UP_TO_8, UP_TO_64), config)
    assert (completed["max_batch_size"], "dynamic_batching" in completed) == (limit, batches)


def test_without_auto_complete_the_config_is_only_checked(simulated):
    context = simulated.context(simulated.plan(DOUBLE, UP_TO_8), FULL.format("3") + " max_batch_size: 2")
    assert (
        simulated.describe(context.file, FULL.format("3") + " max_batch_size: 2", auto_complete=False) == context.config
    )


def test_shape_tensors_are_marked_and_lose_the_batch_size(bench):
    plan = bench.plan(SPREAD, SPREADS)
    for config, dims in [("", [2]), ("max_batch_size: 8", [1])]:
        entry = bench.describe(plan, config)["input"][1]
        assert (entry["is_shape_tensor"], entry["dims"]) == (True, dims)


@pytest.mark.parametrize(
    ("config", "message", "field"),
    [
        ("max_batch_size: 9", "takes at most 8 rows", "max_batch_size"),
        ('instance_group { profile: "1" }', "profile '1' is not in the engine", "instance_group"),
        ('input { name: "x" is_shape_tensor: true }', "is not a shape tensor", "input[0].is_shape_tensor"),
        ('input { name: "x" data_type: TYPE_FP16 }', "TYPE_FP32 in the model file", "input[0].data_type"),
        ("instance_group { secondary_devices { device_id: 2 } }", "no DLA core 2", "instance_group"),
        (parameters(execution_context_allocation_strategy="x"), "STATIC or", "parameters[execution_context"),
    ],
)
def test_a_config_that_contradicts_the_engine(simulated, config, message, field):
    with pytest.raises(ConfigError, match=message) as caught:
        simulated.describe(simulated.plan(DOUBLE, UP_TO_8), config)
    assert caught.value.field.startswith(field)


def test_a_dla_core_is_chosen_before_loading(simulated):
    simulated.load(simulated.plan(DOUBLE, UP_TO_8), "instance_group { secondary_devices { device_id: 1 } }")
    assert simulated.machine.calls["DLA core 1"] == 1


def test_what_has_no_effect_is_warned_about(simulated, caplog):
    config = parameters(enable_multidevice="true") + " optimization { cuda { output_copy_stream: true } }"
    settings = {"execution-policy": "BLOCKING", "plugin": "x.so", "default-max-batch-size": "4"}
    simulated.load(simulated.plan(DOUBLE, UP_TO_8), config, settings=settings)
    expected = ["mean 'enable_multi_device'", "execution-policy has no", "mean 'plugins'"]
    assert [part in message for part, message in zip(expected, caplog.messages, strict=True)] == [True] * 3


def test_tensors_that_the_protocol_cannot_carry(simulated):
    packed = graph("g (float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }", formats={"x": "CHW32"})
    with pytest.raises(Unsupported, match="'x' has format CHW32"):
        simulated.load(simulated.plan(packed))
    with pytest.raises(Unsupported, match="'x' is FP8"):
        simulated.load(simulated.plan(graph("g (float8e4m3fn[1] x) => (float8e4m3fn[1] y) { y = Identity(x) }")))


@pytest.mark.parametrize("content", [b"", b"not a plan" * 100])
def test_a_file_that_is_no_plan(bench, content):
    with pytest.raises(InvalidArgument, match=r"cannot load .*model\.plan on"):
        bench.load(content)


def test_a_plan_from_another_version_needs_to_be_version_compatible(simulated, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensorrt_runtime.State, "version", "10.3.0")
        plain, portable = (simulated.plan(DOUBLE, UP_TO_8, flag=flag) for flag in (None, "VERSION_COMPATIBLE"))
    with pytest.raises(InvalidArgument, match=r"TensorRT 11\.4.* Serialized version: 10\.3\.0; .* so rebuild it"):
        simulated.load(plain)
    with pytest.raises(InvalidArgument, match="host code is not allowed"):
        simulated.load(portable)
    model = simulated.load(portable, settings={"version-compatible": "true"})
    assert_array_equal(infer(model, x=rows(1))["y"], 2 * rows(1))


def test_plugins_load_before_the_engine(simulated):
    # Any shared library will do for the double, which looks only at its name.
    library = getattr(_ctypes, "__file__", "libm.so.6")
    plan = simulated.plan(graph("g (float[1] x) => (float[1] y) { y = Neg(x) }", os.path.basename(library)))
    with pytest.raises(InvalidArgument, match="Cannot find plugin"):
        simulated.load(plan)
    with pytest.raises(Unavailable, match=r"plugins names '/no/such\.so', which cannot load"):
        simulated.load(plan, settings={"plugins": "/no/such.so"})
    assert simulated.load(plan, settings={"plugins": f"libc.so.6; {library};"}).ready()


def test_a_cpu_instance_is_refused(simulated):
    with pytest.raises(ConfigError, match="runs only on a GPU, but an instance is KIND_CPU"):
        simulated.load(b"", device=Device("CPU"))


def test_no_gpu_is_found_before_tensorrt_is_touched(simulated):
    simulated.machine.shown = []
    with pytest.raises(Unavailable, match=r"needs an NVIDIA GPU.*CUDA_ERROR_NO_DEVICE"):
        simulated.load(b"")


@pytest.mark.parametrize("missing", ["tensorrt", "cuda.bindings"])
def test_a_missing_package_says_what_to_install(simulated, monkeypatch, missing):
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match=r"pip install './backends/tensorrt\[runtime"):
        patch.setitem(sys.modules, missing, None)
        simulated.load(b"")


@pytest.mark.parametrize("simulated", ["8.6.1"], indirect=True)
def test_an_old_tensorrt_is_refused(simulated):
    with pytest.raises(Unavailable, match=r"8\.6\.1 is installed but the backend needs 10\.1"):
        simulated.load(b"")


def test_importing_the_backend_imports_no_framework():
    script = "import sys, despina_tensorrt.plugin, despina_tensorrt.model; print({'tensorrt', 'cuda'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
