"""Runs a session through I/O binding, which alone can leave outputs on a GPU or return BF16."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import BFLOAT16, CudaTensor, Tensor, numpy_dtype, on_host
from despina_onnxruntime.session import Session
from despina_onnxruntime.signature import datatype
from despina_onnxruntime.values import ONNX_BFLOAT16, to_array, to_feed

_HOST_ONLY = (None, "BYTES")


class BoundRun:
    """Takes no string inputs. On a GPU they are there already, since binding an array uploads it with the GIL held."""

    def __init__(self, session: Session, gpu: int | None) -> None:
        self._session = session
        self._gpu = gpu
        self._left_on_gpu = {
            node.name: numpy_dtype(str(datatype(node)))
            for node in session.runtime.get_outputs()
            if gpu is not None and datatype(node) not in _HOST_ONLY
        }

    @property
    def leaves_all_on_gpu(self) -> bool:
        return len(self._left_on_gpu) == len(self._session.runtime.get_outputs())

    def __call__(self, inputs: Mapping[str, Tensor], outputs: Sequence[str], options: Any = None) -> dict[str, Tensor]:
        # A binding of its own, so that the runtime allocates new outputs and no later run overwrites them.
        binding = self._session.runtime.io_binding()
        # The binding borrows memory, which this keeps alive.
        feed = {name: _feed(name, tensor) for name, tensor in inputs.items()}
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            elif isinstance(value, CudaTensor):
                bind_on_gpu(binding.bind_input, name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in outputs:
            if name in self._left_on_gpu:
                binding.bind_output(name, "cuda", self._gpu)
            else:
                binding.bind_output(name, "cpu")
        self._session.runtime.run_with_iobinding(binding, options or self._session.run_options)
        return {
            # An output that is one of the graph's inputs would only borrow that input's memory.
            name: inputs[name] if name in inputs else self._output(name, value)
            for name, value in zip(outputs, binding.get_outputs(), strict=True)
        }

    def _output(self, name: str, value: Any) -> Tensor:
        if self._gpu is None or name not in self._left_on_gpu:
            return to_array(value)
        return CudaTensor(value.data_ptr(), value.shape(), self._left_on_gpu[name], self._gpu, value)


def bind_on_gpu(bind: Callable[..., None], name: str, tensor: CudaTensor) -> None:
    """`bind` is a binding's `bind_input` or `bind_output`."""
    element = ONNX_BFLOAT16 if tensor.dtype == BFLOAT16 else tensor.dtype.type
    bind(name, "cuda", tensor.gpu, element, tensor.shape, tensor.address)


def _feed(name: str, tensor: Tensor) -> Any:
    return tensor if isinstance(tensor, CudaTensor) else to_feed(name, on_host(tensor))
