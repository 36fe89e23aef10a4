"""CUDA graphs: a forward pass is captured at load, on tensors that each replay fills again."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from despina.backend import ConfigError, Context, CudaTensor, Error
from despina.backend.cuda import GraphSpec, capture_lock, graph_specs
from despina_pytorch.cuda import borrow
from despina_pytorch.failures import plain
from despina_pytorch.tensors import DATATYPES

Forward = Callable[[Mapping[str, torch.Tensor], Sequence[str]], dict[str, Any]]

_TORCH_DTYPES = {f"TYPE_{name}": dtype for dtype, name in DATATYPES.items()}
# TorchScript profiles its first runs of a shape and then compiles, and cuDNN chooses its kernels.
_RUNS_BEFORE_CAPTURE = 3


class Graph:
    """Make and replay it with the instance's stream current."""

    def __init__(self, spec: GraphSpec, inputs: dict[str, torch.Tensor]) -> None:
        self.spec = spec
        self._inputs = inputs
        self._outputs: dict[str, torch.Tensor] = {}
        self._graph = torch.cuda.CUDAGraph()

    def rehearse(self, forward: Forward, outputs: Sequence[str]) -> None:
        """Raise if the model does what a graph cannot repeat. A capture that fails leaves PyTorch in disorder."""
        for _ in range(_RUNS_BEFORE_CAPTURE):
            self._run(forward, outputs)
        with _refusing_waits():
            results = self._run(forward, outputs)
        for name, result in results.items():
            if not (isinstance(result, torch.Tensor) and result.is_cuda):
                raise Error(f"output '{name}' is not a tensor on the GPU")
            if self.spec.rows and result.shape[:1] != (self.spec.rows[-1],):
                raise Error(f"output '{name}' does not have a row for each row of the inputs")

    def capture(self, forward: Forward, outputs: Sequence[str], pool: Any) -> None:
        with capture_lock:
            # `torch.cuda.graph` would wait for the whole GPU, and empty the caches, for each graph.
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self._outputs = forward(self._inputs, outputs)
            finally:
                self._graph.capture_end()

    def replay(self, inputs: Mapping[str, CudaTensor], outputs: Sequence[str]) -> dict[str, torch.Tensor]:
        rows = next(iter(inputs.values())).shape[0] if self.spec.rows else None
        for name, own in self._inputs.items():
            if rows is None:
                own.copy_(borrow(inputs[name]))
                continue
            own[:rows].copy_(borrow(inputs[name]))
            if rows < len(own):
                # The model may change its inputs in place, and an index that drifted out of range would be fatal.
                own[rows:].zero_()
        self._graph.replay()
        return {name: self._outputs[name] if rows is None else self._outputs[name][:rows] for name in outputs}

    def _run(self, forward: Forward, outputs: Sequence[str]) -> dict[str, Any]:
        return forward({name: tensor.clone() for name, tensor in self._inputs.items()}, outputs)


def capture_graphs(context: Context, forward: Forward, device: torch.device) -> list[Graph]:
    """Those that the config asks for, smallest batch first."""
    specs, config = graph_specs(context), context.config
    if specs and not context.isolated:
        context.logger.warning("no CUDA graph is captured: that needs the hosting 'process'")
        return []
    dtypes = {entry["name"]: _TORCH_DTYPES.get(entry["data_type"]) for entry in config["input"]}
    outputs = [entry["name"] for entry in config["output"]]
    graphs: list[Graph] = []
    # Graphs take turns, and results are copied out before the next, so the smaller ones reuse the largest's memory.
    pool = torch.cuda.graph_pool_handle() if specs else None
    for spec in reversed(specs):
        inputs = {name: torch.zeros(shape, dtype=dtypes[name], device=device) for name, shape in spec.shapes.items()}
        graph = Graph(spec, inputs)
        try:
            graph.rehearse(forward, outputs)
        except Exception as error:
            context.logger.warning("no more CUDA graphs are captured, since one failed: %s", plain(error))
            break
        try:
            graph.capture(forward, outputs, pool)
        except Exception as error:
            message = f"a CUDA graph cannot be captured: {plain(error)}; remove 'graphs'"
            raise ConfigError(message, "optimization.cuda.graphs") from None
        graphs.insert(0, graph)
    return graphs


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """An operator that waits for the GPU raises. This holds for the whole process."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
