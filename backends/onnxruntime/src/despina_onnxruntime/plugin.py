"""Registers the backend, without importing ONNX Runtime."""

from despina.backend.cuda import GPU_FIELDS
from despina.plugins import BackendSpec, hookimpl


@hookimpl
def despina_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name="onnxruntime",
            target="despina_onnxruntime.model:OnnxModel",
            platforms=("onnxruntime_onnx",),
            filenames=("model.onnx",),
            hosting="despina_onnxruntime.safety:hosting",
            cpu_instances=2,
            fields=("optimization.graph", "optimization.execution_accelerators", "model_operations", *GPU_FIELDS),
        )
    ]
