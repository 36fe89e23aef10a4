"""Finds what a network does only in training, where saving it has fixed that mode so that `.eval()` cannot undo it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

ALLOW = "ALLOW_TRAINING_MODE"

_COMPILED = re.compile(r"(?:_fused_\w*?|aten\.)_?(native_dropout|native_batch_norm_legit_functional|bernoulli)")


def in_script(module: Any) -> str:
    """An operator of a TorchScript module that trains whatever the module's mode, as a traced one does."""
    graph = module.forward.inlined_graph
    for node in _always_run(graph):
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            values = [_constant(value) for value in node.inputs()]
            if _trains(name := node.kind().removeprefix("aten::"), dict(zip(names, values, strict=False))):
                return str(name)
    return ""


def in_export(program: Any) -> str:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            schema = getattr(node.target, "_schema", None)
            if schema is not None and schema.name.startswith("aten::"):
                given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
                if _trains(name := schema.name.removeprefix("aten::"), given | node.kwargs):
                    return str(name)
    return ""


def in_compiled(source: str) -> str:
    """AOTInductor names its kernels after the operators that they came from."""
    found = _COMPILED.search(source)
    return found[1] if found else ""


def _trains(operator: str, arguments: Mapping[str, Any]) -> bool:
    """An argument that is not a constant is any object but a number or None."""
    training = any(arguments.get(name) is True for name in ("train", "training", "use_input_stats"))
    rates = [arguments[name] for name in ("p", "dropout", "dropout_p") if name in arguments]
    drops = any(isinstance(rate, float) and rate > 0 for rate in rates)
    if operator.startswith("bernoulli"):  # Stochastic depth, and dropout once it is decomposed.
        return True
    if "batch_norm" in operator or "instance_norm" in operator:
        # One that keeps no statistics uses those of its input in either mode.
        return training and arguments.get("running_mean") is not None
    if "scaled_dot_product" in operator:
        return drops
    return training and (drops or operator.startswith("rrelu"))


def _always_run(block: Any) -> Iterator[Any]:
    """A scripted module asks for its mode as it runs, so a branch counts only if a constant chooses it."""
    for node in block.nodes():
        yield node
        inner = list(node.blocks())
        if node.kind() == "prim::If":
            condition = _constant(node.input())
            inner = [inner[0 if condition else 1]] if isinstance(condition, bool) else []
        for each in inner:
            yield from _always_run(each)


def _constant(value: Any) -> Any:
    if value.node().kind() == "prim::Constant" or value.type().kind() == "NoneType":
        return value.toIValue()
    return value
