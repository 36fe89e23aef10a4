"""Which of a graph's tensors are served, and under what names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from despina.backend import ConfigError, Context, TensorSpec, complete_config, suggest
from despina_tensorflow.options import SIGNATURE
from despina_tensorflow.runtime import tf

_DATATYPES = {
    "bool": "BOOL",
    "string": "BYTES",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Port:
    tensor: Any
    """None for a sparse or ragged one, which is several."""
    dtype: Any
    shape: Any

    @property
    def datatype(self) -> str | None:
        return None if self.tensor is None else _DATATYPES.get(self.dtype.base_dtype.name)


Ports = dict[str, Port]


def of_signature(context: Context, graph: Any, signatures: Mapping[str, Any]) -> tuple[Ports, Ports]:
    """A SavedModel's inputs and outputs."""
    keys = sorted(key for key in signatures if not key.startswith("__saved_model"))
    key = context.parameter(SIGNATURE, "") or (keys[0] if len(keys) == 1 else "serving_default")
    if key not in keys:
        advice = f"set parameter '{SIGNATURE}' to one of {', '.join(keys)}" if keys else "save it with `signatures`"
        raise ConfigError(f"the SavedModel has no signature '{key}'; {advice}", f"parameters[{SIGNATURE}]")

    def ports(infos: Mapping[str, Any]) -> Ports:
        return {
            name: Port(
                graph.get_tensor_by_name(info.name) if info.name else None,
                tf.as_dtype(info.dtype) if info.name else None,
                tf.TensorShape(info.tensor_shape),
            )
            for name, info in sorted(infos.items())
        }

    return ports(signatures[key].inputs), ports(signatures[key].outputs)


def of_graph(context: Context, graph: Any) -> tuple[Ports, Ports]:
    """A GraphDef declares neither, so the config may name any tensor. Otherwise they are the graph's loose ends."""
    nodes = graph.get_operations()
    outputs = _named(graph, _configured(context.config, "output"))
    if not context.config["output"]:
        # A node with several results, such as a batch normalisation, leaves unused ones all through a graph.
        waited_for = {other for node in nodes for other in node.control_inputs}
        ends = [node for node in nodes if node.inputs and not any(tensor.consumers() for tensor in node.outputs)]
        ends = [node for node in ends if node not in waited_for and not node.op_def.is_stateful]
        outputs |= _by_short_name(tensor for node in ends for tensor in node.outputs)
    inputs = _named(graph, _configured(context.config, "input"))
    needed = _placeholders(outputs.values(), inputs.values())
    return inputs | _by_short_name(node.outputs[0] for node in nodes if node in needed), outputs


def describe(context: Context, inputs: Ports, outputs: Ports) -> dict[str, Any]:
    listed = _configured(context.config, "output")
    served = {name: port for name, port in outputs.items() if name in listed or not context.config["output"]}
    for name, port in list(served.items()):
        if port.datatype is None and name not in listed and any(other.datatype for other in served.values()):
            context.logger.warning("an output is left out: %s", _unservable("output", name, served.pop(name)))
    for side, ports in (("input", inputs), ("output", served)):
        for name, port in ports.items():
            if port.datatype is None:
                raise ConfigError(_unservable(side, name, port), _configured(context.config, side).get(name, side))
    # Where the config misspells an output, the others are what it may have meant.
    choices = served if listed.keys() <= served.keys() else outputs
    config = complete_config(context, _specs(inputs), _specs(choices))
    for side in ("input", "output"):
        for index, entry in enumerate(config[side]):
            if context.auto_complete and not entry["dims"]:
                message = f"the model does not give the rank of {side} '{entry['name']}', so the config needs its dims"
                raise ConfigError(message, f"{side}[{index}].dims")
    return config


def declared_shapes(ports: Ports) -> dict[str, tuple[int, ...]]:
    """Those of unknown rank are left out."""
    return {
        name: tuple(-1 if size is None else size for size in port.shape)
        for name, port in ports.items()
        if port.shape.rank is not None
    }


def _specs(ports: Ports) -> list[TensorSpec]:
    shapes = declared_shapes(ports)
    return [
        TensorSpec(
            name,
            port.datatype,
            shapes.get(name),
            optional=port.tensor is not None and port.tensor.op.type == "PlaceholderWithDefault",
        )
        for name, port in ports.items()
    ]


def _unservable(side: str, name: str, port: Port) -> str:
    kind = "sparse or ragged" if port.tensor is None else f"of type {port.dtype.name}"
    return f"{side} '{name}' is {kind}, which the inference protocol cannot carry"


def _configured(config: Mapping[str, Any], side: str) -> dict[str, str]:
    """The names that the model is given or asked for, the server's own included, each with the field that holds it."""
    sequence = config.get("sequence_batching", {})
    names = {state[f"{side}_name"]: "sequence_batching.state" for state in sequence.get("state", ())}
    if side == "input":
        names |= {control["name"]: "sequence_batching.control_input" for control in sequence.get("control_input", ())}
        names |= {name: "batch_input" for rule in config.get("batch_input", ()) for name in rule["target_name"]}
    return names | {entry["name"]: f"{side}[{index}].name" for index, entry in enumerate(config[side])}


def _named(graph: Any, fields: Mapping[str, str]) -> Ports:
    ports = {}
    for name, field in fields.items():
        try:
            tensor = graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
        except (KeyError, ValueError):
            hint = suggest(name, (node.name for node in graph.get_operations()))
            raise ConfigError(f"the graph has no tensor '{name}'{hint}", field) from None
        ports[name] = Port(tensor, tensor.dtype, tensor.shape)
    return ports


def _by_short_name(tensors: Iterable[Any]) -> Ports:
    return {tensor.name.removesuffix(":0"): Port(tensor, tensor.dtype, tensor.shape) for tensor in tensors}


def _placeholders(wanted: Iterable[Port], given: Iterable[Port]) -> set[Any]:
    """Those that must also be fed, to compute these tensors from those."""
    fed = {port.tensor.name for port in given}
    pending, seen = [port.tensor.op for port in wanted if port.tensor.name not in fed], set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [tensor.op for tensor in node.inputs if tensor.name not in fed] + node.control_inputs
    return {node for node in seen if node.type in ("Placeholder", "PlaceholderV2") and f"{node.name}:0" not in fed}
