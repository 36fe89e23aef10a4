"""Completes and checks a config against a session's inputs and outputs."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import ConfigError, Context, TensorSpec, complete_config
from despina_onnxruntime.scanning import declared_scalars
from despina_onnxruntime.session import Session

Shape = tuple[int, ...]

_DATATYPES = {
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "float16": "FP16",
    "float": "FP32",
    "double": "FP64",
    "bfloat16": "BF16",
    "string": "BYTES",
}


def datatype(node: Any) -> str | None:
    """The protocol's name for the type of a graph input or output, if it has one."""
    tensor = re.fullmatch(r"(?:optional\()?tensor\((\w+)\)\)?", node.type)
    return _DATATYPES.get(tensor[1]) if tensor else None


def input_nodes(session: Session) -> list[Any]:
    return [*session.runtime.get_inputs(), *session.runtime.get_overridable_initializers()]


def zip_maps(session: Session) -> dict[str, list[int] | list[str]]:
    """The outputs that are a map from class to score for each row, with their classes. They are served as scores."""
    maps = {node.name for node in session.runtime.get_outputs() if node.type.startswith("seq(map(")}
    return {name: classes for name, classes in output_classes(session).items() if name in maps}


def output_classes(session: Session) -> dict[str, list[int] | list[str]]:
    graph = session.graph
    if graph is None:
        return {}
    return {name: classes for name in graph.outputs if (classes := graph.classes(name))}


def declared_shapes(session: Session, nodes: Sequence[Any]) -> dict[str, Shape]:
    """Those of unknown rank are left out."""
    scalars = set() if all(node.shape for node in nodes) else declared_scalars(session.file)
    return {
        node.name: tuple(size if isinstance(size, int) else -1 for size in node.shape)
        for node in nodes
        if node.shape or node.name in scalars
    }


def describe(context: Context, session: Session) -> dict[str, Any]:
    inputs, outputs = input_nodes(session), session.runtime.get_outputs()
    needed = {node.name for node in session.runtime.get_inputs() if not node.type.startswith("optional")}
    maps = zip_maps(session)
    unservable = [node for node in outputs if datatype(node) is None and node.name not in maps]
    _check_types(context, "input", inputs, needed)
    _check_types(context, "output", unservable, set())
    if not context.config["output"]:
        if len(unservable) == len(outputs):
            raise ConfigError(_unservable("output", outputs[0]), "output")
        for node in unservable:
            context.logger.warning("an output is left out: %s", _unservable("output", node))
    taken, given = declared_shapes(session, inputs), declared_shapes(session, outputs)
    if understated := _understated(context, session, [taken.get(name) for name in needed], given):
        given |= {name: (-1, *given[name][1:]) for name in understated}
        # As on Triton, such a model has no batch dimension unless its config gives it one.
        context = dataclasses.replace(context, settings={**context.settings, "default-max-batch-size": "0"})
    for entry in context.config["output"]:
        # Tools write a scalar where they mean that the shape is unknown.
        if given.get(entry["name"]) == () and entry["dims"] not in ([], [1]) and "reshape" not in entry:
            del given[entry["name"]]
    input_specs = [
        TensorSpec(node.name, datatype(node), taken.get(node.name), optional=node.name not in needed)
        for node in inputs
        if datatype(node)
    ]
    output_specs = [
        TensorSpec(node.name, "FP32", (-1, len(maps[node.name])))
        if node.name in maps
        else TensorSpec(node.name, datatype(node), given.get(node.name))
        for node in outputs
        if datatype(node) or node.name in maps
    ]
    config = complete_config(context, input_specs, output_specs)
    _check_served(context, config, bool(maps))
    return config


def _understated(
    context: Context, session: Session, taken: Sequence[Shape | None], given: Mapping[str, Shape]
) -> list[str]:
    """The outputs that are declared with one row, but have one for each row of the inputs. The runtime allows that."""
    if not taken or not all(shape and shape[0] == -1 for shape in taken):
        return []
    # Converters of classical models declare their labels so. For any other model, the config has to say it.
    operators = {node.operator for node in session.graph.nodes} if session.graph else set()
    classical = any(operator.endswith(("Classifier", "Regressor")) for operator in operators)
    batched = context.config["max_batch_size"] > 0
    stated = {entry["name"] for entry in context.config["output"] if entry["dims"]}
    return [
        name for name, shape in given.items() if shape[:1] == (1,) and (batched or (classical and name not in stated))
    ]


def _check_types(context: Context, side: str, nodes: Sequence[Any], needed: set[str]) -> None:
    listed = {entry["name"]: f"{side}[{index}].name" for index, entry in enumerate(context.config[side])}
    for node in nodes:
        if datatype(node) is None and (node.name in listed or node.name in needed):
            raise ConfigError(_unservable(side, node), listed.get(node.name, side))


def _unservable(side: str, node: Any) -> str:
    message = f"{side} '{node.name}' has type {node.type}, which the inference protocol cannot carry"
    if node.type.startswith("seq(map("):
        message += "; to get a tensor of probabilities, convert the model with options={'zipmap': False}"
    return message


def _check_served(context: Context, config: dict[str, Any], has_maps: bool) -> None:
    for side in ("input", "output"):
        for index, entry in enumerate(config[side]):
            if context.auto_complete and not entry["dims"]:
                message = (
                    f"the model file does not give the rank of {side} '{entry['name']}', so the config needs its dims"
                )
                raise ConfigError(message, f"{side}[{index}].dims")
    # The runtime returns BF16 only through I/O binding, which takes no strings and gives no maps.
    text = any(entry["data_type"] == "TYPE_STRING" for entry in config["input"])
    if text or has_maps:
        for index, entry in enumerate(config["output"]):
            if entry["data_type"] == "TYPE_BF16":
                kind = "string inputs" if text else "a ZipMap"
                message = f"ONNX Runtime cannot return BF16 output '{entry['name']}' from a model with {kind}"
                raise ConfigError(f"{message}; cast it to FP32 in the graph", f"output[{index}].data_type")
