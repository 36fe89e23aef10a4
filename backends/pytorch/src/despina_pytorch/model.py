"""One instance of a PyTorch model."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from despina.backend import (
    Context,
    CudaTensor,
    Device,
    Error,
    InvalidArgument,
    RowHints,
    Tensor,
    TensorModel,
    numpy_dtype,
    on_host,
)
from despina.backend.cuda import GpuPipeline, in_own_process, wants_graphs, warn_of_idle_settings
from despina_pytorch import loading, settings, signature
from despina_pytorch.cuda import Lane, borrow, free_cached_memory
from despina_pytorch.failures import blames_input, plain
from despina_pytorch.graphs import Graph, capture_graphs
from despina_pytorch.naming import bind, configured, result_slot
from despina_pytorch.program import Program
from despina_pytorch.tensors import DATATYPES, datatype, from_plain, to_numpy, to_torch
from despina_pytorch.trees import Path


class TorchModel(TensorModel):
    pipelines_on_gpu = True

    @classmethod
    def can_use_gpu(cls) -> bool:
        return torch.cuda.is_available()

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        settings.check_parameters(context, loading.locate(context)[1] == loading.SOURCE)
        config = signature.describe(context, loading.Original.of(context).program)
        # Preparing a capture changes settings of the whole process.
        return in_own_process(config) if wants_graphs(context) else config

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config
        self._mode: Any = torch.inference_mode if context.parameter("INFERENCE_MODE", True) else torch.no_grad
        self._cleans_cache = context.parameter("ENABLE_CACHE_CLEANING", False)
        self._shapes_vary = any(-1 in entry["dims"] or entry.get("optional") for entry in config["input"])
        self._paths: Sequence[Path] | None = None
        self._places: dict[str, int] = {}
        states = config.get("sequence_batching", {}).get("state", ())
        self._declared = {state["output_name"]: state for state in states} | {o["name"]: o for o in config["output"]}
        self._lane: Lane | None = None
        self._graphs: list[Graph] = []
        with contextlib.ExitStack() as undo:
            settings.apply_settings(context, undo)
            self._program = program = loading.Original.of(context).for_instance(context)
            self._slots = bind("input", configured(config, "input"), program.inputs, program.by_order)
            device = loading.torch_device(context)
            if device is not None and device.type == "cuda":
                self.gpu_pipeline = undo.enter_context(contextlib.closing(GpuPipeline(context, self._launch)))
                self._lane = Lane(self.gpu_pipeline, device)
                with self._mode(), self._lane.current():
                    self._graphs = capture_graphs(context, self._forward, device)
            else:
                warn_of_idle_settings(context)
            self._undo = undo.pop_all()
        self.accepts_device_tensors = self._lane is not None

    def row_hints(self) -> RowHints:
        program, stand_in = self._program, copy.copy(self)
        if self.context.device.kind != "CPU" and program.may_fault_gpu and not program.hazard:
            # An index out of range is an exception on the CPU, but on a GPU it spoils the whole process.
            stand_in._program = loading.load(dataclasses.replace(self.context, device=Device()))
            stand_in._lane = stand_in.gpu_pipeline = None
        stand_in._program = stand_in._program.uncompiled()
        run = stand_in.run if stand_in.gpu_pipeline is None else functools.partial(self._run_instead, stand_in._program)
        return RowHints(objection=program.objection, doubt=program.doubt, hazard=program.hazard, run=run)

    def _run_instead(self, program: Program, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        own, self._program, self._graphs = (self._program, self._graphs), program, []
        try:
            return self.run(inputs, outputs)
        finally:
            self._program, self._graphs = own

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        if self.gpu_pipeline is not None:
            return self.gpu_pipeline.run(inputs, outputs)
        try:
            with self._mode():
                values = {self._slots[name]: self._argument(name, tensor) for name, tensor in inputs.items()}
                results = self._program(values)
                places = self._find_outputs([path for path, _ in results])
                return {name: self._result(name, results[places[name]][1], inputs) for name in outputs}
        except Exception as error:
            self._reword(error)
            raise
        finally:
            if self._cleans_cache:
                free_cached_memory()

    def _argument(self, name: str, tensor: Tensor) -> Any:
        value: Any = tensor if tensor.dtype.hasobject else to_torch(on_host(tensor))
        return self._program.convert(self._slots[name], name, value)

    def _reword(self, error: Exception) -> None:
        """Raise what the client is to hear, if that is not the error itself."""
        if isinstance(error, Error):
            return
        if blames_input(error, self._shapes_vary):
            raise InvalidArgument(plain(error)) from None
        if "Traceback of TorchScript" in str(error):
            # The listing of the model's source is for the operator, not for clients.
            self.context.logger.error("run failed", exc_info=error)
            raise Error(plain(error)) from None

    def _launch(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        """`run` for the pipeline. It only queues the work."""
        assert self._lane is not None
        try:
            with self._mode(), self._lane.current():
                if self._graphs and (graph := self._graph_for(inputs)):
                    results = graph.replay(inputs, outputs)
                else:
                    # Copies, since the module may keep an input.
                    own = {name: borrow(x).clone() if isinstance(x, CudaTensor) else x for name, x in inputs.items()}
                    results = self._forward(own, outputs)
                return {name: self._result(name, results[name], inputs) for name in outputs}
        except Exception as error:
            self._reword(error)
            raise
        finally:
            if self._cleans_cache:
                free_cached_memory()

    def _graph_for(self, inputs: Mapping[str, Tensor]) -> Graph | None:
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        return next((graph for graph in self._graphs if graph.spec.serves(shapes)), None)

    def _forward(self, arguments: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        program, slots = self._program, self._slots
        results = program({slots[name]: program.convert(slots[name], name, value) for name, value in arguments.items()})
        places = self._find_outputs([path for path, _ in results])
        return {name: results[places[name]][1] for name in outputs}

    def _find_outputs(self, paths: Sequence[Path]) -> Mapping[str, int]:
        if paths != self._paths:
            slots = [result_slot(path) for path in paths]
            # A key that a dict lacks is a mistake, not a reason to count.
            by_order = self._program.by_order and not any(slot.word for slot in slots)
            try:
                self._places = bind("output", configured(self.context.config, "output"), slots, by_order)
            except InvalidArgument as error:
                raise Error(error.message) from None
            self._paths = paths
        return self._places

    def _result(self, name: str, value: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """The model may have returned a buffer of its own, so this makes a copy, or has the pipeline make one."""
        if isinstance(value, torch.Tensor):
            if value.dtype not in DATATYPES:
                datatype(value.dtype, f"output '{name}'")
            return self._lane.lend(value) if self._lane and value.is_cuda else to_numpy(value).copy()
        if isinstance(value, np.ndarray):
            return value.copy()
        if not isinstance(value, (list, str, bytes, int, float, np.generic)):
            raise Error(f"forward returned {type(value).__name__} for output '{name}'")
        entry = self._declared[name]
        pattern = list(entry["reshape"]["shape"] if "reshape" in entry else entry["dims"])
        if self.context.config["max_batch_size"] > 0:
            whole = [one["name"] for one in self.context.config["input"] if not one.get("allow_ragged_batch")]
            pattern.insert(0, next((inputs[key].shape[0] for key in whole if key in inputs), -1))
        return from_plain(value, numpy_dtype(entry["data_type"]), pattern)

    def close(self) -> None:
        self._undo.close()
        self._graphs.clear()
        del self._program
        # Otherwise PyTorch keeps the memory from the other runtimes on the GPU.
        free_cached_memory()
