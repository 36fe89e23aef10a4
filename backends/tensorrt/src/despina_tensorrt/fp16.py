"""Converts an ONNX file to FP16 for a TensorRT that computes in exactly the types that the file has."""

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
        import onnx
        from onnxruntime.transformers import float16
    except ImportError as error:
        raise Unavailable(
            "precision_mode FP16 has the model converted for TensorRT 11 and later, which needs the packages "
            f"onnx and either onnxruntime or onnxruntime-gpu ({error})"
        ) from None
    try:
        # Types are inferred before any external weights are read, since protobuf holds only 2 GB.
        model = onnx.shape_inference.infer_shapes(onnx.load(file, load_external_data=False))
        onnx.load_external_data_for_model(model, str(file.parent))
        # The converter is told nodes by name, and a file's names may be missing or repeated.
        for index, node in enumerate(model.graph.node):
            node.name = f"{node.name or node.op_type}#{index}"
        own_names = {node.name for node in model.graph.node}
        model = float16.convert_float_to_float16(
            model,
            keep_io_types=True,
            disable_shape_infer=True,
            op_block_list=[*float16.DEFAULT_OP_BLOCK_LIST, *_OVERFLOWING, "QuantizeLinear", "DequantizeLinear"],
            node_block_list=_kept_in_fp32(model.graph),
        )
        _bypass_round_trips([node for node in model.graph.node if node.name not in own_names])
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    except Exception as error:
        raise InvalidArgument(f"{file} cannot be converted to FP16: {error}") from None
    return folder / "model.onnx"


def _kept_in_fp32(graph: Any) -> list[str]:
    """The names of the nodes whose results may be too large for FP16, and of the constants that they read."""
    kept = []
    wide: set[str] = set()
    for node in graph.node:
        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        if node.op_type in _OVERFLOWING or is_square or (node.op_type in _PASSING_ON and wide.intersection(node.input)):
            kept.append(node)
            wide.update(node.output)
    read = {name for node in kept for name in node.input}
    kept += [node for node in graph.node if node.op_type == "Constant" and node.output[0] in read]
    return [node.name for node in kept]


def _bypass_round_trips(casts: list[Any]) -> None:
    """The converter casts to FP16 and back between any two nodes in FP32, where a large value would become infinite."""
    from onnx import TensorProto

    sources = {cast.output[0]: cast.input[0] for cast in casts if cast.attribute[0].i == TensorProto.FLOAT16}
    for cast in casts:
        if cast.attribute[0].i == TensorProto.FLOAT and cast.input[0] in sources:
            # It now casts from FP32 to FP32, which the builder drops.
            cast.input[0] = sources[cast.input[0]]
