"""The backend's model class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Context, Error, Response, RowHints, Tensor, TensorModel, on_host
from despina_tensorrt import signature
from despina_tensorrt.executor import Executor
from despina_tensorrt.library import library
from despina_tensorrt.loading import load_engine
from despina_tensorrt.options import Options, warn_of_unused
from despina_tensorrt.ranks import Ranks


class TensorRTModel(TensorModel):
    accepts_device_tensors = True

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        library()
        options = Options.read(context)
        warn_of_unused(context)
        return signature.describe(context, load_engine(context, options))

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        library()
        options = Options.read(context)
        self._executors: list[Executor] = []
        self._ranks: Ranks | None = None
        self._keep_on_device = self._broken = False
        self._states = {state["output_name"] for state in context.config.get("sequence_batching", {}).get("state", ())}
        self._rows = 0
        engines = [load_engine(context, options, rank) for rank in range(len(options.gpus))]
        bindings = (engines[0].inputs | engines[0].outputs).values()
        batched = context.config["max_batch_size"] > 0
        self._counts_rows = {binding.name for binding in bindings if binding.holds_shape and batched}
        try:
            for engine in engines:
                with engine.gpu.current():
                    self._executors.append(Executor(context, engine, options))
            if options.multi_device:
                self._ranks = Ranks(self._executors)
                self._ranks.connect()
        except BaseException:
            self.close()
            raise

    def row_hints(self) -> RowHints:
        # A profile's optimal shapes are some that the engine takes.
        profile = next(iter(self._executors[0].lanes.values())).profile
        whole = [entry for entry in self.context.config["input"] if not entry.get("allow_ragged_batch")]
        shapes = {entry["name"]: profile.ranges[entry["name"]].best[1:] for entry in whole}
        return RowHints(shapes=shapes, run=self._probe)

    def _probe(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        self._rows = len(next(iter(inputs.values())))
        results = self.run(inputs, outputs)
        for lane in self._executors[0].lanes.values():
            if sized := lane.data_dependent.intersection(outputs):
                raise Error(f"the size of output '{min(sized)}' depends on the inputs' values")
        return results

    def execute(self, requests: Sequence[Any]) -> list[Response]:
        self._keep_on_device = all(request.keep_on_device for request in requests)
        self._rows = sum(request.rows for request in requests)
        return super().execute(requests)

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        for name in self._counts_rows.intersection(inputs):
            # In a batched model, a shape tensor starts with the batch size, which clients neither send nor receive.
            inputs[name] = np.insert(on_host(inputs[name]), 0, self._rows)
        try:
            results = self._run(inputs, outputs)
        except BaseException:
            # Copies may be under way, and the next batch is about to use their buffers.
            for executor in self._executors:
                with executor.gpu.current():
                    self._broken |= executor.stream.broken()
            raise
        for name in self._counts_rows.intersection(results):
            results[name] = np.tile(on_host(results[name])[1:], (self._rows, 1))
        return results

    def ready(self) -> bool:
        return not self._broken

    def metadata(self) -> dict[str, Any]:
        return {"tensorrt_version": library().version}

    def close(self) -> None:
        for executor in self._executors:
            with executor.gpu.current():
                executor.close()
        if self._ranks is not None:
            self._ranks.close()

    def _run(self, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> dict[str, Tensor]:
        kept = outputs if self._keep_on_device else self._states
        if self._ranks is None:
            (executor,) = self._executors
            with executor.gpu.current():
                return executor.finish(executor.stage(inputs), outputs, kept)
        # Whatever can fail does so now: once one rank has started, it waits for all the others.
        staged = []
        for executor in self._executors:
            with executor.gpu.current():
                staged.append(executor.stage(inputs))
        return self._ranks.together(lambda rank, executor: executor.finish(staged[rank], () if rank else outputs, kept))
