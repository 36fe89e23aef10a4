"""The inputs that the server adds to a sequence's steps: controls and implicit state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.gateway import Request
from despina.plugins.tensors import (
    BY_CONFIG_NAME,
    NAME_OF,
    Array,
    Tensor,
    blank_array,
    bytes_array,
    client_shape,
    convert,
    fits,
    model_shape,
    read_only,
)

_PAIRS = {"int32_false_true": np.int32, "fp32_false_true": np.float32, "bool_false_true": np.bool_}
_FLAGS = ("CONTROL_SEQUENCE_START", "CONTROL_SEQUENCE_END", "CONTROL_SEQUENCE_READY")


class Controls:
    """Makes the control and state tensors that a config describes, for its `SequenceBatcher`."""

    def __init__(self, config: Mapping[str, Any], initial: Mapping[str, Array]) -> None:
        """`initial` holds the states that start from a file, by input name, without a batch dimension."""
        batching = config["sequence_batching"]
        self._model = config["name"]
        lead = (1,) if config["max_batch_size"] > 0 else ()  # The batch dimension.
        self._shape = (*lead, 1)
        self._flags: list[tuple[str, int, list[Array]]] = []
        self._ids: list[tuple[str, np.dtype[Any]]] = []
        for entry in batching.get("control_input", ()):
            for control in entry["control"]:
                if control["kind"] in _FLAGS:
                    field = next(field for field in _PAIRS if control.get(field))
                    pair = [read_only(np.full(self._shape, value, _PAIRS[field])) for value in control[field]]
                    self._flags.append((entry["name"], _FLAGS.index(control["kind"]), pair))
                else:
                    self._ids.append((entry["name"], BY_CONFIG_NAME[control["data_type"]].dtype))
        self.initial: dict[str, Any] = {}
        self.state_outputs: dict[str, str] = {}
        """The input that each state output becomes."""
        for state in batching.get("state", ()):
            name = state["input_name"]
            dims = state["initial_state"][0]["dims"] if state.get("initial_state") else state["dims"]
            value = initial.get(name, blank_array(tuple(map(abs, dims)), BY_CONFIG_NAME[state["data_type"]].dtype))
            self.initial[name] = read_only(value.reshape(lead + value.shape))
            self.state_outputs[state["output_name"]] = name
        self._reshapes = {
            entry["name"]: (client_shape(entry, bool(lead)), model_shape(entry, bool(lead)))
            for entry in config["output"]
            if "reshape" in entry
        }
        self._shape_tensors = {entry["name"] for entry in config["input"] if entry.get("is_shape_tensor")}

    def next_state(self, output: str, tensor: Tensor) -> Tensor:
        """An array is copied: the model may reuse its buffer, and a slice would keep its whole batch alive."""
        state = tensor.copy() if isinstance(tensor, np.ndarray) else tensor
        if output in self._reshapes and fits(state.shape, self._reshapes[output][0]):
            state = state.reshape(convert(state.shape, *self._reshapes[output]))
        return read_only(state) if isinstance(state, np.ndarray) else state

    def filler(self, pattern: Request) -> Request:
        """A row that holds an empty slot's place beside `pattern`. Its result is dropped."""
        inputs = {
            name: tensor if name in self._shape_tensors else blank_array(tensor.shape, tensor.dtype)
            for name, tensor in pattern.inputs.items()
        }
        filler = Request(pattern.model, pattern.version, inputs | self.inputs(0, False, False, False))
        filler.outputs = pattern.outputs
        return filler

    def inputs(self, sequence_id: int | str, start: bool, end: bool, ready: bool) -> dict[str, Array]:
        flags = (start, end, ready)
        tensors = {name: pair[flags[flag]] for name, flag, pair in self._flags}
        for name, dtype in self._ids:
            if dtype.hasobject:
                tensors[name] = bytes_array([str(sequence_id or "").encode(errors="replace")], self._shape)
            else:
                tensors[name] = np.full(self._shape, sequence_id, dtype)
        return tensors

    def check_id(self, sequence_id: int | str) -> None:
        for name, dtype in self._ids:
            if isinstance(sequence_id, str) != dtype.hasobject or (
                isinstance(sequence_id, int) and not np.iinfo(dtype).min <= sequence_id <= np.iinfo(dtype).max
            ):
                raise InvalidArgument(
                    f"sequence batching control '{name}' data-type is '{NAME_OF[dtype]}' for model '{self._model}', "
                    f"which cannot hold sequence id {quote(sequence_id)}"
                )

    def generated_id(self, number: int) -> int | str:
        """An id for an iterative request that has none, from the end of the range that clients use least."""
        if any(dtype.hasobject for _, dtype in self._ids):
            return f"despina-{number}"
        top = min([int(np.iinfo(dtype).max) for _, dtype in self._ids] + [2**63 - 1])
        return top - number % (top // 2)
