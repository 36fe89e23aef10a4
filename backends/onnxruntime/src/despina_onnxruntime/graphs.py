"""CUDA graphs. The CUDA provider captures and replays them, on buffers whose addresses must never change."""

from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import Context, CudaTensor, Error, numpy_dtype
from despina.backend.cuda import GraphSpec, Stream, capture_lock
from despina_onnxruntime.binding import BoundRun, bind_on_gpu
from despina_onnxruntime.options import run_options
from despina_onnxruntime.session import Session


class Graph:
    """The provider keeps a graph for the thread that captured it, so only that thread may replay it."""

    def __init__(self, context: Context, session: Session, number: int, spec: GraphSpec, stream: Stream) -> None:
        """`number` tells it from the session's other graphs."""
        self.spec = spec
        self._session = session
        self._stream = stream
        self._options = run_options(context, graph=number)
        gpu, config = context.device.index, context.config
        dtypes = {entry["name"]: numpy_dtype(entry["data_type"]) for entry in config["input"]}
        self._inputs = {name: CudaTensor.empty(shape, dtypes[name], gpu) for name, shape in spec.shapes.items()}
        for tensor in self._inputs.values():
            stream.zero(tensor.address, tensor.nbytes)
        stream.wait()
        # An ordinary run shows the outputs' shapes.
        trial = BoundRun(session, gpu)(self._inputs, [entry["name"] for entry in config["output"]])
        if spec.rows and any(result.shape[:1] != (spec.rows[-1],) for result in trial.values()):
            raise Error("an output does not have a row for each row of the inputs")
        self._outputs = {name: CudaTensor.empty(result.shape, result.dtype, gpu) for name, result in trial.items()}
        self._binding = session.runtime.io_binding()
        for name, tensor in self._inputs.items():
            bind_on_gpu(self._binding.bind_input, name, tensor)
        for name, tensor in self._outputs.items():
            bind_on_gpu(self._binding.bind_output, name, tensor)
        with capture_lock:
            session.runtime.run_with_iobinding(self._binding, self._options)

    def replay(self, inputs: Mapping[str, CudaTensor], outputs: Sequence[str]) -> dict[str, Any]:
        for name, own in self._inputs.items():
            self._stream.copy(own.address, inputs[name].address, inputs[name].nbytes)
        # The provider has a stream of its own. The last batch's results must also have left the buffers.
        self._stream.wait()
        self._session.runtime.run_with_iobinding(self._binding, self._options)
        if not self.spec.rows:
            return {name: self._outputs[name] for name in outputs}
        rows = next(iter(inputs.values())).shape[0]
        return {name: self._outputs[name][:rows] for name in outputs}
