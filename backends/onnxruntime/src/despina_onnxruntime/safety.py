"""Shows from a model's file, without the runtime, that no request can crash or stall the process that runs it.

The proof is a list of what is known to be safe. Whatever is not on it runs in a worker, which costs only a little time.
"""

import mmap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina_onnxruntime.wire import Data, Span, find, integers, texts

# Some releases of the runtime hold the GIL while they load a model. Weights load quickly, and nodes and their
# attributes, such as a forest's trees, slowly.
_MOST_BYTES, _MOST_NODE_BYTES, _MOST_NODES = 10 << 20, 1 << 20, 200

# Field numbers in onnx.proto, by message.
_MODEL_GRAPH, _MODEL_FUNCTION = 7, 25
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_SPARSE_INITIALIZER = 1, 5, 11, 15
_NODE_INPUT, _NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE, _NODE_DOMAIN = 1, 2, 4, 5, 7
_NAME, _ATTRIBUTE_INT, _ATTRIBUTE_TENSOR = 1, 3, 5
_TENSOR_TYPE, _TENSOR_NAME, _TENSOR_EXTERNAL_DATA = 2, 8, 13
_INPUT_TENSOR_TYPE, _ELEMENT_TYPE, _SHAPE, _DIMENSION, _DIMENSION_SIZE = (2, 1), 1, 2, 1, 1
_FLOAT_TYPES = (1, 10, 11, 16)
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")

# Each element of the result comes from one element of each input, so these are safe for any shape.
_ELEMENTWISE = {
    *("Abs", "Add", "And", "Binarizer", "Cast", "CategoryMapper", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf"),
    *("Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN"),
    *("LabelEncoder", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow"),
    *("PRelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub"),
    *("Sum", "Tanh", "Where", "Xor"),
}
# The rest are safe only where the rows alone vary in number. These leave the axis of the rows where it was.
_KEEP_AXES = {
    *("AveragePool", "BatchNormalization", "Concat", "Conv", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "Imputer"),
    *("LayerNormalization", "LogSoftmax", "MatMul", "MaxPool", "Normalizer", "Scaler", "Softmax", "Split"),
}
_MOVE_AXES = {
    *("ArgMax", "ArgMin", "Constant", "Flatten", "Gather", "LinearClassifier", "LinearRegressor", "OneHotEncoder"),
    *("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Reshape", "Shape", "Slice", "Squeeze"),
    *("SVMClassifier", "SVMRegressor", "Transpose", "TreeEnsembleClassifier", "TreeEnsembleRegressor", "Unsqueeze"),
    "ZipMap",
}
# Their result has the datatype of their first input, or is a float if that is.
_KEEP_FLOATS = (_ELEMENTWISE | _KEEP_AXES | _MOVE_AXES) - {
    *("ArgMax", "ArgMin", "Cast", "CategoryMapper", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN"),
    *("LabelEncoder", "Less", "LessOrEqual", "LinearClassifier", "MaxPool", "Shape", "SVMClassifier"),
    "TreeEnsembleClassifier",
}
# The inputs after their first may come from a request. Any other operator has its weights or sizes there.
_COMBINE = _ELEMENTWISE | {"Concat", "Gather"}


class Unsafe(Exception):
    """Says what stands in the way of the proof."""


@dataclass(frozen=True)
class Value:
    """What is known of a tensor in the graph."""

    is_float: bool
    from_request: bool = False
    """Whether it depends on the values of a request."""
    sizes: Hashable = None
    """None if no request changes its size. Tensors with equal `sizes` vary along the same axes."""


def hosting(file: Path, config: Mapping[str, Any]) -> str:
    """The backend's answer to where a model may run."""
    return "shared" if objection(file, config) else "thread"


def objection(file: Path, config: Mapping[str, Any]) -> str:
    """Why the model cannot be shown to be safe in the server's process, or nothing."""
    if any(config.get("optimization", {}).get("execution_accelerators", {}).values()):
        return "it uses an accelerator"
    if config.get("model_operations", {}).get("op_library_filename"):
        return "it has a library of custom operators"
    if file.is_dir():
        file /= "model.onnx"
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            _check_model(data)
    except Unsafe as unsafe:
        return str(unsafe)
    except (OSError, LookupError, ValueError):
        return "it cannot be read as ONNX"
    return ""


def _check_model(data: Data) -> None:
    model = (0, len(data))
    if len(data) > _MOST_BYTES:
        raise Unsafe("it is large")
    if data[4:8] == b"ORTM":
        raise Unsafe("it is in the runtime's own format")
    if any(find(data, model, _MODEL_FUNCTION)):
        raise Unsafe("it defines functions")
    (graph,) = find(data, model, _MODEL_GRAPH)
    nodes = list(find(data, graph, _GRAPH_NODE))
    if len(nodes) > _MOST_NODES or sum(end - start for start, end in nodes) > _MOST_NODE_BYTES:
        raise Unsafe("it is large")
    if any(find(data, graph, _GRAPH_SPARSE_INITIALIZER)):
        raise Unsafe("it has sparse weights, which may be large")
    values = {"": Value(is_float=False)}
    for tensor in find(data, graph, _GRAPH_INITIALIZER):
        values[texts(data, tensor, _TENSOR_NAME)[0]] = _constant(data, tensor)
    # A request may override a weight that is also listed as an input.
    inputs = {texts(data, each, _NAME)[0]: _input(data, each) for each in find(data, graph, _GRAPH_INPUT)}
    only_rows_vary = not any(isinstance(value.sizes, str) for value in inputs.values())
    values |= inputs
    for node in nodes:
        result = _result(data, node, [values[name] for name in texts(data, node, _NODE_INPUT)], only_rows_vary)
        values |= dict.fromkeys(filter(None, texts(data, node, _NODE_OUTPUT)), result)


def _constant(data: Data, tensor: Span) -> Value:
    if any(find(data, tensor, _TENSOR_EXTERNAL_DATA)):
        raise Unsafe("its weights are in other files")
    return Value(sum(integers(data, tensor, _TENSOR_TYPE)) in _FLOAT_TYPES)


def _input(data: Data, entry: Span) -> Value:
    """Where only its rows vary, its `sizes` is its rank, since broadcasting lines up axes from the right."""
    (kind,) = find(data, entry, *_INPUT_TENSOR_TYPE)
    is_float = sum(integers(data, kind, _ELEMENT_TYPE)) in _FLOAT_TYPES
    fixed = [sum(integers(data, each, _DIMENSION_SIZE)) > 0 for each in find(data, kind, _SHAPE, _DIMENSION)]
    if not fixed or not all(fixed[1:]):  # The runtime takes any shape for a scalar too.
        return Value(is_float, True, texts(data, entry, _NAME)[0])
    return Value(is_float, True, None if fixed[0] else len(fixed))


def _result(data: Data, node: Span, given: list[Value], only_rows_vary: bool) -> Value:
    """What is known of a node's outputs. Raises `Unsafe`."""
    operator = "".join(texts(data, node, _NODE_OPERATOR))
    known = operator in _ELEMENTWISE or operator in _KEEP_AXES or operator in _MOVE_AXES
    if not known or "".join(texts(data, node, _NODE_DOMAIN)) not in _DOMAINS:
        raise Unsafe(f"its {operator} node is not known to be safe")
    attributes = {texts(data, each, _NAME)[0]: each for each in find(data, node, _NODE_ATTRIBUTE)}
    if operator == "Constant":
        tensors = [tensor for each in attributes.values() for tensor in find(data, each, _ATTRIBUTE_TENSOR)]
        if "sparse_value" in attributes:
            raise Unsafe("it has sparse weights, which may be large")
        return _constant(data, tensors[0]) if tensors else Value("value_float" in attributes)
    if not only_rows_vary and operator not in _ELEMENTWISE:
        raise Unsafe(f"a request's shapes say how much work its {operator} node does")
    if operator not in _COMBINE and any(value.from_request for value in given[1:]):
        raise Unsafe(f"a request gives the sizes or the weights of its {operator} node")
    # The smallest integer divided by -1 ends the process, and in some releases so does a division by zero.
    if operator in ("Div", "Mod") and not any(value.is_float for value in given):
        raise Unsafe(f"its {operator} node may divide integers")
    varying = {value.sizes for value in given} - {None}
    if len(varying) > 1 or (operator == "Gather" and given[0].sizes is not None and given[1].sizes is not None):
        raise Unsafe(f"its {operator} node may pair each row with every other")
    sizes = next(iter(varying), None)
    transposed = "transA" in attributes and any(integers(data, attributes["transA"], _ATTRIBUTE_INT))
    if operator == "Shape":
        return Value(is_float=False)
    if (operator in _MOVE_AXES or transposed) and sizes is not None:
        sizes = node
    if operator == "Cast":
        is_float = sum(integers(data, attributes["to"], _ATTRIBUTE_INT)) in _FLOAT_TYPES
    else:
        is_float = operator in _KEEP_FLOATS and given[1 if operator == "Where" else 0].is_float
    return Value(is_float, any(value.from_request for value in given), sizes)
