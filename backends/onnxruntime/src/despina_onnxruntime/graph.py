"""The nodes of a model file: their operators, their wiring, and the few attributes that the backend acts on."""

import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from despina_onnxruntime.wire import Data, Span, find, integers, texts

# Field numbers in onnx.proto, by message.
_MODEL_GRAPH, _MODEL_FUNCTION = 7, 25
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_FUNCTION_INPUT, _FUNCTION_OUTPUT, _FUNCTION_NODE = 4, 5, 7
_NODE_INPUT, _NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE = 1, 2, 4, 5
_NAME = 1
_ATTRIBUTE_INT, _ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH, _ATTRIBUTE_INTS, _ATTRIBUTE_STRINGS = 3, 5, 6, 8, 9
_TENSOR_TYPE, _TENSOR_INTS, _TENSOR_NAME, _TENSOR_RAW = 2, 5, 8, 9
_BOOL = 9

_SUBGRAPHS = ("body", "then_branch", "else_branch")
# Their second output has a score for each class. An SVMClassifier's may have one for each pair of classes.
_CLASSIFIERS = ("LinearClassifier", "TreeEnsembleClassifier")
_KEEP_CLASSES = ("Cast", "Identity", "Normalizer", "Sigmoid", "Softmax")


@dataclass
class Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    subgraphs: list["Graph"] = field(default_factory=list)
    labels: list[int] | list[str] = field(default_factory=list)
    """The classes of a classifier or a ZipMap, in the order of their scores."""
    cast_to: int = 0
    training: bool = False
    """Whether it is a dropout or a batch normalisation that behaves as in training."""


@dataclass(frozen=True)
class Graph:
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    functions: Mapping[str, "Graph"] = field(default_factory=dict)
    """The model's own operators, by name. Only the main graph has them."""

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()
        for function in self.functions.values():
            yield from function.all_nodes()

    def classes(self, name: str) -> list[int] | list[str]:
        """The classes that a tensor or a map has the scores of, if the graph says."""
        for node in reversed(self.nodes):
            if node.operator == "ZipMap" and name in (*node.inputs, *node.outputs):
                return node.labels
            if node.operator in _CLASSIFIERS and name in node.outputs[1:]:
                return node.labels
            if node.operator in _KEEP_CLASSES and name in node.outputs:
                name = node.inputs[0]
        return []


def read_graph(file: Path) -> Graph | None:
    """None for the runtime's own format, which is not protobuf. The runtime must have accepted the file."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[4:8] == b"ORTM":
            return None
        model = (0, len(data))
        functions = {
            texts(data, span, _NAME)[0]: Graph(
                texts(data, span, _FUNCTION_INPUT),
                texts(data, span, _FUNCTION_OUTPUT),
                _nodes(data, find(data, span, _FUNCTION_NODE), set()),
            )
            for span in find(data, model, _MODEL_FUNCTION)
        }
        main = _graph(data, next(find(data, model, _MODEL_GRAPH)))
        return Graph(main.inputs, main.outputs, main.nodes, functions)


def _graph(data: Data, span: Span) -> Graph:
    true = {
        name
        for tensor in find(data, span, _GRAPH_INITIALIZER)
        if _is_true(data, tensor)
        for name in texts(data, tensor, _TENSOR_NAME)
    }
    nodes = _nodes(data, find(data, span, _GRAPH_NODE), true)
    return Graph(texts(data, span, _GRAPH_INPUT, _NAME), texts(data, span, _GRAPH_OUTPUT, _NAME), nodes)


def _nodes(data: Data, spans: Iterator[Span], true: set[str]) -> list[Node]:
    """`true` has the constants that are the boolean true, and gains those that nodes define."""
    nodes = []
    for span in spans:
        operator = "".join(texts(data, span, _NODE_OPERATOR))
        node = Node(operator, texts(data, span, _NODE_INPUT), texts(data, span, _NODE_OUTPUT))
        for attribute in find(data, span, _NODE_ATTRIBUTE):
            # The name comes first. What follows it may be a whole forest.
            name = data[slice(*next(find(data, attribute, _NAME)))].decode(errors="replace")
            if name in _SUBGRAPHS:
                node.subgraphs += [_graph(data, each) for each in find(data, attribute, _ATTRIBUTE_GRAPH)]
            elif name.startswith("classlabels_") and not node.labels:
                node.labels = integers(data, attribute, _ATTRIBUTE_INTS) or texts(data, attribute, _ATTRIBUTE_STRINGS)
            elif name == "to" and operator == "Cast":
                node.cast_to = sum(integers(data, attribute, _ATTRIBUTE_INT))
            elif name == "training_mode":
                node.training = any(integers(data, attribute, _ATTRIBUTE_INT))
            elif operator == "Constant" and any(_is_true(data, t) for t in find(data, attribute, _ATTRIBUTE_TENSOR)):
                true.update(node.outputs)
        if operator == "Dropout" and not true.isdisjoint(node.inputs[2:]):
            node.training = True
        nodes.append(node)
    return nodes


def _is_true(data: Data, tensor: Span) -> bool:
    if integers(data, tensor, _TENSOR_TYPE) != [_BOOL]:
        return False
    values = [*find(data, tensor, _TENSOR_INTS), *find(data, tensor, _TENSOR_RAW)]
    return len(values) == 1 and values[0][1] - values[0][0] == 1 and data[values[0][0]] == 1
