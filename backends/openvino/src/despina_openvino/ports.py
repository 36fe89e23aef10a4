"""Names, datatypes and shapes of a model's inputs and outputs."""

from collections.abc import Collection, Mapping
from typing import Any

from despina.backend import ConfigError, TensorSpec

_DATATYPES = {
    "boolean": "BOOL",
    "string": "BYTES",
    "bf16": "BF16",
    **{f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


def batched_inputs(config: Mapping[str, Any]) -> dict[str, list[int] | None]:
    """The inputs that arrive with one row for each of the batch's, and their other dimensions where stated."""
    sequence = config.get("sequence_batching", {})
    shapes: dict[str, list[int] | None] = {control["name"]: [1] for control in sequence.get("control_input", ())}
    shapes.update((state["input_name"], state["dims"]) for state in sequence.get("state", ()))
    for entry in config["input"]:
        if not entry.get("allow_ragged_batch"):
            shapes[entry["name"]] = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"] or None
    return shapes


def unbatched_inputs(config: Mapping[str, Any]) -> set[str]:
    ragged = {entry["name"] for entry in config["input"] if entry.get("allow_ragged_batch")}
    return ragged | {name for rule in config.get("batch_input", ()) for name in rule["target_name"]}


def input_names(model: Any, config: Mapping[str, Any]) -> dict[str, int]:
    """A tensor may have several names. Each input goes by the one that the config uses, if any."""
    listed = {*batched_inputs(config), *unbatched_inputs(config)}
    return {
        _names(port, port.get_node().get_friendly_name(), listed, ())[0]: index
        for index, port in enumerate(model.inputs)
    }


def output_names(model: Any, config: Mapping[str, Any], inputs: Collection[str]) -> dict[str, int]:
    states = config.get("sequence_batching", {}).get("state", ())
    listed = {entry["name"] for entry in config["output"]} | {state["output_name"] for state in states}
    names: dict[str, int] = {}
    for index, port in enumerate(model.outputs):
        for name in _names(port, f"output_{index}", listed, {*inputs, *names}):
            names.setdefault(name, index)
    return names


def _names(port: Any, fallback: str, listed: Collection[str], taken: Collection[str]) -> list[str]:
    names = sorted(port.get_names()) or [fallback]
    if chosen := [name for name in names if name in listed]:
        return chosen
    # The ONNX reader names a result after the graph's output, and TensorFlow's inner names look like `Identity:0`.
    own = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
    return [min(names, key=lambda name: (name in taken, ":" in name or name.isdecimal(), name != own))]


def spec(side: str, name: str, port: Any, any_rows: bool) -> TensorSpec:
    kind = port.get_element_type().get_type_name()
    if kind not in _DATATYPES and kind != "dynamic":
        raise ConfigError(f"{side} '{name}' has type {kind}, which the inference protocol cannot carry", side)
    shape = sizes(port)
    return TensorSpec(name, _DATATYPES.get(kind), (-1, *shape[1:]) if shape and any_rows else shape)


def sizes(port: Any) -> tuple[int, ...] | None:
    shape = port.get_partial_shape()
    return None if shape.rank.is_dynamic else tuple(size.get_length() if size.is_static else -1 for size in shape)
