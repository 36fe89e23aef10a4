"""What a graph's operators say about joining requests."""

from collections.abc import Iterable, Iterator
from typing import Any

# The size of their results depends on their inputs' values.
_SELECTORS = ("Where", "Unique", "NonMaxSuppression", "DynamicPartition")
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
# Made-up rows must leave no trace in a file or in the model.
_WRITERS = ("WriteFile", "Save", "Assign", "ResourceScatter", "LookupTableInsert", "LookupTableRemove", "QueueEnqueue")


def operators(graph: Any, outputs: Iterable[Any]) -> set[str]:
    """The types of the operators that these tensors need, those inside functions included.

    The branch that guards an assertion is left out, since it changes no answer.
    """
    pending, nodes = [tensor.op for tensor in outputs], set()
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += [tensor.op for tensor in node.inputs] + node.control_inputs
    found = {node.type for node in nodes if not _guards_assertion(node.type, node.name)}
    # A constant's definition would be a copy of its weights.
    called = [name for node in nodes if node.type != "Const" for name in _calls(node.node_def)]
    if not called:
        return found
    library = {function.signature.name: function for function in graph.as_graph_def().library.function}
    while called:
        if (function := library.pop(called.pop(), None)) is not None:
            for definition in function.node_def:
                if not _guards_assertion(definition.op, definition.name):
                    found.add(definition.op)
                called += _calls(definition)
    return found


def _guards_assertion(operator: str, name: str) -> bool:
    return operator in (*_BRANCHES, "Switch") and "assert" in name.lower()


def _calls(definition: Any) -> Iterator[str]:
    """What may be the name of a function that a node calls."""
    yield definition.op
    for attribute in definition.attr.values():
        yield from (function.name for function in (attribute.func, *attribute.list.func) if function.name)


def objection(operators: set[str], takes_text: bool) -> str:
    # Tokenisers select as a matter of course, and then pad each row again.
    selectors = [] if takes_text else sorted(name for name in operators if name.startswith(_SELECTORS))
    return f"its {selectors[0]} operator gives results whose size depends on values" if selectors else ""


def doubt(operators: set[str], takes_text: bool) -> str:
    # A loop of the first version of TensorFlow is made of switches too.
    kinds = _BRANCHES if "LoopCond" in operators else _BRANCHES | {"Switch"}
    branches = [] if takes_text else sorted(operators & kinds)
    return f"its {branches[0]} operator takes one branch for the whole batch" if branches else ""


def hazard(operators: set[str]) -> str:
    writers = sorted(name for name in operators if name.startswith(_WRITERS))
    return f"its {writers[0]} operator would keep what it computes from them" if writers else ""
