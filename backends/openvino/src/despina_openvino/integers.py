"""Refuses the integers that OpenVINO would compute wrongly without a word.

It computes wide integers as INT32, so that 100000 * 100000 wraps round. It divides and reduces integers as FP32, so
that 123456789 % 10 is 0. The largest value of each input is carried through the integer layers to see if that can be.
A float that the model computes and then casts to an integer is such an input too, but is known only after the run.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, InvalidArgument, from_bfloat16
from despina_openvino.runtime import expose
from despina_openvino.tensors import to_array

_INT32, _FP32 = 2**31, 2**24 + 1  # The least that each cannot hold.
_INFINITE = 2**63 - 1
_WIDE = ("i64", "u32", "u64")
_SUMS = ("ReduceSum", "ReduceL1", "CumSum")
_PRODUCT_SUMS = ("MatMul", "Einsum", "Convolution", "GroupConvolution")
_GROWING = ("Add", "Subtract", "Multiply", "SquaredDifference", "BitwiseLeftShift", "CumSum")
_IN_FLOATS = (
    *("Divide", "Mod", "FloorMod", "Power", "Relu", "Floor", "Ceiling", "MaxPool", *_PRODUCT_SUMS),
    *("ReduceSum", "ReduceProd", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"),
)
_REARRANGING = ("Convert", "ConvertLike", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Broadcast")
# Their results hold values from all of their inputs. The other layers' further inputs are axes, shapes or indices.
_COMBINING = (
    *("Add", "Subtract", "Multiply", "Power", "Concat", "Maximum", "Minimum", "Select", "Mod", "FloorMod"),
    *("SquaredDifference", "BitwiseLeftShift", *_PRODUCT_SUMS),
)


@dataclass(frozen=True)
class _Layer:
    number: int
    kind: str
    operands: list[int]
    limit: float
    terms: int
    """How many products each of its results is the sum of, or 0 if the model does not say."""
    cap: float
    """What its results are clipped to."""


class IntegerGuard:
    """Adds outputs to the model, and so is made before that is compiled."""

    def __init__(self, model: Any, inputs: Mapping[str, int]) -> None:
        ports = {name: model.inputs[place] for name, place in inputs.items()}
        self._narrowed = [name for name, port in ports.items() if _is_narrowed(port)]
        self._inputs = {name: port.get_node().get_instance_id() for name, port in ports.items() if _is_integer(port)}
        self._constants: dict[int, float] = {}
        self._layers: list[_Layer] = []
        self._casts = {cast.get_instance_id(): expose(model, cast.input_value(0)) for cast in _float_casts(model)}
        followed = {*self._inputs.values(), *self._casts}
        eight_bit = {port.get_node().get_instance_id() for port in ports.values() if port.element_type.bitwidth <= 8}
        for node in model.get_ordered_ops():
            kind, number = node.get_type_name(), node.get_instance_id()
            if kind in ("Parameter", "Result", "ShapeOf") or not any(map(_is_integer, node.outputs()[:1])):
                continue
            operands = _operands(node)
            numbers = [operand.get_instance_id() for operand in operands]
            if followed.isdisjoint(numbers):
                continue
            if eight_bit.issuperset(followed.intersection(numbers)):
                eight_bit.add(number)
                if kind in _PRODUCT_SUMS:
                    continue  # A quantised network. Rounding its sums to FP32 is far finer than its own steps.
            followed.add(number)
            self._layers.append(_Layer(number, kind, numbers, _limit(node), _terms(node), _cap(node)))
            for operand in operands:
                if operand.get_instance_id() not in followed:
                    self._constants[operand.get_instance_id()] = _constant_bound(operand)
        if all(layer.limit == math.inf for layer in self._layers):
            self._layers = []

    def check(self, inputs: Mapping[str, Array]) -> None:
        for name in self._narrowed:
            if _is_outside_int32(inputs[name]):
                raise InvalidArgument(
                    f"input '{name}' has a value outside the range of INT32, in which OpenVINO computes"
                )
        if self._layers and not self._casts:
            self._check_layers({number: inputs[name] for name, number in self._inputs.items()})

    def check_casts(self, inputs: Mapping[str, Array], request: Any) -> None:
        """`request` is the infer request that has just run on `inputs`."""
        if not self._casts:
            return
        casts = {number: _finite(request.get_output_tensor(place)) for number, place in self._casts.items()}
        if any(map(_is_outside_int32, casts.values())):
            raise InvalidArgument("the model casts a value outside the range of INT32, in which OpenVINO computes")
        self._check_layers(casts | {number: inputs[name] for name, number in self._inputs.items()})

    def _check_layers(self, sources: Mapping[int, Array]) -> None:
        largest = self._constants | {number: _largest(array) for number, array in sources.items()}
        count = max(array.size for array in sources.values())
        for layer in self._layers:
            operands = [largest[number] for number in layer.operands]
            if layer.kind in _SUMS and layer.operands[0] in sources:
                result = float(np.abs(sources[layer.operands[0]], dtype=np.float64).sum())
            else:
                result = min(_bound(layer.kind, operands, layer.terms or count), layer.cap)
            largest[layer.number] = result
            if max(result, *operands) >= layer.limit:
                datatype = "INT32" if layer.limit == _INT32 else "FP32"
                raise InvalidArgument(
                    f"the integers may be too large for the model's {layer.kind} layer, which OpenVINO computes in "
                    f"{datatype}; send smaller ones, or serve the model on the runtime that it was made for"
                )


def refuse_wide_constants(model: Any) -> None:
    """Refuse a table of values outside INT32, such as ids, from which a request's answer is taken.

    Such a value does no harm as a limit, or where the extreme of INT64 stands for infinity.
    """
    wide: set[int] = set()
    variable: set[int] = set()
    for node in model.get_ordered_ops():
        kind, number = node.get_type_name(), node.get_instance_id()
        if kind == "Parameter" or any(each.get_node().get_instance_id() in variable for each in node.input_values()):
            variable.add(number)
        sources = wide.intersection(operand.get_instance_id() for operand in _operands(node))
        if kind == "Constant" and node.get_output_element_type(0).get_type_name() in _WIDE:
            values = node.get_data()
            if _is_outside_int32(values[(values < _INFINITE) & (values > -_INFINITE)]):
                wide.add(number)
        elif not sources or kind == "ShapeOf" or (kind in ("Maximum", "Minimum") and sources.isdisjoint(variable)):
            continue
        elif kind != "Result" and any(map(_is_integer, node.outputs()[:1])):
            wide.add(number)
        elif number in variable:
            raise InvalidArgument(
                "the model's answers come from constants outside the range of INT32, in which OpenVINO computes; "
                "serve it on the runtime that it was made for"
            )


def _float_casts(model: Any) -> list[Any]:
    """The layers that cast floats to wide integers, where the inputs' values decide those floats."""
    from_values: set[int] = set()
    casts = []
    for node in model.get_ordered_ops():
        kind, sources = node.get_type_name(), [value.get_node().get_instance_id() for value in node.input_values()]
        if kind == "ShapeOf" or (kind != "Parameter" and from_values.isdisjoint(sources)):
            continue
        from_values.add(node.get_instance_id())
        if kind not in ("Convert", "ConvertLike") or sources[0] not in from_values:
            continue
        if node.get_input_element_type(0).is_real() and node.get_output_element_type(0).get_type_name() in _WIDE:
            casts.append(node)
    return casts


def _finite(tensor: Any) -> Array:
    """No runtime defines the cast of an infinity or a NaN, so a model that makes one masks the result."""
    floats = to_array(tensor, None)
    if floats.dtype == BFLOAT16:
        floats = from_bfloat16(floats)
    return floats[np.isfinite(floats)].astype(np.float64)


def _operands(node: Any) -> list[Any]:
    """The layers whose values its result is made of."""
    return [value.get_node() for value in node.input_values()[: None if node.get_type_name() in _COMBINING else 1]]


def _constant_bound(node: Any) -> float:
    """For a layer that no integer input reaches. If it is no constant, it is a mask, a size or a position: small."""
    while node.get_type_name() in _REARRANGING:
        node = node.input_value(0).get_node()
    return _largest(node.get_data()) if node.get_type_name() == "Constant" else 1.0


def _cap(node: Any) -> float:
    """A clip is a Clamp, or a Minimum and a Maximum with constants."""
    if node.get_type_name() == "Clamp":
        return float(max(abs(node.get_attributes()[side]) for side in ("min", "max")))
    for inner in _operands(node):
        if {node.get_type_name(), inner.get_type_name()} == {"Minimum", "Maximum"}:
            limits = [each for each in (*_operands(node), *_operands(inner)) if each.get_type_name() == "Constant"]
            if len(limits) == 2 and not all(each.get_type_name() == "Constant" for each in _operands(inner)):
                return max(_largest(each.get_data()) for each in limits)
    return math.inf


def _terms(node: Any) -> int:
    if node.get_type_name() != "MatMul" or (shape := node.get_input_partial_shape(0)).rank.is_dynamic:
        return 0
    inner = shape[max(len(shape) - 1 - bool(node.get_attributes()["transpose_a"]), 0)]
    return int(inner.get_length()) if inner.is_static else 0


def _is_outside_int32(array: Array) -> bool:
    return bool(array.size and (array.max() >= _INT32 or array.min() < -_INT32))


def _limit(node: Any) -> float:
    if node.get_type_name() in _IN_FLOATS:
        return _FP32
    wide = node.get_output_element_type(0).get_type_name() in _WIDE
    return _INT32 if wide and node.get_type_name() in _GROWING else math.inf


def _bound(kind: str, operands: list[float], count: int) -> float:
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
    if kind in _PRODUCT_SUMS:
        return math.prod(operands) * count
    if kind == "ReduceL2":
        return operands[0] ** 2 * count
    if kind in _SUMS:
        return operands[0] * count
    if kind in ("Power", "ReduceProd"):
        exponent = operands[1] if kind == "Power" else count
        return float(2.0 ** min(exponent * math.log2(max(operands[0], 1)), 64))
    return max(operands)


def _largest(array: Array) -> float:
    return float(np.abs(array, dtype=np.float64).max(initial=0))


def _is_integer(port: Any) -> bool:
    return bool(port.get_element_type().is_integral_number())


def _is_narrowed(port: Any) -> bool:
    """Whether an input is a wide integer that is computed on, or a float that is cast to a wide integer."""
    nodes = [user.get_node() for user in port.get_target_inputs()]
    if port.get_element_type().is_real():
        casts = [node for node in nodes if node.get_type_name() == "Convert"]
        return any(node.get_output_element_type(0).get_type_name() in _WIDE for node in casts)
    return port.get_element_type().get_type_name() in _WIDE and not all(
        node.get_type_name() == "Result"
        or (node.get_type_name() == "Convert" and node.get_output_element_type(0).is_real())
        for node in nodes
    )
