"""What a graph says about joining requests. It follows the values of the inputs through the nodes."""

import enum
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from despina_onnxruntime.graph import Graph, Node
from despina_onnxruntime.runtime import ort


class Trait(enum.Flag):
    """How a tensor depends on a request."""

    NONE = 0
    VALUES = enum.auto()
    """It is computed from the inputs' values, rather than from their shapes or from weights."""
    INTEGER = enum.auto()
    """It also is an integer."""
    SELECTED = enum.auto()
    """The inputs' values choose its size."""


_SELECTORS = {"Compress", "NonZero", "NonMaxSuppression", "Unique"}
# Their output has the shape of their first input, however many elements were selected.
_SCATTERS = {"Scatter", "ScatterElements", "ScatterND"}
# The inputs that say how much to allocate, or how long to run.
_SIZES = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0, 1),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}
_KEEP_INTEGERS = {
    *("Abs", "Add", "Clip", "Concat", "CumSum", "Div", "Expand", "Flatten", "Identity", "Max", "Min", "Mod", "Mul"),
    *("Neg", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Slice", "Split", "Squeeze", "Sub"),
    *("Tile", "Transpose", "Unsqueeze"),
}
_INTEGER_TYPES = (2, 3, 4, 5, 6, 7, 12, 13)  # In onnx.proto.
_PROBE_SECONDS = 10


class Flow:
    """Sets `objection`, `doubt` and `hazard`, as in `RowHints`."""

    def __init__(self, graph: Graph, input_types: Mapping[str, str], outputs: Collection[str]) -> None:
        """`input_types` has the config's `data_type` of each input that clients send."""
        self.objection = self.doubt = self.hazard = ""
        self._functions = graph.functions
        self._selector = ""
        traits = {
            name: Trait.VALUES | Trait.INTEGER if "INT" in kind else Trait.VALUES for name, kind in input_types.items()
        }
        for name, trait in zip(graph.outputs, self._follow(graph, traits), strict=True):
            if name in outputs and Trait.SELECTED in trait:
                self.objection = f"the size of output '{name}' depends on the inputs' values, through {self._selector}"

    def _follow(self, graph: Graph, traits: dict[str, Trait]) -> list[Trait]:
        """The traits of the graph's outputs. The format keeps nodes in the order in which they can run."""
        for node in graph.nodes:
            given = [traits.get(name, Trait.NONE) for name in node.inputs]
            self._inspect(node, given)
            if function := self._functions.get(node.operator):
                results = self._follow(function, dict(zip(function.inputs, given, strict=False)))
                traits.update(zip(node.outputs, results, strict=False))
                continue
            result = self._result(node, given)
            for subgraph in node.subgraphs:
                # A loop's first two inputs only count its turns.
                carried = subgraph.inputs[2:] if node.operator == "Loop" else subgraph.inputs
                result |= _union(self._follow(subgraph, traits | dict.fromkeys(carried, result)))
            traits.update(dict.fromkeys(filter(None, node.outputs), result))
        return [traits.get(name, Trait.NONE) for name in graph.outputs]

    def _inspect(self, node: Node, given: list[Trait]) -> None:
        operator = node.operator
        if any(Trait.VALUES in given[place] for place in _SIZES.get(operator, ()) if place < len(given)):
            self.hazard = f"their values say how much work a {operator} node does"
        elif operator in ("Div", "Mod") and Trait.INTEGER in given[1]:
            # Older releases of the runtime end the process on a zero.
            self.hazard = f"a {operator} node divides by them"
        if operator.startswith("DynamicQuantize") and Trait.VALUES in given[0]:
            self.doubt = f"its {operator} node scales the whole batch by one range"
        if operator in ("If", "Loop") and Trait.VALUES in _union(given[:2]):
            self.objection = f"the inputs' values steer its {operator} node, once for the whole batch"

    def _result(self, node: Node, given: list[Trait]) -> Trait:
        operator, union = node.operator, _union(given)
        if operator in ("Shape", "Size"):
            return union & Trait.SELECTED
        if Trait.VALUES not in union:
            return union
        if operator in _SELECTORS and (operator != "Compress" or Trait.VALUES in given[1]):
            self._selector = operator
            return Trait.VALUES | Trait.SELECTED
        if operator in _SCATTERS:
            return Trait.VALUES | given[0]
        if operator.startswith("Gather"):
            integer = Trait.INTEGER in given[0]
        elif operator == "Where":
            integer = Trait.INTEGER in _union(given[1:])
        else:
            converts = operator in ("ArgMax", "ArgMin") or node.cast_to in _INTEGER_TYPES
            integer = converts or (operator in _KEEP_INTEGERS and Trait.INTEGER in union)
        return union | Trait.INTEGER if integer else union & ~Trait.INTEGER


def _union(traits: list[Trait]) -> Trait:
    union = Trait.NONE
    for trait in traits:
        union |= trait
    return union


@contextmanager
def time_limited() -> Iterator[Any]:
    """Run options that end a run which takes too long, as a loop on made-up values may."""
    options = ort.RunOptions()
    options.log_severity_level = 4  # Only what is fatal.
    timer = threading.Timer(_PROBE_SECONDS, setattr, (options, "terminate", True))
    timer.start()
    try:
        yield options
    finally:
        timer.cancel()
