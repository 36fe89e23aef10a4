"""Reads and compiles a model once for all of its instances."""

from pathlib import Path
from typing import Any

from despina.backend import ConfigError, Context, InvalidArgument, RowHints, complete_config
from despina_openvino import ports, rows
from despina_openvino.bodies import all_layers, empty_unrun_loops
from despina_openvino.compiled import Compiled
from despina_openvino.indices import IndexGuard
from despina_openvino.integers import IntegerGuard
from despina_openvino.options import choose_device, new_core
from despina_openvino.runtime import plain
from despina_openvino.shaping import fit
from despina_openvino.wide_constants import refuse_wide_constants


class Network:
    """Holds the weights. Each instance runs it through a request of its own."""

    def __init__(self, context: Context) -> None:
        core = new_core(context)
        device, properties = choose_device(context, core)
        model = _read(core, context.file)
        self.inputs = ports.input_names(model, context.config)
        self.outputs = ports.output_names(model, context.config, self.inputs)
        self.stateful = bool(model.get_variables())
        model, self.rows = fit(context, model, self.inputs)
        self._model = model
        padded = self.rows > 0
        inputs = [ports.spec("input", name, model.inputs[index], padded) for name, index in self.inputs.items()]
        outputs = [ports.spec("output", name, model.outputs[index], padded) for name, index in self.outputs.items()]
        self.config = complete_config(context, inputs, outputs, batch_limit=_batch_limit(context, model))
        if self.stateful:
            _check_state(self.config)
        if "INFERENCE_PRECISION_HINT" not in properties:
            _refuse_fp64(model)
        refuse_wide_constants(model)
        _bypass_text_identities(model)
        self.types = [port.get_element_type() for port in model.inputs]
        self.integers = IntegerGuard(model, self.inputs)
        self.indices = IndexGuard(model)
        empty_unrun_loops(model)
        try:
            batched = self.config["max_batch_size"] > 0
            self.compiled = Compiled(model, lambda one: core.compile_model(one, device, properties), batched)
        except RuntimeError as error:
            raise InvalidArgument(f"OpenVINO cannot compile {context.file} for {device}: {plain(error)}") from None

    def row_hints(self) -> RowHints:
        served = [self.outputs[entry["name"]] for entry in self.config["output"]]
        return rows.hints(self._model, self.inputs, served)

    @classmethod
    def of(cls, context: Context) -> "Network":
        return context.shared("network", lambda: cls(context))


def _read(core: Any, file: Path) -> Any:
    if file.is_dir() and (file / "model.onnx").is_file():
        file /= "model.onnx"
    # Before reading, since OpenVINO takes the text for weights if it is long enough.
    weights = file.with_suffix(".bin")
    small = file.suffix == ".xml" and weights.is_file() and weights.stat().st_size < 1024
    if small and weights.read_bytes().startswith(b"version https://git-lfs"):
        raise InvalidArgument(f"{weights} is a Git LFS pointer, not the weights; run `git lfs pull`")
    try:
        return core.read_model(str(file))
    except Exception as error:  # Each of its readers has exceptions of its own.
        raise InvalidArgument(f"OpenVINO cannot read {file}: {_hint(file) or plain(error)}") from None


def _hint(file: Path) -> str:
    if file.is_dir():
        return "" if (file / "saved_model.pb").exists() else "the folder holds neither saved_model.pb nor model.onnx"
    weights = file.with_suffix(".bin")
    if file.suffix == ".xml" and b'offset="' in file.read_bytes() and not weights.is_file():
        return f"its weights, {weights.name}, are missing"
    return ""


def _batch_limit(context: Context, model: Any) -> int | None:
    """The upper bound of a first dimension such as `1..8`."""
    if ports.unbatched_inputs(context.config):
        return None
    firsts = [port.get_partial_shape()[0] for port in model.inputs if (ports.sizes(port) or ())[:1] == (-1,)]
    return min((size.max_length for size in firsts if size.max_length > 0), default=None)


def _refuse_fp64(model: Any) -> None:
    """A tensor that is only returned loses nothing, nor one that is converted to or from another float."""
    for node in all_layers(model):
        kind, types = node.get_type_name(), {port.get_element_type().get_type_name() for port in node.outputs()}
        if kind == "Convert":
            types.add(node.get_input_element_type(0).get_type_name())
            computes = not types.isdisjoint(("i32", "u32", "i64", "u64"))
        else:
            computes = kind not in ("Parameter", "Result", "Constant")
        if computes and "f64" in types:
            raise ConfigError(
                f"the model's {node.get_type_name()} layer computes in FP64, which OpenVINO would round to FP32; serve "
                "it on the runtime that it was made for, or set the parameter INFERENCE_PRECISION_HINT to f32",
                "parameters[INFERENCE_PRECISION_HINT]",
            )


def _bypass_text_identities(model: Any) -> None:
    """OpenVINO's Identity layer corrupts the heap when it copies strings."""
    for node in all_layers(model):
        if node.get_type_name() == "Identity" and node.get_output_element_type(0).get_type_name() == "string":
            node.output(0).replace(node.input_value(0))


def _check_state(config: dict[str, Any]) -> None:
    sequence = config.get("sequence_batching")
    if sequence is not None and ("oldest" in sequence or config["max_batch_size"] > 1):
        raise ConfigError(
            "the model keeps state in its own variables, which hold one sequence at a time; use the direct strategy "
            "with a max_batch_size of 0 or 1, and one instance for each sequence",
            "sequence_batching",
        )
