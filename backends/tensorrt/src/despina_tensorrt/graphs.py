"""CUDA graphs, which replay a whole run with one launch. `optimization.cuda` says which shapes get one."""

from collections.abc import Sequence

from despina.backend import Context
from despina.backend.cuda import GraphSpec, capture_lock, graph_specs, wants_graphs
from despina_tensorrt.cuda import Stream, call, driver
from despina_tensorrt.engine import Engine, Profile
from despina_tensorrt.lane import Lane


class Graph:
    """A graph holds its context's state, so each has a lane of its own."""

    def __init__(self, spec: GraphSpec, lane: Lane, stream: Stream) -> None:
        self.spec = spec
        self.lane = lane
        self._stream = stream
        lane.bind(spec.shapes, {})
        for name in spec.shapes:
            buffer = lane.slots[name].bound
            stream.zero(buffer.address, buffer.capacity)
        # TensorRT finishes a change of shape in the next run, with work that cannot be captured.
        lane.enqueue()
        stream.wait()
        # The other modes would make allocations on other models' threads fail meanwhile.
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with capture_lock:
            call("cuStreamBeginCapture", stream.handle, mode)
            try:
                lane.enqueue()
            finally:
                graph = call("cuStreamEndCapture", stream.handle)
        try:
            self._executable = call("cuGraphInstantiate", graph, 0)
        finally:
            driver().cuGraphDestroy(graph)

    def enqueue(self) -> None:
        call("cuGraphLaunch", self._executable, self._stream.handle)

    def close(self) -> None:
        driver().cuGraphExecDestroy(self._executable)


def specs_for(context: Context, engine: Engine, profiles: Sequence[Profile]) -> list[GraphSpec]:
    """The graphs to capture, smallest batch first. By default they have the shapes that a profile was tuned for."""
    if not wants_graphs(context):
        return graph_specs(context)
    if any(binding.on_host for binding in (engine.inputs | engine.outputs).values()):
        context.logger.warning("no CUDA graph is captured for a model with shape tensors")
        return []
    declared = {name: binding.shape for name, binding in engine.inputs.items()}

    def tuned_for(profile: Profile) -> list[GraphSpec]:
        best = {name: limits.best for name, limits in profile.ranges.items()}
        return graph_specs(context, declared=declared, usual=best, fits=lambda shapes: not profile.objection(shapes))

    if context.config["optimization"]["cuda"]["graph_spec"]:
        specs = graph_specs(context, declared=declared)
        if len(context.config.get("instance_group", ())) > 1:
            # Another group's profiles may be the ones that a spec was written for.
            specs = [spec for spec in specs if any(not profile.objection(spec.shapes) for profile in profiles)]
    else:
        specs = [spec for profile in profiles for spec in tuned_for(profile)]
    unique = [spec for index, spec in enumerate(specs) if spec not in specs[:index]]
    return sorted(unique, key=lambda spec: spec.rows.stop)
