"""What auto-complete makes of a graph's inputs and outputs."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from support.onnx_models import build, identity, onnx_file, tensor
from tritonclient.utils import InferenceServerException

FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, [])


def both_sides(dims):
    fields = f"data_type: TYPE_FP32 dims: {dims}"
    return f'input {{ name: "x" {fields} }} output {{ name: "y" {fields} }}'


def test_a_model_needs_no_config(loader):
    config = loader.client.get_model_config(loader.load(onnx_file(identity("INT32", ["batch", "length", 3]))))
    assert (config["backend"], config["platform"], config["max_batch_size"]) == ("onnxruntime", "onnxruntime_onnx", 4)
    assert "dynamic_batching" in config
    assert [(entry["data_type"], entry["dims"]) for entry in config["input"]] == [("TYPE_INT32", [-1, 3])]
    assert [group["count"] for group in config["instance_group"]] == [2]


@pytest.mark.parametrize(("shape", "sent"), [([], [7]), ([None], [[7], [8]])], ids=["alone", "batched"])
def test_a_scalar_is_served_with_one_dimension(loader, shape, sent):
    name = loader.load(onnx_file(identity("FP32", shape)))
    (entry,) = loader.client.get_model_config(name)["input"]
    assert (entry["dims"], entry["reshape"]) == ([1], {"shape": []})
    assert loader.infer(name, {"x": np.float32(sent)})["y"].tolist() == sent


def test_a_scalar_is_checked_against_the_config(loader):
    with pytest.raises(InferenceServerException, match=r"input 'x' has shape \[2,3\] by the config but \[\]"):
        loader.load(onnx_file(identity("FP32", [])), both_sides([2, 3]))


def test_an_unknown_rank_comes_from_the_config(loader):
    with pytest.raises(InferenceServerException, match="does not give the rank of input 'x'"):
        loader.load(onnx_file(identity("FP32", None)))
    name = loader.load(onnx_file(identity("FP32", None)), f"max_batch_size: 4 {both_sides([2, 3])}")
    assert loader.infer(name, {"x": np.ones((2, 2, 3), np.float32)})["y"].shape == (2, 2, 3)


def test_an_input_with_an_initializer_is_optional(loader):
    x, scale, y = (tensor(name, "FP32", [2]) for name in ("x", "scale", "y"))
    model = build([make_node("Mul", ["x", "scale"], ["y"])], [x, scale], [y], {"scale": np.float32([10, 100])})
    assert [entry["name"] for entry in loader.client.get_model_config(loader.load(onnx_file(model)))["input"]] == ["x"]
    name = loader.load(onnx_file(model), 'input { name: "scale" data_type: TYPE_FP32 dims: [2] optional: true }')
    assert loader.infer(name, {"x": np.float32([1, 2])})["y"].tolist() == [10, 200]
    assert loader.infer(name, {"x": np.float32([1, 2]), "scale": np.float32([3, 3])})["y"].tolist() == [3, 6]


def test_an_input_of_onnxs_optional_type_is_optional(loader):
    extra = helper.make_value_info("extra", helper.make_optional_type_proto(FLOATS))
    nodes = [make_node("Identity", ["x"], ["y"]), make_node("OptionalHasElement", ["extra"], ["given"])]
    model = build(nodes, [tensor("x", "FP32", [1]), extra], [tensor("y", "FP32", [1]), tensor("given", "BOOL", [])])
    name = loader.load(onnx_file(model), 'input { name: "extra" optional: true }')
    assert loader.infer(name, {"x": np.float32([1])})["given"].tolist() == [False]
    assert loader.infer(name, {"x": np.float32([1]), "extra": np.float32([1])})["given"].tolist() == [True]


def listing(*outputs):
    nodes = [make_node("Identity", ["x"], ["y"]), make_node("SequenceConstruct", ["x", "x"], ["parts"])]
    parts = helper.make_value_info(
        "parts", helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    )
    declared = {"y": tensor("y", "FP32", [2]), "parts": parts}
    return build(nodes, [tensor("x", "FP32", [2])], [declared[name] for name in outputs])


def test_an_output_that_is_no_tensor_is_left_out_with_a_warning(loader):
    result = loader.infer(loader.load(onnx_file(listing("y", "parts"))), {"x": np.float32([1, 2])})
    assert {name: array.tolist() for name, array in result.items()} == {"y": [1, 2]}
    assert "an output is left out: output 'parts' has type seq(tensor(" in loader.server.log


@pytest.mark.parametrize(
    ("outputs", "config"),
    [(["parts"], None), (["y", "parts"], 'output { name: "parts" data_type: TYPE_FP32 dims: 2 }')],
    ids=["the only one", "asked for"],
)
def test_an_output_that_is_no_tensor_is_explained(loader, outputs, config):
    with pytest.raises(InferenceServerException, match=r"output 'parts' has type seq.*protocol cannot carry"):
        loader.load(onnx_file(listing(*outputs)), config)


def test_an_input_that_is_no_tensor_is_explained(loader):
    items = helper.make_value_info("items", helper.make_sequence_type_proto(FLOATS))
    model = build([make_node("SequenceLength", ["items"], ["y"])], [items], [tensor("y", "INT64", [])])
    with pytest.raises(InferenceServerException, match=r"input 'items' has type seq\(tensor\(float\)\), which"):
        loader.load(onnx_file(model))


def test_text_in_with_bfloat16_out_is_refused_at_load(loader):
    nodes = [make_node("Cast", ["x"], ["y"], to=TensorProto.BFLOAT16)]
    with pytest.raises(InferenceServerException, match="cannot return BF16 output 'y' from a model with string"):
        loader.load(onnx_file(build(nodes, [tensor("x", "BYTES", [1])], [tensor("y", "BF16", [1])])))
