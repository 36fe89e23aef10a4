"""Rewrites an ONNX model so that it multiplies by its weights in 8-bit integers.

ONNX Runtime's own `quantize_dynamic` takes one scale for a whole batch, so a client's answer would depend on the
requests that ran beside it. Here each row has its own scale.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from despina.backend import Array
from despina.plugins.errors import InvalidArgument, Unavailable

try:
    import onnx
    from onnx import helper, numpy_helper
except ImportError:
    raise Unavailable("--int8 needs the package onnx for this model; install it: pip install onnx") from None

# Without VNNI, a CPU adds two products in 16 bits, which weights of 7 bits cannot overflow.
_LARGEST_WEIGHT = 63
# A smaller product costs less than rounding its input does.
_FEWEST_WEIGHTS = 4096
_RUNTIME = "com.microsoft"
_LARGEST_FILE = 2**31 - 2**20


def quantize(source: Path, target: Path) -> None:
    model = onnx.load(source)
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    if opset < 11:
        raise InvalidArgument(f"int8 needs ONNX opset 11 or later, and the model has {opset}")
    rewriter = _Rewriter(model.graph, opset)
    nodes = [new for node in model.graph.node for new in rewriter.replace(node)]
    if not rewriter.replaced:
        raise InvalidArgument("the model has no large MatMul or Gemm with FP32 weights, which is what int8 speeds up")
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    unused = rewriter.replaced - set(_names_read(model.graph))
    listed: Any
    for listed in (model.graph.initializer, model.graph.input):
        for index in reversed([index for index, each in enumerate(listed) if each.name in unused]):
            del listed[index]
    if all(each.domain != _RUNTIME for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_RUNTIME, 1))
    # Older versions require every initializer to be an input too.
    model.ir_version = max(model.ir_version, 4)
    large = sum(each.ByteSize() for each in model.graph.initializer) > _LARGEST_FILE
    onnx.save(model, target, save_as_external_data=large, location=f"{target.name}.int8")


def _names_read(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else ())):
                yield from _names_read(inner)


class _Rewriter:
    """Makes the nodes that replace each of a graph's, and adds their constants to the graph."""

    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self.replaced: set[str] = set()
        """The names of the weights that have an int8 copy."""
        self._graph, self._opset = graph, opset
        self._weights = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
        self._rounded: dict[str, tuple[str, str]] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._count = 0
        self._one, self._zero_point = self._constant(np.float32(1)), self._constant(np.uint8(128))

    def replace(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.op_type not in ("MatMul", "Gemm") or node.domain or node.input[1] not in self._weights:
            return [node]
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        weights = numpy_helper.to_array(self._weights[node.input[1]])
        if weights.ndim != 2 or weights.size < _FEWEST_WEIGHTS or options.get("transA") or options.get("beta", 1) != 1:
            return [node]
        weights = (weights.T if options.get("transB") else weights) * np.float32(options.get("alpha", 1))
        column_scales = np.maximum(np.abs(weights).max(axis=0) / _LARGEST_WEIGHT, np.float32(1e-30))
        integers = self._constant(np.round(weights / column_scales).astype(np.int8))
        self._nodes = []
        rows, row_scales = self._round(node.input[0])
        factors = (rows, integers, self._one, self._constant(column_scales), self._zero_point)
        result = self._node("Mul", self._node("MatMulIntegerToFloat", *factors, domain=_RUNTIME), row_scales)
        if any(node.input[2:]):
            self._node("Add", result, node.input[2])
        self._nodes[-1].output[0] = node.output[0]
        self.replaced.add(node.input[1])
        return self._nodes

    def _round(self, name: str) -> tuple[str, str]:
        """The tensor as bytes, and each row's scale."""
        if name not in self._rounded:
            sizes = self._node("Abs", name)
            scales = self._node("Mul", self._reduce("ReduceMax", sizes), self._constant(np.float32(1 / 127)))
            scales = self._node("Max", scales, self._constant(np.float32(1e-30)))
            rows = self._node("QuantizeLinear", self._node("Div", name, scales), self._one, self._zero_point)
            # Rounding would turn a NaN into a number. A row's mean less itself is 0, or carries the NaN on.
            mean = self._reduce("ReduceMean", sizes)
            self._rounded[name] = rows, self._node("Add", scales, self._node("Sub", mean, mean))
        return self._rounded[name]

    def _reduce(self, operator: str, name: str) -> str:
        if self._opset < 18:
            return self._node(operator, name, axes=[-1])
        return self._node(operator, name, self._constant(np.array([-1], np.int64)))

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [name := self._new_name()], **attributes))
        return name

    def _constant(self, value: Array | np.generic) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name := self._new_name()))
        return name

    def _new_name(self) -> str:
        self._count += 1
        return f"despina.int8.{self._count}"
