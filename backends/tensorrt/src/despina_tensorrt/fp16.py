"""Converts an ONNX file to FP16 for a TensorRT that computes in exactly the types that the file has."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from despina.backend import InvalidArgument, Unavailable
from despina_tensorrt.onnx_graphs import (
    all_nodes,
    inline_functions,
    make_names_unique,
    place_after_their_inputs,
    subgraphs,
)

# FP16 ends at 65,504, which the square of 256 passes. These operators make such values, or sum them up.
_OVERFLOWING = frozenset(
    {
        *("LayerNormalization", "RMSNormalization", "LpNormalization", "Softmax", "LogSoftmax"),
        *("Pow", "Exp", "Sqrt", "ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceProd"),
    }
)
# A value that is in FP32 stays so through these, as from a sum of squares to the division by its root.
_PASSING_ON = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal", "Log", "Clip", "Min", "Max"),
        *("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"),
    }
)


def write_in_fp16(file: Path, folder: Path) -> Path:
    """Write a copy that computes in FP16 and keeps the types of its inputs and outputs."""
    try:
        import onnx
        from onnxruntime.transformers import float16
    except ImportError as error:
        raise Unavailable(
            "precision_mode FP16 has the model converted for TensorRT 11 and later, which needs the packages "
            f"onnx and either onnxruntime or onnxruntime-gpu ({error})"
        ) from None
    try:
        # Types are inferred before any external weights are read, since protobuf holds only 2 GB.
        model = onnx.shape_inference.infer_shapes(inline_functions(onnx.load(file, load_external_data=False)))
        onnx.load_external_data_for_model(model, str(file.parent))
        make_names_unique(model.graph, {}, itertools.count())
        own_count = len(model.graph.node)
        model = float16.convert_float_to_float16(
            model,
            keep_io_types=True,
            disable_shape_infer=True,
            op_block_list=[*float16.DEFAULT_OP_BLOCK_LIST, *_OVERFLOWING, "QuantizeLinear", "DequantizeLinear"],
            node_block_list=_kept_in_fp32(model.graph),
        )
        casts = model.graph.node[own_count:]
        del model.graph.node[own_count:]
        casts += _widen_subgraph_edges(model.graph)
        _bypass_round_trips(casts)
        place_after_their_inputs(model.graph, casts)
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    except Exception as error:
        raise InvalidArgument(f"{file} cannot be converted to FP16: {error}") from None
    return folder / "model.onnx"


def _kept_in_fp32(graph: Any) -> list[str]:
    """The names of the nodes whose results may be too large for FP16, and of the constants that they read."""
    kept = []
    wide: set[str] = set()
    for node in all_nodes(graph):
        for subgraph in subgraphs(node):
            # Values cross its edge in FP32.
            wide.update(node.output, (value.name for value in subgraph.input))
        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        if node.op_type in _OVERFLOWING or is_square or (node.op_type in _PASSING_ON and wide.intersection(node.input)):
            kept.append(node)
            wide.update(node.output)
    read = {name for node in kept for name in node.input}
    kept += [node for node in all_nodes(graph) if node.op_type == "Constant" and node.output[0] in read]
    return [node.name for node in kept]


def _widen_subgraph_edges(graph: Any) -> list[Any]:
    """Have floats enter and leave each subgraph in FP32, as they do the model. Returns the casts that this takes."""
    from onnx import TensorProto, helper

    casts: list[Any] = []

    def widened(name: str) -> str:
        casts.append(helper.make_node("Cast", [name], [f"{name}#edge{len(casts)}"], to=TensorProto.FLOAT))
        return str(casts[-1].output[0])

    def narrowed_from(name: str) -> str:
        casts.append(helper.make_node("Cast", [f"{name}#edge{len(casts)}"], [name], to=TensorProto.FLOAT16))
        return str(casts[-1].input[0])

    def rename(values: Any, new_name: Callable[[str], str]) -> list[int]:
        """Returns their places from the end, from where a node's inputs and outputs match those of its subgraph."""
        places = [at for at in range(-len(values), 0) if values[at].type.tensor_type.elem_type == TensorProto.FLOAT16]
        for at in places:
            values[at].name, values[at].type.tensor_type.elem_type = new_name(values[at].name), TensorProto.FLOAT
        return places

    for node in all_nodes(graph):
        # The two branches of an If have the same places.
        for at in {at for subgraph in subgraphs(node) for at in rename(subgraph.output, widened)}:
            node.output[at] = node.output[at] and narrowed_from(node.output[at])
        for at in {at for subgraph in subgraphs(node) for at in rename(subgraph.input, narrowed_from)}:
            node.input[at] = widened(node.input[at])
    return casts


def _bypass_round_trips(casts: list[Any]) -> None:
    """The converter casts to FP16 and back between any two nodes in FP32, where a large value would become infinite."""
    from onnx import TensorProto

    sources = {cast.output[0]: cast.input[0] for cast in casts if cast.attribute[0].i == TensorProto.FLOAT16}
    for cast in casts:
        if cast.attribute[0].i == TensorProto.FLOAT and cast.input[0] in sources:
            # It now casts from FP32 to FP32, which the builder drops.
            cast.input[0] = sources[cast.input[0]]
