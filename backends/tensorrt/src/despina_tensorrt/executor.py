"""Queues an engine's work on one GPU. The core's `GpuPipeline` brings the inputs and takes the results away."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from despina.backend import ConfigError, Context, CudaTensor, Error, InvalidArgument, Tensor
from despina.backend.cuda import GraphSpec
from despina_tensorrt.cuda import DeviceBuffer, Stream
from despina_tensorrt.engine import Engine, Profile, Shape
from despina_tensorrt.graphs import Graph, specs_for
from despina_tensorrt.lane import Lane, Slot, slots_for
from despina_tensorrt.options import Options


class Staged(NamedTuple):
    """A batch whose inputs are bound."""

    lane: Lane
    graph: Graph | None = None
    rows: int | None = None
    """How many rows of a graph's outputs are meant."""


class Executor:
    """One instance's contexts and buffers. Its methods expect `gpu.current()`."""

    def __init__(
        self, context: Context, engine: Engine, options: Options, stream: Stream, wait_for_earlier: Callable[[], None]
    ) -> None:
        self.gpu = engine.gpu
        self.stream = stream
        self._wait_for_earlier = wait_for_earlier
        self._engine = engine
        self._profiles = engine.profiles(context.group.get("profile", ()))
        self._uses_host = any(binding.on_host for binding in (engine.inputs | engine.outputs).values())
        self._last_extents: Mapping[str, Shape] = {}
        self._scratch = DeviceBuffer()
        self._slots = slots_for(engine)
        # A graph keeps the addresses that it was captured with, so its buffers are apart and never grow.
        self._graph_slots = slots_for(engine)
        self._graphs: list[Graph] = []
        self.lanes: dict[int, Lane] = {}
        try:
            self._scratch.reserve(self._scratch_size(options))
            self._reserve_outputs(context.config["max_batch_size"])
            self.lanes = {profile.index: self._lane(profile, self._slots) for profile in self._profiles}
            if not options.multi_device:
                self._capture(specs_for(context, engine, self._profiles), context)
        except BaseException:
            self.close()
            raise

    def stage(self, inputs: Mapping[str, Any]) -> Staged:
        bindings = self._engine.inputs
        extents = {
            name: tuple(inputs[name].ravel().tolist()) if binding.holds_shape else inputs[name].shape
            for name, binding in bindings.items()
        }
        lent = {}
        if graph := next((graph for graph in self._graphs if graph.spec.serves(extents)), None):
            staged = Staged(graph.lane, graph, next(iter(extents.values()))[0] if graph.spec.rows else None)
        else:
            staged = Staged(self.lanes[self._best_profile(extents).index])
            if self._uses_host or staged.lane.data_dependent or extents != self._last_extents:
                # A context must not change shape, nor its buffers grow, under a run.
                self._wait_for_earlier()
            self._last_extents = extents
            lent = {name: inputs[name].address for name in bindings if self._holds(inputs[name])}
            staged.lane.bind(extents, lent)
        for name, binding in bindings.items():
            slot, tensor = staged.lane.slots[name], inputs[name]
            if binding.on_host and not binding.holds_shape:
                np.copyto(slot.array(tensor.shape), tensor, casting="no")
            elif not binding.on_host and name not in lent:
                self.stream.copy(slot.bound.address, tensor.address, tensor.nbytes)
        return staged

    def launch(self, staged: Staged, outputs: Sequence[str]) -> dict[str, Tensor]:
        """The results on the device lie in buffers that the next launch overwrites."""
        lane = staged.lane
        (staged.graph or lane).enqueue()
        if lane.data_dependent or any(lane.slots[name].binding.on_host for name in outputs):
            self.stream.wait()
        results: dict[str, Tensor] = {}
        for name in outputs:
            slot = lane.slots[name]
            shape = lane.shapes[name] if staged.rows is None else (staged.rows, *lane.shapes[name][1:])
            if slot.binding.on_host:
                results[name] = slot.array(shape).copy()
            else:
                results[name] = CudaTensor(lane.address_of(name), shape, slot.binding.dtype, self.gpu.index, self)
        return results

    def close(self) -> None:
        self.stream.drain()
        for graph in self._graphs:
            graph.close()
        for lane in [*self.lanes.values(), *(graph.lane for graph in self._graphs)]:
            lane.context = None
        self._graphs, self.lanes = [], {}
        for slot in (*self._slots.values(), *self._graph_slots.values()):
            slot.close()
        self._scratch.close()

    def _holds(self, tensor: Tensor) -> bool:
        return isinstance(tensor, CudaTensor) and tensor.gpu == self.gpu.index

    def _reserve_outputs(self, max_batch_size: int) -> None:
        """Those whose size is known. The others grow with the batches."""
        for name, binding in self._engine.outputs.items():
            shape = (max_batch_size, *binding.shape[1:]) if max_batch_size else binding.shape
            if -1 not in shape and not (binding.on_host or binding.alias):
                self._slots[name].bound.reserve(self._slots[name].size(shape))

    def _scratch_size(self, options: Options) -> int:
        native = self._engine.native
        if options.scratch_for_all_profiles:
            return int(native.device_memory_size_v2)
        return max(int(native.get_device_memory_size_for_profile_v2(profile.index)) for profile in self._profiles)

    def _lane(self, profile: Profile, slots: Mapping[str, Slot]) -> Lane:
        return Lane(self._engine, profile, self.stream, self._scratch, slots)

    def _best_profile(self, extents: Mapping[str, Shape]) -> Profile:
        fitting = [profile for profile in self._profiles if not profile.objection(extents)]
        if not fitting:
            raise InvalidArgument("; ".join(str(profile.objection(extents)) for profile in self._profiles))
        return fitting[0] if len(fitting) == 1 else min(fitting, key=lambda profile: profile.distance(extents))

    def _capture(self, specs: Sequence[GraphSpec], context: Context) -> None:
        lanes = []
        for spec in specs:
            try:
                lanes.append(self._lane(self._best_profile(spec.shapes), self._graph_slots))
                lanes[-1].bind(spec.shapes, {})
            except InvalidArgument as error:
                raise ConfigError(f"a CUDA graph cannot have its shapes: {error}", "optimization.cuda") from None
        if any(lane.data_dependent for lane in lanes):
            context.logger.warning("no CUDA graph is captured for a model whose output shapes depend on the data")
            return
        for spec, lane in zip(specs, lanes, strict=True):
            try:
                self._graphs.append(Graph(spec, lane, self.stream))
            except Error as error:
                self.stream.wait()  # It raises if the error was fatal.
                context.logger.warning("no more CUDA graphs are captured, since one failed: %s", error)
                return
