"""`despina tune` with other runtimes and int8: the rewritten graph, the measure of agreement, and whole runs."""

import math
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from benchmarks.workloads import dense, session, tiny
from despina import Error
from despina.testing import load_config, write_model
from despina_tools.tune.agreement import distance
from despina_tools.tune.quantize import quantize
from despina_tools.tune.trials import Bench, Probe

MLP = dense("mlp", (64, 256, 8))
ROWS = np.random.default_rng(0).standard_normal((40, 64), np.float32)


def layers(opset):
    """Products in each form that an exporter writes. One set of weights is also read as it is."""
    shapes = {"a": (64, 96), "b": (80, 96), "bias": (80,), "small": (80, 4)}
    random = np.random.default_rng(1)
    weights = [numpy_helper.from_array(random.standard_normal(s, np.float32), name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["h"]),
        helper.make_node("ReduceMean", ["a"], ["mean"]),
        helper.make_node("Add", ["h", "mean"], ["shifted"]),
        helper.make_node("Gemm", ["shifted", "b", "bias"], ["g"], transB=1, alpha=0.5),
        helper.make_node("MatMul", ["g", "small"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", n]) for name, n in (("x", 64), ("y", 4)))
    graph = helper.make_graph(nodes, "layers", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


@pytest.mark.parametrize("opset", [11, 17, 18])
def test_int8_is_close_and_no_row_changes_another(tmp_path, opset):
    onnx.save(layers(opset), tmp_path / "a.onnx")
    quantize(tmp_path / "a.onnx", tmp_path / "b.onnx")
    kept = {each.name for each in onnx.load(tmp_path / "b.onnx").graph.initializer}
    assert kept & {"a", "b", "small"} == {"a", "small"}
    exact, rounded = (session(tmp_path / name) for name in ("a.onnx", "b.onnx"))
    expected, answer = (each.run(None, {"x": ROWS})[0] for each in (exact, rounded))
    assert 0 < np.abs(answer - expected).max() < 0.05 * np.abs(expected).max()

    extremes = np.float32([1e6, 0, np.nan])[:, None] * ROWS[:3]
    one_gap = np.where(np.arange(64) == 5, np.nan, ROWS[:1])
    together = rounded.run(None, {"x": np.concatenate([ROWS, extremes, one_gap])})[0]
    np.testing.assert_allclose(together[:-4], answer, rtol=1e-5, atol=1e-3)
    assert np.isfinite(together[-4:-2]).all() and np.isnan(together[-2:]).all()


def test_a_model_that_int8_cannot_help_is_refused(tmp_path):
    (tmp_path / "a.onnx").write_bytes(tiny.model)
    with pytest.raises(Error, match="no large MatMul"):
        quantize(tmp_path / "a.onnx", tmp_path / "b.onnx")


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1.0, np.nan, np.inf], [1.5, np.nan, np.inf], 0.5),
        ([1.0], [np.nan], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([1, 2], [1, 3], math.inf),
        ([b"cat"], [b"dog"], math.inf),
        ([b"1.0"], [b"1.1"], math.inf),
        ([b'[{"word": "Oslo", "score": 0.5}]'], [b'[{"word": "Oslo", "score": 0.75}]'], 0.25),
        ([b'[{"word": "Oslo", "score": 0.5}]'], [b'[{"word": "Olso", "score": 0.5}]'], math.inf),
    ],
)
def test_only_floating_point_values_may_move(a, b, expected):
    assert distance(*(np.array(each, object if isinstance(each[0], bytes) else None) for each in (a, b))) == expected


@pytest.fixture
def tune(run, tmp_path, monkeypatch):
    """Loads and answers are real. The rates are not, since a busy machine could put them in any order."""

    async def measure(bench, clients, seconds, limit):
        return Probe(clients, {"": 100, "OpenVINO": 150, "int8": 200}[bench.loader.loaded.variant], 1, 19)

    monkeypatch.setattr(Bench, "_measure", measure)
    monkeypatch.chdir(tmp_path)
    config = 'name: "mlp"\nplatform: "onnxruntime_onnx"\nmax_batch_size: 8\ndynamic_batching { }\n'
    write_model(tmp_path / "models", "mlp", config, {"3/model.onnx": MLP.model, "3/notes.txt": "ours"})
    np.save("rows.npy", ROWS)
    return lambda *flags: run("tune", "mlp", "--latency-budget=20ms", "--time-budget=10m", "--trials=1", *flags)


def test_int8_becomes_a_new_version_within_the_tolerance(tune, run, tmp_path):
    before = (tmp_path / "models/mlp/config.pbtxt").read_text()
    result = tune("--input-data=rows.npy", "--int8", "--tolerance=0.5", "--apply")
    assert result.status == 0 and "Best: int8." in result.out and "on 40 samples, values moved" in result.out, result
    assert sorted(os.listdir("models/mlp")) == ["3", "4", "config.pbtxt"]
    assert (tmp_path / "models/mlp/config.pbtxt").read_text() == before
    assert (tmp_path / "models/mlp/3/model.onnx").read_bytes() == MLP.model
    assert (tmp_path / "models/mlp/4/notes.txt").read_text() == "ours"
    answer = session(tmp_path / "models/mlp/4/model.onnx").run(None, {"x": ROWS})[0]
    assert 0 < np.abs(answer - MLP.answer({"x": ROWS})["y"]).max() < 0.5
    assert run("check", "models").status == 0


def test_int8_beyond_the_tolerance_gives_way_to_a_runtime_that_agrees(tune):
    result = tune("--input-data=rows.npy", "--int8", "--tolerance=0.0005", "--apply")
    assert "ruled out: its answers differ" in result.out and "Best: OpenVINO." in result.out, result
    assert sorted(os.listdir("models/mlp")) == ["3", "config.pbtxt"]
    assert load_config("models/mlp")["backend"] == "openvino"


def test_int8_needs_a_tolerance_and_samples(tune):
    assert "--tolerance=" in tune("--int8", "--input-data=rows.npy").err
    assert "your own samples" in tune("--int8", "--tolerance=1", "--input-data=random").err
