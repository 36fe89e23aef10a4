"""What a TorchScript graph says about joining requests. It follows the values of the inputs through the nodes."""

from collections.abc import Iterator
from typing import Any

import torch

# Their results say nothing of a tensor's values.
_SHAPE_READERS = ("aten::size", "aten::dim", "aten::numel", "aten::len")
# These turn a tensor's values into plain ones, which can steer the program.
_EXTRACTORS = (
    *("aten::Bool", "aten::Int", "aten::Float", "aten::item", "aten::IntImplicit", "aten::FloatImplicit"),
    *("aten::ScalarImplicit", "aten::is_nonzero", "aten::equal", "aten::allclose", "prim::tolist"),
)
_QUANTISED_CELLS = ("aten::quantized_lstm", "aten::quantized_gru")


class Flow:
    """Sets `doubt`, as in `RowHints`."""

    def __init__(self, module: Any) -> None:
        graph = module.inlined_graph
        # This copy loses the branches that never run, such as those for a mask that is not given.
        torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
        self.doubt = ""
        self._computed = _numbers(list(graph.inputs())[1:])
        """What is computed from the inputs' values."""
        self._extracted: set[int] = set()
        """The plain numbers and booleans that have been taken out of those."""
        self._follow(graph)

    def _follow(self, block: Any) -> None:
        for node in block.nodes():
            kind, given = node.kind(), _numbers(node.inputs())
            if kind in _QUANTISED_CELLS or (kind.startswith("quantized::") and kind.endswith("_dynamic")):
                self.doubt = f"its {kind} operator scales the whole batch by one range"
            if kind in ("prim::If", "prim::Loop"):
                given |= self._follow_blocks(node, given)
            if kind not in _SHAPE_READERS and not self._computed.isdisjoint(given):
                self._computed |= _numbers(node.outputs())
                if _is_in_place(node):
                    self._computed.add(next(node.inputs()).unique())
                if kind in _EXTRACTORS or not self._extracted.isdisjoint(given):
                    plain = (value for value in node.outputs() if not isinstance(value.type(), torch.TensorType))
                    self._extracted |= _numbers(plain)

    def _follow_blocks(self, node: Any, given: set[int]) -> set[int]:
        """Returns what the blocks give."""
        results: set[int] = set()
        conditions = list(node.inputs())[:2]
        for block in node.blocks():
            if not self._computed.isdisjoint(given):
                self._computed |= _numbers(block.inputs())
            self._follow(block)
            results |= _numbers(block.outputs())
            if node.kind() == "prim::Loop":
                conditions.append(next(block.outputs()))
        # An assertion raises, and neither gives nor changes anything.
        inner = list(_inner_nodes(node))
        raises = any(each.kind() == "prim::RaiseException" for each in inner)
        asserts = raises and not node.outputsSize() and not any(map(_is_in_place, inner))
        if not asserts and not self._extracted.isdisjoint(_numbers(conditions)):
            self.doubt = "the inputs' values steer a branch or a loop, once for the whole batch"
        return results


def _inner_nodes(node: Any) -> Iterator[Any]:
    for block in node.blocks():
        for inner in block.nodes():
            yield inner
            yield from _inner_nodes(inner)


def _is_in_place(node: Any) -> bool:
    """PyTorch ends such a name in one underscore, as in `div_`."""
    kind: str = node.kind()
    return kind.startswith("aten::") and kind.endswith("_") and not kind.endswith("__")


def _numbers(values: Any) -> set[int]:
    return {value.unique() for value in values}
