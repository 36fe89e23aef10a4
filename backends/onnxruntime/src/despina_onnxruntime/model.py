"""One instance of an ONNX model."""

from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import Context, InvalidArgument, Names, RowHints, TensorModel
from despina_onnxruntime import signature
from despina_onnxruntime.binding import BoundRun
from despina_onnxruntime.failures import blames_input, plain
from despina_onnxruntime.rows import Flow, time_limited
from despina_onnxruntime.runtime import CUDA, has_provider
from despina_onnxruntime.safety import objection
from despina_onnxruntime.session import shared_session
from despina_onnxruntime.values import to_feed, to_scores


class OnnxModel(TensorModel):
    @classmethod
    def can_use_gpu(cls) -> bool:
        return has_provider(CUDA)

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        return signature.describe(context, shared_session(context))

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

    def row_hints(self) -> RowHints:
        session, config = self._session, self.context.config
        tensors = [*signature.input_nodes(session), *session.runtime.get_outputs()]
        axes = {node.name: node.shape[0] for node in tensors if node.shape and isinstance(node.shape[0], str)}
        if session.graph is None:
            return RowHints(first_axes=axes, run=self._run_briefly)
        input_types = {entry["name"]: entry["data_type"] for entry in config["input"]}
        flow = Flow(session.graph, input_types, {entry["name"] for entry in config["output"]})
        return RowHints(first_axes=axes, objection=flow.objection, hazard=flow.hazard, run=self._run_briefly)

    def _run_briefly(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        try:
            with time_limited() as self._options:
                return self.run(inputs, outputs)
        finally:
            self._options = self._session.run_options

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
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
