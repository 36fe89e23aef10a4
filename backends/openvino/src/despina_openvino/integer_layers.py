"""How large the results of each kind of integer layer can be, and from what size OpenVINO gets them wrong."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from despina.backend import Array
from despina_openvino.bodies import bodies_of

INT32_LIMIT, FP32_LIMIT = 2**31, 2**24 + 1  # The least that each cannot hold.
WIDE = ("i64", "u32", "u64")
SUMS = ("ReduceSum", "ReduceL1", "CumSum")
PRODUCT_SUMS = ("MatMul", "Einsum", "Convolution", "GroupConvolution")
_GROWING = ("Add", "Subtract", "Multiply", "SquaredDifference", "BitwiseLeftShift", "CumSum")
_IN_FLOATS = (
    *("Divide", "Mod", "FloorMod", "Power", "Relu", "Floor", "Ceiling", "MaxPool", *PRODUCT_SUMS),
    *("ReduceSum", "ReduceProd", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"),
)
_REARRANGING = ("Convert", "ConvertLike", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Broadcast")
# Their results hold values from all of their inputs. The other layers' further inputs are axes, shapes or indices.
_COMBINING = (
    *("Add", "Subtract", "Multiply", "Power", "Concat", "Maximum", "Minimum", "Select", "Mod", "FloorMod"),
    *("SquaredDifference", "BitwiseLeftShift", *PRODUCT_SUMS),
)


Key = tuple[int, int]
"""A tensor, by the id of its layer and its place among that layer's outputs."""


@dataclass(frozen=True)
class Layer:
    results: list[Key]
    kind: str
    operands: list[Key]
    limit: float
    terms: int
    """How many products each of its results is the sum of, or 0 if the model does not say."""
    cap: float
    """What its results are clipped to."""


def describe(node: Any) -> Layer:
    results, operands = list(map(key_of, value_results(node))), list(map(key_of, operand_values(node)))
    return Layer(results, node.get_type_name(), operands, limit_of(node), _terms(node), _cap(node))


def key_of(value: Any) -> Key:
    return value.get_node().get_instance_id(), value.get_index()


def value_results(node: Any) -> list[Any]:
    """The outputs that are made of its operands' values. A TopK's second holds their places."""
    return list(node.outputs()[:1] if node.get_type_name() == "TopK" else node.outputs())


def operand_layers(node: Any) -> list[Any]:
    """The layers whose values its result is made of."""
    return [value.get_node() for value in operand_values(node)]


def operand_values(node: Any) -> list[Any]:
    combines = node.get_type_name() in _COMBINING or bodies_of(node)
    return list(node.input_values() if combines else node.input_values()[:1])


def constant_bound(node: Any) -> float:
    """For a layer that no integer input reaches. If it is no constant, it is a mask, a size or a position: small."""
    while node.get_type_name() in _REARRANGING:
        node = node.input_value(0).get_node()
    return magnitude(node.get_data()) if node.get_type_name() == "Constant" else 1.0


def _cap(node: Any) -> float:
    """A clip is a Clamp, or a Minimum and a Maximum with constants."""
    if node.get_type_name() == "Clamp":
        return float(max(abs(node.get_attributes()[side]) for side in ("min", "max")))
    for inner in operand_layers(node):
        if {node.get_type_name(), inner.get_type_name()} == {"Minimum", "Maximum"}:
            limits = [
                each for each in (*operand_layers(node), *operand_layers(inner)) if each.get_type_name() == "Constant"
            ]
            if len(limits) == 2 and not all(each.get_type_name() == "Constant" for each in operand_layers(inner)):
                return max(magnitude(each.get_data()) for each in limits)
    return math.inf


def _terms(node: Any) -> int:
    if node.get_type_name() != "MatMul" or (shape := node.get_input_partial_shape(0)).rank.is_dynamic:
        return 0
    inner = shape[max(len(shape) - 1 - bool(node.get_attributes()["transpose_a"]), 0)]
    return int(inner.get_length()) if inner.is_static else 0


def limit_of(node: Any) -> float:
    if node.get_type_name() in _IN_FLOATS:
        return FP32_LIMIT
    wide = node.get_output_element_type(0).get_type_name() in WIDE
    return INT32_LIMIT if wide and node.get_type_name() in _GROWING else math.inf


def result_bound(kind: str, operands: list[float], count: int) -> float:
    """The most that a layer can make of operands of these sizes, if no tensor has more than `count` elements."""
    if kind in ("Add", "Subtract"):
        return sum(operands)
    if kind == "Multiply":
        return math.prod(operands)
    if kind in ("Mod", "FloorMod"):
        return operands[1]
    if kind == "SquaredDifference":
        return sum(operands) ** 2
    if kind == "BitwiseLeftShift":
        return float(operands[0] * 2.0 ** min(operands[1], 64))
    if kind in PRODUCT_SUMS:
        return math.prod(operands) * count
    if kind == "ReduceL2":
        return operands[0] ** 2 * count
    if kind in SUMS:
        return operands[0] * count
    if kind in ("Power", "ReduceProd"):
        exponent = operands[1] if kind == "Power" else count
        return float(2.0 ** min(exponent * math.log2(max(operands[0], 1)), 64))
    return max(operands)


def magnitude(array: Array) -> float:
    return float(np.abs(array, dtype=np.float64).max(initial=0))


def is_outside_int32(array: Array) -> bool:
    return bool(array.size and (array.max() >= INT32_LIMIT or array.min() < -INT32_LIMIT))


def is_integer(port: Any) -> bool:
    return bool(port.get_element_type().is_integral_number())
