"""The backend's model class."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Context, Error, RowHints, Tensor, TensorModel, on_host
from despina.backend.cuda import GpuPipeline, Stream
from despina_tensorrt import signature
from despina_tensorrt.engine import Engine, Shape
from despina_tensorrt.executor import Executor
from despina_tensorrt.library import library
from despina_tensorrt.loading import load_engine
from despina_tensorrt.options import Options, warn_of_unused
from despina_tensorrt.ranks import Ranks


class TensorRTModel(TensorModel):
    accepts_device_tensors = pipelines_on_gpu = True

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
        engines = [load_engine(context, options, rank) for rank in range(len(options.gpus))]
        bindings = (engines[0].inputs | engines[0].outputs).values()
        batched = context.config["max_batch_size"] > 0
        self._counts_rows = {binding.name for binding in bindings if binding.holds_shape and batched}
        self.gpu_pipeline = self._pipeline = pipeline = GpuPipeline(
            context,
            self._launch,
            gpu=options.gpus[0],
            host_inputs={name for name, binding in engines[0].inputs.items() if binding.on_host},
            largest=_largest_inputs(context, engines[0]),
        )
        try:
            for rank, engine in enumerate(engines):
                with engine.gpu.current(), contextlib.ExitStack() as undo:
                    stream = undo.enter_context(contextlib.closing(Stream())) if rank else pipeline.stream
                    self._executors.append(Executor(context, engine, options, stream, pipeline.wait_for_earlier))
                    undo.pop_all()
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
        results = self.run(inputs, outputs)
        for lane in self._executors[0].lanes.values():
            if sized := lane.data_dependent.intersection(outputs):
                raise Error(f"the size of output '{min(sized)}' depends on the inputs' values")
        return results

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        return self._pipeline.run(inputs, outputs)

    def metadata(self) -> dict[str, Any]:
        return {"tensorrt_version": library().version}

    def close(self) -> None:
        for rank, executor in enumerate(self._executors):
            with executor.gpu.current():
                executor.close()
                if rank:
                    executor.stream.close()
        if self._ranks is not None:
            self._ranks.close()
        self._pipeline.close()

    def _launch(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        rows = self._pipeline.rows
        for name in self._counts_rows.intersection(inputs):
            # In a batched model, a shape tensor starts with the batch size, which clients neither send nor receive.
            inputs[name] = np.insert(inputs[name], 0, rows)
        if self._ranks is None:
            (executor,) = self._executors
            results = executor.launch(executor.stage(inputs), outputs)
        else:
            results = self._launch_on_all(self._ranks, inputs, outputs)
        for name in self._counts_rows.intersection(results):
            results[name] = np.tile(on_host(results[name])[1:], (rows, 1))
        return results

    def _launch_on_all(self, ranks: Ranks, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> dict[str, Tensor]:
        def launch(rank: int, executor: Executor) -> dict[str, Tensor]:
            results = executor.launch(staged[rank], () if rank else outputs)
            if rank:
                executor.stream.wait()
            return results

        self._pipeline.stream.wait()  # The other ranks copy the inputs from the first.
        staged = []
        try:
            # Whatever can fail does so now: once one rank has started, it waits for all the others.
            for executor in self._executors:
                with executor.gpu.current():
                    staged.append(executor.stage(inputs))
            return ranks.together(launch)
        except BaseException:
            for executor in self._executors[1:]:
                with executor.gpu.current():
                    executor.stream.drain()
            raise


def _largest_inputs(context: Context, engine: Engine) -> dict[str, Shape]:
    profiles = engine.profiles(context.group.get("profile", ()))
    return {
        name: max((profile.ranges[name].most for profile in profiles), key=math.prod)
        for name, binding in engine.inputs.items()
        if not binding.on_host
    }
