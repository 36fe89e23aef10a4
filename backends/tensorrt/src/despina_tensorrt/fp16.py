"""Converts an ONNX file to FP16 for a TensorRT that computes in exactly the types that the file has."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from despina.backend import InvalidArgument, Unavailable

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
        import onnx.inliner
        from onnxruntime.transformers import float16
    except ImportError as error:
        raise Unavailable(
            "precision_mode FP16 has the model converted for TensorRT 11 and later, which needs the packages "
            f"onnx and either onnxruntime or onnxruntime-gpu ({error})"
        ) from None
    try:
        # Types are inferred before any external weights are read, since protobuf holds only 2 GB.
        model = onnx.inliner.inline_local_functions(onnx.load(file, load_external_data=False))
        model = onnx.shape_inference.infer_shapes(model)
        onnx.load_external_data_for_model(model, str(file.parent))
        _make_names_unique(model.graph, {}, itertools.count())
        own_count = len(model.graph.node)
        model = float16.convert_float_to_float16(
            model,
            keep_io_types=True,
            disable_shape_infer=True,
            op_block_list=[*float16.DEFAULT_OP_BLOCK_LIST, *_OVERFLOWING, "QuantizeLinear", "DequantizeLinear"],
            node_block_list=_kept_in_fp32(model.graph),
        )
        casts = model.graph.node[own_count:]
        _bypass_round_trips(casts)
        del model.graph.node[own_count:]
        _place_after_their_inputs(model.graph, casts)
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    except Exception as error:
        raise InvalidArgument(f"{file} cannot be converted to FP16: {error}") from None
    return folder / "model.onnx"


def _subgraphs(node: Any) -> list[Any]:
    """The branches of an If, or the body of a Loop or a Scan."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for subgraph in _subgraphs(node):
            yield from _all_nodes(subgraph)


def _make_names_unique(graph: Any, renamed: dict[str, str], numbers: Iterator[int]) -> None:
    """The converter goes by names. Yet those of nodes may be missing or repeated, and subgraphs may share any."""
    for value in (*graph.input, *graph.initializer, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        node.name = f"{node.name or node.op_type}#{next(numbers)}"
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        for subgraph in _subgraphs(node):
            own = [value.name for value in (*subgraph.input, *subgraph.initializer)]
            own += [name for inner in subgraph.node for name in inner.output if name]
            _make_names_unique(subgraph, renamed | {name: f"{name}#{next(numbers)}" for name in own}, numbers)


def _place_after_their_inputs(graph: Any, casts: list[Any]) -> None:
    """The converter puts every cast at the end of the main graph, even one of a value that only a subgraph has."""
    readers = collections.defaultdict(list)
    for cast in casts:
        readers[cast.input[0]].append(cast)

    def following(names: list[str]) -> Iterator[Any]:
        for name in names:
            for cast in readers.pop(name, ()):
                yield cast
                yield from following(cast.output)

    def place(graph: Any) -> None:
        nodes = list(following([value.name for value in (*graph.input, *graph.initializer)]))
        for node in graph.node:
            nodes += [node, *following(node.output)]
            for subgraph in _subgraphs(node):
                place(subgraph)
        del graph.node[:]
        graph.node.extend(nodes)

    place(graph)


def _kept_in_fp32(graph: Any) -> list[str]:
    """The names of the nodes whose results may be too large for FP16, and of the constants that they read."""
    kept = []
    wide: set[str] = set()
    for node in _all_nodes(graph):
        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        if node.op_type in _OVERFLOWING or is_square or (node.op_type in _PASSING_ON and wide.intersection(node.input)):
            kept.append(node)
            wide.update(node.output)
    read = {name for node in kept for name in node.input}
    kept += [node for node in _all_nodes(graph) if node.op_type == "Constant" and node.output[0] in read]
    return [node.name for node in kept]


def _bypass_round_trips(casts: list[Any]) -> None:
    """The converter casts to FP16 and back between any two nodes in FP32, where a large value would become infinite."""
    from onnx import TensorProto

    sources = {cast.output[0]: cast.input[0] for cast in casts if cast.attribute[0].i == TensorProto.FLOAT16}
    for cast in casts:
        if cast.attribute[0].i == TensorProto.FLOAT and cast.input[0] in sources:
            # It now casts from FP32 to FP32, which the builder drops.
            cast.input[0] = sources[cast.input[0]]
