"""Rearranges an ONNX graph, with its functions and subgraphs, before and after ONNX Runtime's FP16 converter."""

import collections
from collections.abc import Iterator
from typing import Any


def subgraphs(node: Any) -> list[Any]:
    """The branches of an If, or the body of a Loop or a Scan."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs(node):
            yield from all_nodes(subgraph)


def make_names_unique(graph: Any, renamed: dict[str, str], numbers: Iterator[int]) -> None:
    """The converter goes by names. Yet those of nodes may be missing or repeated, and subgraphs may share any."""
    for value in (*graph.input, *graph.initializer, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        node.name = f"{node.name or node.op_type}#{next(numbers)}"
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        for subgraph in subgraphs(node):
            own = [value.name for value in (*subgraph.input, *subgraph.initializer)]
            own += [name for inner in subgraph.node for name in inner.output if name]
            make_names_unique(subgraph, renamed | {name: f"{name}#{next(numbers)}" for name in own}, numbers)


def place_after_their_inputs(graph: Any, casts: list[Any]) -> None:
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
            for subgraph in subgraphs(node):
                place(subgraph)
        del graph.node[:]
        graph.node.extend(nodes)

    place(graph)
    if readers:
        raise ValueError(f"nothing makes the value '{min(readers)}'")


def inline_functions(model: Any) -> Any:
    """The converter does not look inside functions. ONNX's inliner forgets their defaults and their opsets."""
    import onnx.inliner

    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    for node in [node for graph in (model.graph, *model.functions) for node in all_nodes(graph)]:
        if (function := functions.get((node.domain, node.op_type, node.overload))) is not None:
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(default for default in function.attribute_proto if default.name not in given)
    for opset in [opset for function in model.functions for opset in function.opset_import]:
        if all(opset.domain != each.domain for each in model.opset_import):
            model.opset_import.append(opset)
    return onnx.inliner.inline_local_functions(model)
