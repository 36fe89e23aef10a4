import dataclasses

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from support import onnx_models
from support.gpu_doubles.install import VERSIONS
from support.tensorrt_models import ADD_SUB, DOUBLE, SPREAD, build_options, graph, infer, rows, shapes

from despina.backend import ConfigError, Device, Error, InvalidArgument
from despina_tensorrt.model import TensorRTModel


def load(bench, content, config="", optimization="", **changes):
    return bench.load(content, f"{config} optimization {{ {optimization} }}", file="model.onnx", **changes)


def plans(bench):
    return sorted((bench.folder / "cache").rglob("*.plan"))


def test_an_engine_is_built_once_and_then_comes_from_the_cache(bench):
    model = load(bench, DOUBLE, settings={"default-max-batch-size": "16"})
    assert model.context.config["max_batch_size"] == 16
    assert_array_equal(infer(model, x=rows(16))["y"], 2 * rows(16))
    (plan,) = plans(bench)
    built = plan.stat()
    # A worker process starts from the completed config, and must arrive at the same plan.
    fresh = dataclasses.replace(bench.context(DOUBLE, file="model.onnx"), config=model.context.config)
    assert_array_equal(infer(bench.instance(fresh), x=rows(1))["y"], 2 * rows(1))
    assert plans(bench) == [plan]
    assert (plan.stat().st_ino, plan.stat().st_mtime_ns) == (built.st_ino, built.st_mtime_ns)


def test_the_cache_tells_gpus_versions_options_and_weights_apart(simulated):
    simulated.machine.shown[1].name, simulated.machine.shown[1].capability = "Tesla T4", (7, 5)
    load(simulated, DOUBLE)
    load(simulated, DOUBLE, device=Device("GPU", 1))
    folders = [str(plan.parent.relative_to(simulated.folder / "cache")) for plan in plans(simulated)]
    assert folders == [f"tensorrt/v2/{gpu}/{VERSIONS[-1]}" for gpu in ("NVIDIA-H100-sm9.0", "Tesla-T4-sm7.5")]
    load(simulated, DOUBLE, "max_batch_size: 5")
    load(simulated, DOUBLE, optimization=build_options(precision_mode="FP32"))
    assert len(plans(simulated)) == 4
    for scale in (1, 2):
        context = simulated.context(b"", file="model.onnx")
        model = onnx.load_from_string(onnx_models.gemm(scale * np.eye(3), np.zeros(3)))
        onnx.save(model, context.file, save_as_external_data=True, location="weights.bin", size_threshold=0)
        served = simulated.instance(dataclasses.replace(context, config=TensorRTModel.describe(context)))
        assert_array_equal(infer(served, x=rows(1))["y"], scale * rows(1))


def test_a_damaged_cache_is_rebuilt_and_an_unwritable_one_is_done_without(simulated, monkeypatch, caplog):
    load(simulated, DOUBLE)
    (plan,) = plans(simulated)
    whole = plan.read_bytes()
    plan.write_bytes(whole[:-5])
    load(simulated, DOUBLE)
    assert plan.read_bytes() == whole
    assert "cached plan did not load" in caplog.text
    monkeypatch.setenv("DESPINA_CACHE", str(plan / "below a file"))
    assert_array_equal(infer(load(simulated, DOUBLE), x=rows(1))["y"], 2 * rows(1))
    assert "cannot be cached" in caplog.text


def test_profiles_come_from_the_options_or_from_the_configs_dims(bench):
    two = shapes("a:1x1,b:1x1,a:1x9,b:1x9", "a:1x4,b:1x4,a:1x9,b:1x9", "a:2x8,b:2x8,a:2x99,b:2x99")
    model = load(bench, ADD_SUB, 'instance_group { profile: ["0", "1"] }', two)
    fixed = load(bench, ADD_SUB, 'max_batch_size: 2 input [{ name: "a" dims: 5 }, { name: "b" dims: 5 }]')
    for served, width in [(model, 1), (model, 99), (fixed, 5)]:
        assert_array_equal(infer(served, a=rows(2, width), b=rows(2, width))["sum"], 2 * rows(2, width))
    spread = load(bench, SPREAD, "max_batch_size: 4", shapes("shape:1x1", "shape:4x2", "shape:4x5"))
    assert infer(spread, x=rows(2, 1), shape=np.array([5]))["y"].shape == (2, 5)


@pytest.mark.parametrize(
    ("simulated", "precision", "flags"),
    [(VERSIONS[0], "fp16", "['FP16', 'TF32']"), (VERSIONS[1], "FP32", "[]")],
    indirect=["simulated"],
)
def test_options_reach_the_builder(simulated, precision, flags):
    options = build_options(precision_mode=precision, max_workspace_size_bytes=4096, trt_builder_optimization_level=1)
    load(simulated, DOUBLE, optimization=options)
    assert simulated.machine.calls[f"build {flags} 4096 1"] == 1


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (ADD_SUB, "", "input 'a' has sizes that vary"),
        (SPREAD, "", "input 'shape' has sizes that vary"),
        (DOUBLE, build_options(precision_mode="BF16"), "convert the model to BF16"),
        (DOUBLE, build_options(precision_mode="INT8"), "quantize the model"),
        (DOUBLE, build_options(precison_mode="FP32"), "did you mean 'precision_mode'"),
        (DOUBLE, build_options(max_workspace_size_bytes="1G"), "must be a whole number"),
        (DOUBLE, build_options(trt_profile_min_shapes="x:1x3"), "must name the same inputs"),
        (DOUBLE, shapes("x:1,3", "x:1x3", "x:1x3"), "needs a name and a shape"),
        (DOUBLE, shapes("X:1x3", "X:1x3", "X:1x3"), "did you mean 'x'"),
        (DOUBLE, shapes("x:2x3", "x:1x3", "x:4x3"), "min <= opt <= max"),
        (DOUBLE, shapes("x:1x3", "x:1x3", "x:4x4"), r"must fit \[-1, 3\]"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[-24:],
)
def test_mistakes_in_the_options(simulated, content, options, message):
    with pytest.raises(ConfigError, match=message):
        load(simulated, content, optimization=options)


def test_a_cached_plan_needs_no_builder_and_a_new_one_reuses_its_timings(simulated):
    calls = simulated.machine.calls
    load(simulated, DOUBLE)
    assert_array_equal(infer(load(simulated, DOUBLE), x=rows(1))["y"], 2 * rows(1))
    assert (calls["builder"], calls["timings taken"]) == (1, 1)
    load(simulated, DOUBLE, "max_batch_size: 5")
    assert (calls["builder"], calls["timings found"]) == (2, 1)
    folder = plans(simulated)[0].parent
    for damaged in (folder / "timings", *folder.glob("*.json")):
        damaged.write_bytes(b"[1")
    assert_array_equal(infer(load(simulated, DOUBLE, "max_batch_size: 6"), x=rows(6))["y"], 2 * rows(6))
    assert calls["timings taken"] == 2


def test_fp16_keeps_the_types_of_the_inputs_and_outputs(bench):
    weights, x = np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]]) / 7, rows(2) / 3
    model = load(bench, onnx_models.gemm(weights, np.zeros(3)), optimization=build_options(precision_mode="FP16"))
    np.testing.assert_allclose(answer := infer(model, x=x)["y"], x @ weights, rtol=5e-3, strict=True)
    if bench.machine and model.metadata()["tensorrt_version"] == VERSIONS[1]:
        assert not np.allclose(answer, x @ weights, rtol=1e-6), "it computed in FP32"


QUANTIZED = graph("""g (float[N, 3] x) => (float[N, 3] y) <float scale = {0.5}, int8 zero = {0}> {
    small = QuantizeLinear(x, scale, zero) y = DequantizeLinear(small, scale, zero) }""")


@pytest.mark.parametrize("simulated", VERSIONS[:1], indirect=True)
@pytest.mark.parametrize(("options", "typing"), [("", "strongly"), (build_options(precision_mode="FP16"), "weakly")])
def test_version_10_builds_a_quantized_file_in_its_own_types(simulated, options, typing):
    assert_array_equal(infer(load(simulated, QUANTIZED, optimization=options), x=rows(2))["y"], rows(2))
    assert simulated.machine.calls[f"build {typing} typed"] == 1


def test_a_file_that_is_not_onnx(bench):
    with pytest.raises(InvalidArgument, match=r"TensorRT cannot read .*model\.onnx: \w"):
        load(bench, b"not a model")


def test_a_failed_build_gives_tensorrts_reason(simulated):
    with pytest.raises(Error, match=r"could not build an engine from .*: .*insufficient workspace"):
        load(simulated, DOUBLE, optimization=build_options(max_workspace_size_bytes=0))
    assert not plans(simulated)
