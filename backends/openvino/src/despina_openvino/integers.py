"""Refuses the integers that OpenVINO would compute wrongly without a word.

It computes wide integers as INT32, so that 100000 * 100000 wraps round. It divides and reduces integers as FP32, so
that 123456789 % 10 is 0. The largest value of each input is carried through the integer layers to see if that can be.
A float that the model computes and then casts to an integer is such an input too, but is known only after the run.
So is what an argmax, an If or a Loop gives. Inside those last two, each layer's operands are measured as it runs.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, Array, InvalidArgument, from_bfloat16
from despina_openvino.bodies import BodyWatch, bodies_of
from despina_openvino.integer_layers import (
    INT32_LIMIT,
    PRODUCT_SUMS,
    SUMS,
    WIDE,
    Key,
    Layer,
    constant_bound,
    describe,
    is_integer,
    is_outside_int32,
    key_of,
    limit_of,
    magnitude,
    operand_values,
    result_bound,
    value_results,
)
from despina_openvino.runtime import expose, ov
from despina_openvino.tensors import to_array


class IntegerGuard:
    """Adds outputs to the model, and so is made before that is compiled."""

    def __init__(self, model: Any, inputs: Mapping[str, int]) -> None:
        ports = {name: model.inputs[place] for name, place in inputs.items()}
        self._narrowed = [name for name, port in ports.items() if _is_narrowed(port)]
        self._inputs = {name: key_of(port) for name, port in ports.items() if is_integer(port)}
        self._constants: dict[Key, float] = {}
        self._layers: list[Layer] = []
        late = _late_sources(model)
        followed = {*self._inputs.values(), *late}
        for node in _layers_after(model, followed):
            self._layers.append(layer := describe(node))
            followed.update(layer.results)
            for operand in operand_values(node):
                if key_of(operand) not in followed:
                    self._constants[key_of(operand)] = constant_bound(operand.get_node())
        if all(layer.limit == math.inf for layer in self._layers):
            self._layers = []
        # A cast can go wrong by itself. The other late sources matter only to the layers after them.
        operands = {key for layer in self._layers for key in layer.operands}
        self._late = {key: expose(model, it) for key, it in late.items() if key in operands or not is_integer(it)}
        self._in_bodies = BodyWatch(model, _to_measure)

    def check(self, inputs: Mapping[str, Array]) -> None:
        for name in self._narrowed:
            if is_outside_int32(inputs[name]):
                raise InvalidArgument(
                    f"input '{name}' has a value outside the range of INT32, in which OpenVINO computes"
                )
        if self._layers and not self._late:
            self._check_layers({key: inputs[name] for name, key in self._inputs.items()})

    def check_run(self, inputs: Mapping[str, Array], request: Any) -> None:
        """`request` is the infer request that has just run on `inputs`."""
        for layer, measured in self._in_bodies.largest(request):
            # FP32 may have rounded such a value down.
            *operands, count = (value if value < 2**24 else value * (1 + 2**-23) for value in measured)
            if layer is None:
                _refuse_cast_if(operands[0] >= INT32_LIMIT)
            else:
                _refuse_large(layer, max(result_bound(layer.kind, operands, layer.terms or int(count)), *operands))
        if not self._late:
            return
        late = {key: _finite(request.get_output_tensor(place)) for key, place in self._late.items()}
        _refuse_cast_if(any(map(is_outside_int32, late.values())))
        self._check_layers(late | {key: inputs[name] for name, key in self._inputs.items()})

    def _check_layers(self, sources: Mapping[Key, Array]) -> None:
        largest = self._constants | {key: magnitude(array) for key, array in sources.items()}
        count = max(array.size for array in sources.values())
        for layer in self._layers:
            operands = [largest[key] for key in layer.operands]
            if layer.kind in SUMS and layer.operands[0] in sources:
                result = float(np.abs(sources[layer.operands[0]], dtype=np.float64).sum())
            else:
                result = min(result_bound(layer.kind, operands, layer.terms or count), layer.cap)
            largest.update(dict.fromkeys(layer.results, result))
            _refuse_large(layer, max(result, *operands))


def _refuse_large(layer: Layer, largest: float) -> None:
    if largest >= layer.limit:
        datatype = "INT32" if layer.limit == INT32_LIMIT else "FP32"
        raise InvalidArgument(
            f"the integers may be too large for the model's {layer.kind} layer, which OpenVINO computes in "
            f"{datatype}; send smaller ones, or serve the model on the runtime that it was made for"
        )


def _refuse_cast_if(too_large: bool) -> None:
    if too_large:
        raise InvalidArgument("the model casts a value outside the range of INT32, in which OpenVINO computes")


def _layers_after(model: Any, sources: set[Key]) -> Iterator[Any]:
    """The integer layers whose results are made of the values of these tensors, in the order in which they run."""
    followed = set(sources)
    eight_bit = {key_of(port) for port in model.inputs if port.element_type.bitwidth <= 8}
    for node in model.get_ordered_ops():
        kind, results = node.get_type_name(), set(map(key_of, value_results(node)))
        if results & followed or kind in ("Result", "ShapeOf") or not any(map(is_integer, node.outputs()[:1])):
            continue
        if not (reached := followed.intersection(map(key_of, operand_values(node)))):
            continue
        if eight_bit.issuperset(reached):
            eight_bit |= results
            if kind in PRODUCT_SUMS:
                continue  # A quantised network. Rounding its sums to FP32 is far finer than its own steps.
        followed |= results
        yield node


def _late_sources(model: Any) -> dict[Key, Any]:
    """The integers that are known only after a run, each with the tensor that tells their size."""
    sources = {key_of(cast.output(0)): cast.input_value(0) for cast in _float_casts(model)}
    for node in model.get_ordered_ops():
        if bodies_of(node):
            sources.update({key_of(output): output for output in node.outputs() if is_integer(output)})
        elif node.get_type_name() == "TopK":
            sources[key_of(node.output(1))] = node.output(1)
    return sources


def _to_measure(body: Any) -> list[tuple[Layer | None, list[Any]]]:
    """For each layer that may go wrong, the operands and the count for its `result_bound`. A cast has no `Layer`."""
    one = ov.opset13.constant(np.float32(1))
    measured: list[tuple[Layer | None, list[Any]]] = []
    sources = {key_of(port) for port in body.inputs if is_integer(port)}
    for node in _layers_after(body, {*sources, *_late_sources(body)}):
        if limit_of(node) == math.inf:
            continue
        operands = list(map(_magnitudes, operand_values(node)))
        if node.get_type_name() in SUMS:
            measured.append((describe(node), [ov.opset13.reduce_sum(operands[0], node.input_value(1)), one]))
        else:
            measured.append((describe(node), [*operands, _size(operands[0])]))
    return measured + [(None, [_magnitudes(cast.input_value(0)), one]) for cast in _float_casts(body)]


def _magnitudes(value: Any) -> Any:
    """Infinities and NaNs count as 0, for the reason that `_finite` gives."""
    floats = ov.opset13.convert(value, "f32")
    return ov.opset13.select(ov.opset13.is_finite(floats), ov.opset13.abs(floats), np.float32(0))


def _size(value: Any) -> Any:
    flat = ov.opset13.reshape(value, np.array([-1]), special_zero=False)
    return ov.opset13.convert(ov.opset13.shape_of(flat), "f32")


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
        if node.get_input_element_type(0).is_real() and node.get_output_element_type(0).get_type_name() in WIDE:
            casts.append(node)
    return casts


def _finite(tensor: Any) -> Array:
    """No runtime defines the cast of an infinity or a NaN, so a model that makes one masks the result."""
    floats = to_array(tensor, None)
    if floats.dtype == BFLOAT16:
        floats = from_bfloat16(floats)
    return floats[np.isfinite(floats)].astype(np.float64)


def _is_narrowed(port: Any) -> bool:
    """Whether an input is a wide integer that is computed on, or a float that is cast to a wide integer."""
    nodes = [user.get_node() for user in port.get_target_inputs()]
    if port.get_element_type().is_real():
        casts = [node for node in nodes if node.get_type_name() == "Convert"]
        return any(node.get_output_element_type(0).get_type_name() in WIDE for node in casts)
    return port.get_element_type().get_type_name() in WIDE and not all(
        node.get_type_name() == "Result"
        or (node.get_type_name() == "Convert" and node.get_output_element_type(0).is_real())
        for node in nodes
    )
