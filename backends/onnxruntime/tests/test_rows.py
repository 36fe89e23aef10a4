"""With no config, requests are joined only if the model's rows are independent."""

import io
import json
import subprocess
import sys
import warnings

import numpy as np
import onnx.parser
import pytest
from onnx.helper import make_node
from support.loader import normal, parameters, tensors
from support.onnx_models import build, onnx_file, tensor
from support.row_graphs import ACROSS_ROWS, FAR_ACROSS_ROWS, ROW_WISE, WIDTH, detector, generated, single

from despina.testing import write_model
from despina_onnxruntime.runtime import ort


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}').SerializeToString()


def batching(loader, name):
    config = loader.client.get_model_config(name)
    return config["max_batch_size"], "dynamic_batching" in config


def check_against_the_runtime(loader, name, model, seed):
    """Clients that ask at once, with values of many sizes, get what the runtime gives each of them alone."""
    random = np.random.default_rng(seed)
    sent = [random.normal(size=(random.integers(1, 3), WIDTH)) * 10.0 ** random.integers(-1, 3) for _ in range(12)]
    sent = [each.astype(np.float32) for each in sent]
    session = ort.InferenceSession(model)
    for x, answer in zip(sent, loader.together(name, *({"x": x} for x in sent)), strict=True):
        np.testing.assert_allclose(answer["y"], session.run(None, {"x": x})[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(30))
def test_a_generated_graph_with_independent_rows_batches(loader, seed):
    model = generated(seed)
    name = loader.load(onnx_file(model))
    assert batching(loader, name) == (4, True)
    check_against_the_runtime(loader, name, model, seed)
    loader.client.unload_model(name)


@pytest.mark.parametrize("across", ACROSS_ROWS)
def test_generated_graphs_that_mix_rows_are_never_joined(loader, across):
    first = 100 + 4 * list(ACROSS_ROWS).index(across)
    for seed in range(first, first + 4):
        model = generated(seed, across)
        name = loader.load(onnx_file(model))
        assert not batching(loader, name)[1], seed
        check_against_the_runtime(loader, name, model, seed)
        loader.client.unload_model(name)


@pytest.mark.parametrize("across", [None, *FAR_ACROSS_ROWS])
def test_generated_graphs_are_probed_at_their_largest_batch(loader, across):
    for seed in range(200, 204):
        model = generated(seed, across)
        name = loader.load(onnx_file(model), "max_batch_size: 64")
        assert batching(loader, name) == (64, across is None), seed
        check_against_the_runtime(loader, name, model, seed)
        loader.client.unload_model(name)


@pytest.mark.parametrize("axis", ["time", "T", "seq_len", "sequenceLength", "timesteps", "num_frames", "N_NODES"])
def test_an_axis_that_is_named_for_a_sequence_or_a_graph_is_no_batch(loader, axis):
    name = loader.load(onnx_file(single(FAR_ACROSS_ROWS["lag_7"], (axis, axis))))
    assert batching(loader, name) == (0, False)
    assert loader.infer(name, {"x": np.ones((9, WIDTH), np.float32)})["y"][:, 0].tolist() == [1] * 7 + [0] * 2


@pytest.mark.parametrize("axis", ["batch_of_frames", "n_samples", "num_sequences", "sentences"])
def test_other_names_may_be_a_batch(loader, axis):
    assert batching(loader, loader.load(onnx_file(single(ROW_WISE["bias"], (axis, axis))))) == (4, True)


@pytest.mark.parametrize("hosting", ["thread", "process"])
@pytest.mark.parametrize("axes", [("images", "detections"), ("batch", "batch"), (None, None)], ids=str)
def test_each_client_gets_its_own_detections(loader, axes, hosting):
    name = loader.load(onnx_file(detector(axes)), parameters(**{"despina.hosting": hosting}))
    sent = [np.float32([[0, 0]] if client % 2 else [[client + 1, client + 1.5]]) for client in range(16)]
    for x, answer in zip(sent, loader.together(name, *({"x": x} for x in sent)), strict=True):
        assert answer["y"].tolist() == [[score] for score in x[0] if score]


def test_clients_send_the_shapes_that_they_would_with_batching(loader):
    name = loader.load(onnx_file(parsed("g (float[T] x) => (float[T] y) { y = Softmax<axis=0>(x) }")))
    metadata = loader.client.get_model_metadata(name)
    assert [entry["shape"] for entry in metadata["inputs"] + metadata["outputs"]] == [[-1, 1], [-1, 1]]
    np.testing.assert_allclose(loader.infer(name, {"x": np.zeros((10, 1), np.float32)})["y"], [[0.1]] * 10)
    assert f"model '{name}' runs each request alone: output 'y' is not the same for a row alone" in loader.server.log


def test_a_batch_axis_that_the_file_names_is_kept(loader):
    name = loader.load(onnx_file(single(ACROSS_ROWS["quantise"], ("batch_size", "batch_size"))))
    assert batching(loader, name) == (4, False)


def test_dynamic_quantisation_is_not_joined_though_the_made_up_ids_share_one_range(loader):
    graph = """g (int64[N, 1] ids) => (uint8[N, 1] y) <float[3] table = {5, 5, 900}> {
        x = Gather(table, ids)
        y, scale, zero = DynamicQuantizeLinear(x)
    }"""
    assert batching(loader, loader.load(onnx_file(parsed(graph)))) == (4, False)


def test_axes_that_the_file_tells_apart_are_no_batch(loader):
    name = loader.load(onnx_file(single(ROW_WISE["bias"], ("nodes", "edges"))))
    assert batching(loader, name) == (0, False)


def test_a_written_batch_size_is_kept_but_does_not_join(loader):
    assert batching(loader, loader.load(onnx_file(single(ACROSS_ROWS["centre"])), "max_batch_size: 9")) == (9, False)


def test_a_parameter_that_needs_batching_says_why_there_is_none(loader):
    message = loader.refusal(onnx_file(single(ACROSS_ROWS["centre"])), parameters(**{"despina.latency_target_ms": 50}))
    assert "needs 'dynamic_batching', which auto-complete left off: output 'y'" in message


def test_the_probe_is_not_counted_as_traffic(loader):
    (statistics,) = loader.client.get_inference_statistics(loader.load(onnx_file(generated(0))))["model_stats"]
    assert (statistics["inference_count"], statistics["execution_count"]) == (0, 0)


UNPROVEN = {
    "a Div node divides by them": "g (int64[N, 1] x) => (int64[N, 1] y) { y = Div(x, x) }",
    "how much work a ConstantOfShape node does": """g (int64[N, 1] x) => (float[N, 1] y) {
        huge = Constant<value_ints=[1000000000000]>()
        most = ReduceMax<axes=[0], keepdims=0>(x)
        size = Mul(most, huge)
        zeros = ConstantOfShape(size)
        total = ReduceSum(zeros)
        floats = Cast<to=1>(x)
        y = Add(floats, total) }""",
    "it fails on made-up inputs": """g (int64[N, 1] x) => (float[N, 1] y) {
        table = Constant<value_floats=[1.0, 2.0]>()
        first = Constant<value_int=5000>()
        place = Sub(x, first)
        y = Gather(table, place) }""",
    "differs from one run to the next": "g (float[N, 1] x) => (float[N, 1] y) { y = RandomNormalLike(x) }",
    "are all NaN": "g (float[N, 1] x) => (float[N, 1] y) { less = Neg(x) y = Sqrt(less) }",
}


@pytest.mark.parametrize("reason", UNPROVEN)
def test_without_evidence_only_the_joining_is_left_off(loader, reason):
    name = loader.load(onnx_file(parsed(UNPROVEN[reason])))
    assert batching(loader, name) == (4, False)
    (line,) = [line for line in loader.server.log.splitlines() if f"'{name}' runs each request alone" in line]
    assert reason in line


BRANCHING = """g (float[N, 4] x) => (float[N, 4] y) {
    most = ReduceMax<keepdims=0>(x)
    rare = Constant<value_float=5000.0>()
    hit = Greater(most, rare)
    y = If(hit) <then_branch = a () => (float[N, 4] p) { p = Neg(x) },
                 else_branch = b () => (float[N, 4] q) { q = Abs(x) }> }"""


def test_a_branch_that_values_choose_is_not_joined(loader):
    assert batching(loader, loader.load(onnx_file(parsed(BRANCHING)))) == (0, False)


def exported(module, arguments, axes):
    import torch

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = list(axes)
        torch.onnx.export(
            module.eval(), arguments, buffer, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=17
        )
    return buffer.getvalue()


def test_a_cnn_for_images_of_any_size_batches(loader):
    import torch
    from torch import nn

    layers = [nn.Conv2d(3, 8, 7, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(16), nn.AdaptiveAvgPool2d(1)]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(8, 5))
    model = exported(module, (torch.ones(1, 3, 64, 64),), {"image": {0: "batch", 2: "height", 3: "width"}})
    name = loader.load(onnx_file(model))
    assert batching(loader, name) == (4, True)
    (answer,) = loader.infer(name, {"image": normal(2, 3, 64, 80)}).values()
    np.testing.assert_allclose(answer, module(torch.from_numpy(normal(2, 3, 64, 80))).detach(), atol=1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        [
            make_node("LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", keys_strings=["good"], values_floats=[1.0]),
        ],
        [make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.FLOAT)],
    ],
    ids=["words", "numbers"],
)
def test_a_model_of_text_batches(loader, nodes):
    model = build(nodes, [tensor("x", "BYTES", [None, 1])], [tensor("y", "FP32", [None, 1])])
    assert batching(loader, loader.load(onnx_file(model))) == (4, True)


def despina(*arguments):
    return subprocess.run([sys.executable, "-m", "despina", *map(str, arguments)], capture_output=True, text=True)


def test_check_probes_configs_that_ask_for_batching(tmp_path):
    both = tensors("input", "x", dims=[WIDTH]) + tensors("output", "y", dims=[WIDTH])
    joined, apart = f"max_batch_size: 8\ndynamic_batching {{ }}\n{both}", f"max_batch_size: 8\n{both}"
    write_model(tmp_path, "sound", joined, onnx_file(generated(0)))
    write_model(tmp_path, "centred", joined, onnx_file(single(ACROSS_ROWS["centre"])))
    write_model(tmp_path, "detector", "dynamic_batching { }", onnx_file(detector()))
    write_model(
        tmp_path, "random", "dynamic_batching { }", onnx_file(parsed(UNPROVEN["differs from one run to the next"]))
    )
    write_model(tmp_path, "branching", joined, onnx_file(parsed(BRANCHING)))
    write_model(tmp_path, "series", joined, onnx_file(single(FAR_ACROSS_ROWS["lag_63"], ("time", "time"))))
    write_model(tmp_path, "weekly", None, onnx_file(single(FAR_ACROSS_ROWS["lag_7"], ("time", "time"))))
    write_model(tmp_path, "apart", apart, onnx_file(single(ACROSS_ROWS["centre"])))
    write_model(tmp_path, "could_join", apart, onnx_file(generated(0)))
    write_model(tmp_path, "no_config", None, onnx_file(detector()))
    versions = {"1/model.onnx": single(ACROSS_ROWS["reverse"]), "2/model.onnx": generated(0)}
    write_model(tmp_path, "versions", joined + "version_policy { all { } }", versions)
    result = despina("check", tmp_path, "--json")
    models = {model["name"]: model for model in json.loads(result.stdout)["models"]}
    faults = {name: " ".join(model["faults"]) for name, model in models.items() if model["faults"]}
    assert (result.returncode, sorted(faults)) == (1, ["branching", "centred", "detector", "series", "versions"])
    assert "If node" in faults["branching"] and "remove dynamic_batching" in faults["branching"]
    assert "config.pbtxt:2: requests are joined, but the rows of the model are not independent" in faults["centred"]
    assert "set max_batch_size to 0" in faults["detector"]
    assert "the rows of version 1 are not independent" in faults["versions"]
    warned = {name: " ".join(model["warnings"]) for name, model in models.items()}
    assert "nothing shows that the rows of the model are independent" in warned["random"]
    assert [name for name, text in warned.items() if "add dynamic_batching" in text] == ["could_join"]


def test_add_writes_batching_only_for_independent_rows(tmp_path):
    def add(name, model, *flags):
        (tmp_path / "model.onnx").write_bytes(model)
        return despina(
            "add", tmp_path / "model.onnx", "--model-repository", tmp_path / "models", "--name", name, *flags
        )

    def joins(name):
        return "\ndynamic_batching" in (tmp_path / "models" / name / "config.pbtxt").read_text()

    assert "Requests will run one by one" in add("detector", detector()).stderr
    assert add("centred", single(ACROSS_ROWS["centre"]), "--max-batch-size", 16).returncode == 0
    assert add("sound", generated(0)).returncode == 0
    assert [joins(name) for name in ("detector", "centred", "sound")] == [False, False, True]
    refused = add("sound", single(ACROSS_ROWS["centre"]))
    assert "nothing was added, because the model would answer wrongly" in refused.stderr
    assert "remove dynamic_batching" in add("sound", parsed(BRANCHING)).stderr
    noise = single(lambda chain, x: chain.op("RandomNormalLike", x))
    assert "Remove dynamic_batching from" in add("sound", noise).stderr
    assert not (tmp_path / "models/sound/2").exists()
    write_model(tmp_path / "models", "vouched", "dynamic_batching { }", onnx_file(noise))
    doubted = add("vouched", noise)
    assert doubted.returncode == 0 and "nothing shows that this version's rows are independent" in doubted.stderr
