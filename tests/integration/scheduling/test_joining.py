"""What a batch is made of, with ONNX models: plain, ragged and padded. Batched answers must equal unbatched ones."""

import numpy as np
import pytest
from onnx import helper
from support.loader import parameters, tensors
from support.onnx_models import build, onnx_file, tensor
from support.traffic import python_model, results

node = helper.make_node
KINDS = {
    "BATCH_ELEMENT_COUNT": [2, 8, 6],
    "BATCH_ACCUMULATED_ELEMENT_COUNT": [2, 10, 16],
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [0, 2, 10, 16],
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": [0] * 8,
    "BATCH_ITEM_SHAPE": [[1, 2], [2, 2], [2, 2], [3, 2]],
    "BATCH_ITEM_SHAPE_FLATTEN": [1, 2, 2, 2, 2, 2, 3, 2],
}
FOUR_ROWS = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 600000000 }"


def reveal(kind):
    """Gives each row the batch input that the model got, in the shape that it had."""
    shape = np.shape(KINDS[kind])
    nodes = [node("Shape", ["per_row"], ["rows"]), node("Concat", ["rows", "ones"], ["to"], axis=0)]
    nodes.append(node("Expand", ["given", "to"], ["y"]))
    inputs = [tensor("x", "FP32", [None]), tensor("given", "INT32", [None] * len(shape))]
    inputs.append(tensor("per_row", "FP32", [None]))
    model = build(nodes, inputs, [tensor("y", "INT32", [None] * (1 + len(shape)))], {"ones": [1] * len(shape)})
    config = f"""{FOUR_ROWS} {tensors("output", "y", datatype="INT32", dims=shape)}
    input {{ name: "per_row" data_type: TYPE_FP32 dims: 1 reshape {{ shape: [] }} }}
    input {{ name: "x" data_type: TYPE_FP32 dims: [-1, 2] allow_ragged_batch: true }}
    batch_input {{ kind: {kind} target_name: "given" data_type: TYPE_INT32 source_input: "x" }}"""
    return config, onnx_file(model)


# Over a flat list of values: y = -x, and z = [x, 2x].
PER_VALUE = build(
    [node("Neg", ["x"], ["y"]), node("Unsqueeze", ["x", "last"], ["column"]), node("Mul", ["column", "scale"], ["z"])],
    [tensor("x", "FP32", [None])],
    [tensor("y", "FP32", [None]), tensor("z", "FP32", [None, 2])],
    {"last": [1], "scale": np.float32([1, 2])},
)
RAGGED = """input { name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }
batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: ["y", "z"] source_input: "x" }"""
RAGGED += tensors("output", "y", dims=[-1]) + tensors("output", "z", dims=[-1, 2])

# Over rows: y = -x, and z = each row's largest value, which a wrong pad value would change.
PER_ROW = build(
    [node("Neg", ["x"], ["y"]), node("ReduceMax", ["x"], ["z"], axes=[1])],
    [tensor("x", "FP32", [None, None])],
    [tensor("y", "FP32", [None, None]), tensor("z", "FP32", [None, 1])],
)
PER_ROW_IN_PYTHON = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        arrays = [request.inputs()[0].as_numpy() for request in requests]
        parts = np.split(np.concatenate(arrays), np.cumsum([len(array) for array in arrays])[:-1])
        return [pb.InferenceResponse([pb.Tensor("y", -x), pb.Tensor("z", x.max(1, keepdims=True))]) for x in parts]
"""
ROWS = tensors("input", "x", dims=[-1]) + tensors("output", "y", dims=[-1]) + tensors("output", "z", dims=[1])
PAD = parameters(**{"despina.pad": "x=-inf", "despina.trim": "y=x", "despina.pad_max_waste": 0.9})
BRIEF = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 50000 }"
BRIEF += "instance_group { kind: KIND_CPU count: 2 }"

MODELS = {kind: reveal(kind) for kind in KINDS} | {
    "plain": (ROWS + BRIEF, onnx_file(PER_ROW)),
    "padded": (ROWS + BRIEF + PAD, onnx_file(PER_ROW)),
    "padded_python": python_model(BRIEF + PAD, PER_ROW_IN_PYTHON, ROWS),
    "padded_four": (ROWS + FOUR_ROWS + PAD, onnx_file(PER_ROW)),
    "ragged": (RAGGED + BRIEF, onnx_file(PER_VALUE)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_batch_input(despina, kind):
    shapes = [(1, 1, 2), (2, 2, 2), (1, 3, 2)]
    inputs = [{"x": np.ones(shape, np.float32), "per_row": np.ones((shape[0], 1), np.float32)} for shape in shapes]
    futures = [despina.enqueue(kind, each) for each in inputs]
    assert [outputs["y"].tolist() for outputs in results(futures)] == [[KINDS[kind]] * rows for rows, *_ in shapes]


def test_four_lengths_share_one_padded_batch(despina):
    before = despina.statistics("padded_four").execution_count
    futures = [despina.enqueue("padded_four", {"x": np.full((1, n), -n, np.float32)}) for n in (1, 2, 3, 4)]
    answers = [(outputs["y"].tolist(), outputs["z"].item()) for outputs in results(futures)]
    assert answers == [([[n] * n], -n) for n in (1, 2, 3, 4)]
    assert despina.statistics("padded_four").execution_count == before + 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", ["plain", "padded", "padded_python", "ragged"])
def test_batched_answers_equal_unbatched_ones(despina, model, seed):
    rng, before = np.random.default_rng(seed), despina.statistics(model).execution_count
    lengths = [3] * 12 + [5] if model == "plain" else range(1, 9)
    inputs = [rng.normal(-2, 1, (rng.integers(1, 4), rng.choice(lengths))).astype(np.float32) for _ in range(30)]
    wanted = [[["y"], ["z"], ["z", "y"], []][rng.integers(4)] for _ in inputs]
    futures = [despina.send(model, {"x": x}, names) for x, names in zip(inputs, wanted, strict=True)]
    for x, names, outputs in zip(inputs, wanted, results(futures), strict=True):
        alone = {"y": -x, "z": np.stack([x, 2 * x], -1) if model == "ragged" else x.max(1, keepdims=True)}
        assert {name: array.tolist() for name, array in outputs.items()} == {
            name: alone[name].tolist() for name in names or alone
        }
    assert despina.statistics(model).execution_count - before < len(inputs)
