"""What a graph's operators say about joining requests."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# The size of their results depends on their inputs' values.
_SELECTORS = ("Where", "Unique", "NonMaxSuppression", "DynamicPartition")
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_LOOPS = {"While", "StatelessWhile"}
_REDUCTIONS = {"Any", "All", "Max", "Min", "Sum", "Mean"}
_QUANTISERS = {f"QuantizeAndDequantize{version}" for version in ("", "V2", "V3", "V4")}
# Made-up rows must leave no trace in a file or in the model.
_WRITERS = ("WriteFile", "Save", "Assign", "ResourceScatter", "LookupTableInsert", "LookupTableRemove", "QueueEnqueue")


def operators(graph: Any, outputs: Iterable[Any]) -> set[str]:
    """The types of the operators that these tensors need, those inside functions included.

    Left out are the branch of an assertion, a loop that only counts, and a quantiser whose range is given.
    """
    pending, nodes = [tensor.op for tensor in outputs], set()
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += [tensor.op for tensor in node.inputs] + node.control_inputs
    # A constant's definition would be a copy of its weights.
    definitions = [node.node_def for node in nodes if node.type != "Const"]
    called = [name for definition in definitions for name in _calls(definition)]
    library = {function.signature.name: function for function in graph.as_graph_def().library.function}
    unread = dict(library)
    while called:
        if (function := unread.pop(called.pop(), None)) is not None:
            definitions += function.node_def
            called += (name for definition in function.node_def for name in _calls(definition))
    return {definition.op for definition in definitions if not _is_harmless(definition, library)}


def _is_harmless(definition: Any, library: Mapping[str, Any]) -> bool:
    """Whether an operator that can decide for the whole batch does not do so here."""
    if definition.op in (*_BRANCHES, "Switch"):
        return "assert" in definition.name.lower()
    if definition.op in _LOOPS:
        condition = library[definition.attr["cond"].func.name]
        return _REDUCTIONS.isdisjoint(each.op for each in condition.node_def)
    return definition.op in _QUANTISERS and "range_given" in definition.attr and definition.attr["range_given"].b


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
    if quantisers := sorted(operators & _QUANTISERS):
        return f"its {quantisers[0]} operator scales the whole batch by one range"
    # A loop of the first version of TensorFlow is made of switches too.
    kinds = _BRANCHES if "LoopCond" in operators else _BRANCHES | {"Switch"}
    branches = [] if takes_text else sorted(operators & (kinds | _LOOPS))
    return f"its {branches[0]} operator decides once for the whole batch" if branches else ""


def hazard(operators: set[str]) -> str:
    writers = sorted(name for name in operators if name.startswith(_WRITERS))
    return f"its {writers[0]} operator would keep what it computes from them" if writers else ""
