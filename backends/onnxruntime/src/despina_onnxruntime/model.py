"""One instance of an ONNX model."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import ConfigError, Context, InvalidArgument, Names, RowHints, TensorModel
from despina.backend.cuda import GpuPipeline, graph_specs, in_own_process, wants_graphs, warn_of_idle_settings
from despina.backend.cuda import gpu as cuda_device
from despina_onnxruntime import signature
from despina_onnxruntime.binding import BoundRun
from despina_onnxruntime.failures import blames_input, plain
from despina_onnxruntime.graphs import Graph
from despina_onnxruntime.options import run_options
from despina_onnxruntime.rows import Flow, time_limited
from despina_onnxruntime.runtime import CUDA, has_provider
from despina_onnxruntime.safety import objection
from despina_onnxruntime.session import shared_session
from despina_onnxruntime.stream import reads_inputs_on_gpu
from despina_onnxruntime.values import to_feed, to_scores

# A graph would replay the sizes that these gave at its capture.
_SIZED_BY_VALUES = frozenset(("NonZero", "Compress", "Unique", "NonMaxSuppression"))


class OnnxModel(TensorModel):
    pipelines_on_gpu = True

    @classmethod
    def can_use_gpu(cls) -> bool:
        return has_provider(CUDA)

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        config = signature.describe(context, shared_session(context))
        # While the provider captures a graph, no other thread of the process may allocate or wait.
        return in_own_process(config) if wants_graphs(context) else config

    @classmethod
    def describe_names(cls, context: Context) -> Names:
        classes = signature.output_classes(shared_session(context))
        return Names(labels={name: list(map(str, labels)) for name, labels in classes.items()})

    def __init__(self, context: Context) -> None:
        self._session = session = shared_session(context)
        super().__init__(context, unenforced_shapes=signature.declared_shapes(session, session.runtime.get_outputs()))
        self._maps = signature.zip_maps(session)
        self._run = session.runtime.run
        self._options = session.run_options
        takes = set(map(signature.datatype, signature.input_nodes(session)))
        gives = set(map(signature.datatype, session.runtime.get_outputs()))
        gpu = context.device.index if context.device.kind == "GPU" else None
        bound = (gpu is not None or "BF16" in gives) and "BYTES" not in takes and not self._maps
        self._bound = BoundRun(session, gpu) if bound else None
        self._converts = not takes.isdisjoint(("BYTES", "BF16"))
        self.accepts_device_tensors = bound and gpu is not None
        self.runs_on_any_thread = context.shared("safe", lambda: not objection(session.file, context.config))
        self._graphs: list[Graph] = []
        stays_on_gpu = self._bound is not None and self._bound.leaves_all_on_gpu
        self._only_queues = session.stream is not None and stays_on_gpu and reads_inputs_on_gpu(session.runtime)
        if self._only_queues:
            self._options = run_options(context, waits=False)
        if self.accepts_device_tensors:
            self.gpu_pipeline = GpuPipeline(context, self._launch)
            try:
                self._capture(self.gpu_pipeline)
            except BaseException:
                self.close()
                raise
        else:
            warn_of_idle_settings(context)

    def _capture(self, pipeline: GpuPipeline) -> None:
        context, session = self.context, self._session
        if not (specs := graph_specs(context)):
            return
        if not context.isolated:
            context.logger.warning("no CUDA graph is captured: that needs the hosting 'process'")
        elif session.graph is not None and (
            sized := _SIZED_BY_VALUES.intersection(node.operator for node in session.graph.all_nodes())
        ):
            context.logger.warning("no CUDA graph is captured for a model with the operator %s", min(sized))
        elif session.captures:
            with cuda_device(context.device.index).current():
                for number, spec in enumerate(specs, 1):
                    try:
                        self._graphs.append(Graph(context, session, number, spec, pipeline.stream))
                    except Exception as error:
                        # The provider's stream may be left capturing, so the session is of no further use.
                        message = f"a CUDA graph cannot be captured: {plain(error)}; remove 'graphs'"
                        raise ConfigError(message, "optimization.cuda.graphs") from None

    def row_hints(self) -> RowHints:
        session, config = self._session, self.context.config
        tensors = [*signature.input_nodes(session), *session.runtime.get_outputs()]
        axes = {node.name: node.shape[0] for node in tensors if node.shape and isinstance(node.shape[0], str)}
        if session.graph is None:
            return RowHints(first_axes=axes, run=self._run_briefly)
        input_types = {entry["name"]: entry["data_type"] for entry in config["input"]}
        flow = Flow(session.graph, input_types, {entry["name"] for entry in config["output"]})
        return RowHints(
            first_axes=axes, objection=flow.objection, doubt=flow.doubt, hazard=flow.hazard, run=self._run_briefly
        )

    def _run_briefly(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        if self._session.captures:
            return self.run(inputs, outputs)  # Other options would start a capture.
        usual = self._options
        try:
            with time_limited() as self._options:
                return self.run(inputs, outputs)
        finally:
            self._options = usual

    def _launch(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        assert self.gpu_pipeline is not None
        assert self._bound is not None
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        if graph := next((graph for graph in self._graphs if graph.spec.serves(shapes)), None):
            return graph.replay(inputs, outputs)
        own, ours = self._session.stream, self.gpu_pipeline.stream
        if not self._only_queues:
            ours.wait()  # The run does not wait for our stream, and returns when the GPU has finished.
        try:
            with contextlib.nullcontext() if own is None else own.inside(ours):
                return self._bound(inputs, outputs, self._options)
        except Exception as error:
            if blames_input(error):
                raise InvalidArgument(plain(error)) from None
            raise

    def close(self) -> None:
        if self.gpu_pipeline is not None:
            self.gpu_pipeline.close()
            self._graphs.clear()

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        if self.gpu_pipeline is not None:
            return self.gpu_pipeline.run(inputs, outputs)
        try:
            if self._bound is not None:
                return self._bound(inputs, outputs, self._options)
            if self._converts:
                inputs = {name: to_feed(name, tensor) for name, tensor in inputs.items()}
            # Asked for no output, the runtime returns them all.
            results = dict(zip(outputs, self._run(outputs, inputs, self._options), strict=False))
            if self._maps:
                for name in self._maps.keys() & results.keys():
                    results[name] = to_scores(results[name], self._maps[name])
            return results
        except Exception as error:
            if blames_input(error):
                raise InvalidArgument(plain(error)) from None
            raise
