"""One instance of a PyTorch model."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from despina.backend import Context, Device, Error, InvalidArgument, RowHints, Tensor, TensorModel, numpy_dtype, on_host
from despina_pytorch import loading, settings, signature
from despina_pytorch.cuda import Lane
from despina_pytorch.failures import blames_input, plain
from despina_pytorch.naming import bind, configured, result_slot
from despina_pytorch.tensors import DATATYPES, datatype, from_plain, to_numpy, to_torch
from despina_pytorch.trees import Path

_GPU_ONLY = {
    "priority": "PRIORITY_DEFAULT",
    "input_pinned_memory": {"enable": True},
    "output_pinned_memory": {"enable": True},
}


class TorchModel(TensorModel):
    @classmethod
    def can_use_gpu(cls) -> bool:
        return torch.cuda.is_available()

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        settings.check_parameters(context, loading.locate(context)[1] == loading.SOURCE)
        return signature.describe(context, loading.Original.of(context).program)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config
        with contextlib.ExitStack() as undo:
            settings.apply_settings(context, undo)
            self._program = program = loading.Original.of(context).for_instance(context)
            self._slots = bind("input", configured(config, "input"), program.inputs, program.by_order)
            device = loading.torch_device(context)
            self._lane = Lane(context, device) if device is not None and device.type == "cuda" else None
            self._undo = undo.pop_all()
        self.accepts_device_tensors = self._lane is not None
        for name, default in _GPU_ONLY.items():
            if self._lane is None and config.get("optimization", {}).get(name, default) != default:
                context.logger.warning("'optimization.%s' has no effect on an instance that has no GPU", name)
        self._mode: Any = torch.inference_mode if context.parameter("INFERENCE_MODE", True) else torch.no_grad
        self._cleans_cache = context.parameter("ENABLE_CACHE_CLEANING", False)
        self._shapes_vary = any(-1 in entry["dims"] or entry.get("optional") for entry in config["input"])
        self._paths: Sequence[Path] | None = None
        self._places: dict[str, int] = {}
        states = config.get("sequence_batching", {}).get("state", ())
        self._declared = {state["output_name"]: state for state in states} | {o["name"]: o for o in config["output"]}

    def row_hints(self) -> RowHints:
        program, stand_in = self._program, copy.copy(self)
        if self.context.device.kind != "CPU" and program.may_fault_gpu and not program.hazard:
            # An index out of range is an exception on the CPU, but on a GPU it spoils the whole process.
            stand_in._program = loading.load(dataclasses.replace(self.context, device=Device()))
            stand_in._lane = None
        stand_in._program = stand_in._program.uncompiled()
        return RowHints(objection=program.objection, hazard=program.hazard, run=stand_in.run)

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        try:
            with self._mode(), self._lane.batch() if self._lane else contextlib.nullcontext():
                values = {self._slots[name]: self._argument(name, tensor) for name, tensor in inputs.items()}
                results = self._program(values)
                places = self._find_outputs([path for path, _ in results])
                return {name: self._result(name, results[places[name]][1], inputs) for name in outputs}
        except Error:
            raise
        except Exception as error:
            if blames_input(error, self._shapes_vary):
                raise InvalidArgument(plain(error)) from None
            if "Traceback of TorchScript" not in str(error):
                raise
            # The listing of the model's source is for the operator, not for clients.
            self.context.logger.error("run failed", exc_info=error)
            raise Error(plain(error)) from None
        finally:
            if self._cleans_cache:
                torch.cuda.empty_cache()

    def _argument(self, name: str, tensor: Tensor) -> Any:
        value: Any
        if tensor.dtype.hasobject:
            value = tensor
        else:
            value = self._lane.upload(tensor) if self._lane else to_torch(on_host(tensor))
        return self._program.convert(self._slots[name], name, value)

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
        """Always a copy: the model may have returned a buffer of its own, or one that a CUDA graph reuses."""
        if isinstance(value, torch.Tensor):
            if value.dtype not in DATATYPES:
                datatype(value.dtype, f"output '{name}'")
            return self._lane.keep(value) if self._lane and value.is_cuda else to_numpy(value).copy()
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

    def ready(self) -> bool:
        return self._lane is None or not self._lane.broken

    def close(self) -> None:
        self._undo.close()
        del self._program
        # Otherwise PyTorch keeps the memory from the other runtimes on the GPU.
        torch.cuda.empty_cache()
