"""Brings what a model sends into the form that its caller asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.base.datatypes import NAME_OF
from despina.base.errors import Error, quote
from despina.base.records import NO_PARAMETERS, Parameters, Request, Response
from despina.base.shapes import client_shape, convert, fits, model_shape, output_shape
from despina.base.tensors import as_tensor, on_host

_NUMERIC = frozenset(dtype for dtype in NAME_OF if not dtype.hasobject)


class OutputRules:
    """Selects, converts and reshapes one model's outputs, for its `Runner`.

    Like Triton, it does not hold a `RequestModel` to the configured types and shapes, except where there is a
    `reshape`.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._batched = batched = config["max_batch_size"] > 0
        self._reshaped = [entry for entry in config["output"] if "reshape" in entry]
        self._reshapes = {
            entry["name"]: (model_shape(entry, batched), client_shape(entry, batched)) for entry in self._reshaped
        }
        self.states_on_device: frozenset[str] = frozenset()

    def apply(self, request: Request, response: Response) -> Response:
        """A new response, since a model may return one object for several requests."""
        outputs, wanted = {}, request.outputs
        # In the model's order, as on Triton: gRPC clients often take `raw_output_contents` by position.
        for name, tensor in response.outputs.items():
            if name not in wanted:
                continue
            if type(tensor) is not np.ndarray or tensor.dtype not in _NUMERIC:
                try:
                    tensor = as_tensor(tensor)
                except (Error, ValueError) as error:
                    raise Error(f"output '{name}' is not a tensor: {error}") from None
                if not request.keep_on_device and name not in self.states_on_device:
                    tensor = on_host(tensor)
            outputs[name] = tensor
        result = Response(outputs, NO_PARAMETERS, response.final, response.error)
        if response.parameters:
            result.parameters = _scalars(response.parameters)
        for entry in self._reshaped:
            if (name := entry["name"]) in outputs:
                outputs[name] = outputs[name].reshape(output_shape(entry, self._batched, outputs[name].shape))
        return result

    def reshape_all(self, responses: Sequence[Response | None]) -> None:
        """Apply only the config's `reshape`s, in place, to responses that a `TensorModel` has checked already."""
        for name, (source, target) in self._reshapes.items():
            for response in responses:
                tensor = None if response is None else response.outputs.get(name)
                if response is not None and tensor is not None and fits(tensor.shape, source):
                    response.outputs[name] = tensor.reshape(convert(tensor.shape, source, target))


def _scalars(parameters: Parameters) -> Parameters:
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in parameters.items()}
    for key, value in plain.items():
        fits_wire = -(2**63) <= value < 2**64 if isinstance(value, int) else isinstance(value, (float, str))
        if not isinstance(key, str) or not fits_wire:
            raise Error(f"response parameter {quote(key)} must be a bool, a 64-bit number or a string")
    return plain
