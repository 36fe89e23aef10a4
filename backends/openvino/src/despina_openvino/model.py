"""One instance of an OpenVINO model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Array, Context, InvalidArgument, Response, RowHints, TensorModel
from despina_openvino.network import Network
from despina_openvino.runtime import plain
from despina_openvino.tensors import pad, to_array, to_openvino


class OpenVinoModel(TensorModel):
    @classmethod
    def can_use_gpu(cls) -> bool:
        # The server's GPUs are NVIDIA's. Intel's are chosen with TARGET_DEVICE.
        return False

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        return Network.of(context).config

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._network = Network.of(context)
        self._compiled = self._network.compiled.for_run()
        self._request = self._compiled.create_infer_request()
        self._in_sequences = "sequence_batching" in context.config
        self._continues = False
        self._state_is_spoilt = False

    def row_hints(self) -> RowHints:
        return self._network.row_hints()

    def execute(self, requests: Sequence[Any]) -> list[Response]:
        self._continues = self._in_sequences and not requests[0].sequence_start
        return super().execute(requests)

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        network = self._network
        if not self._continues:
            # Until this step has run, the variables are those of the last sequence.
            self._state_is_spoilt = network.stateful
        elif self._state_is_spoilt:
            raise InvalidArgument("a failed step has spoilt the model's variables; start the sequence again")
        network.integers.check(inputs)
        rows = None
        if network.rows:
            rows = len(next(iter(inputs.values())))
            inputs = {name: pad(array, network.rows) for name, array in inputs.items()}
        # The request borrows their memory, so these stay alive until the outputs are copied.
        arrays = {name: np.asarray(inputs[name], order="C") for name in network.inputs}
        network.compiled.check({index: arrays[name].shape for name, index in network.inputs.items()})
        self._infer(arrays)
        if self._compiled is not network.compiled.latest and not network.stateful:
            # Another instance's run failed meanwhile, and may have spoilt this one.
            self._infer(arrays)
        # The run has written the variables by now. Keeping a copy for each step would be slow for a large state.
        self._state_is_spoilt = network.stateful
        network.indices.check(self._request)
        network.integers.check_run(inputs, self._request)
        self._state_is_spoilt = False
        return {name: to_array(self._request.get_output_tensor(network.outputs[name]), rows) for name in outputs}

    def _infer(self, arrays: Mapping[str, Array]) -> None:
        network = self._network
        if (compiled := network.compiled.for_run()) is not self._compiled:
            self._move_to(compiled)
        # Variables inside the model last for a sequence, or else for one run: never from one caller to the next.
        if network.stateful and not self._continues:
            self._request.reset_state()
        for name, index in network.inputs.items():
            try:
                self._request.set_input_tensor(index, to_openvino(name, arrays[name], network.types[index]))
            except RuntimeError as error:
                raise InvalidArgument(f"input '{name}': {plain(error)}") from None
        try:
            # On one thread, `infer` hides a failure and leaves the outputs of the run before in place.
            self._request.start_async()
            self._request.wait()
        except RuntimeError as error:
            raise network.compiled.failed(compiled, error) from None

    def _move_to(self, compiled: Any) -> None:
        request = compiled.create_infer_request()
        if self._network.stateful and self._continues:
            values = {variable.name: variable.state for variable in self._request.query_state()}
            for variable in request.query_state():
                variable.state = values[variable.name]
        self._compiled, self._request = compiled, request
