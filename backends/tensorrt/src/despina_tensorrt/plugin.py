from despina.backend.cuda import GPU_FIELDS
from despina.plugins import BackendSpec, hookimpl


@hookimpl
def despina_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            "tensorrt",
            "despina_tensorrt.model:TensorRTModel",
            platforms=("tensorrt_plan",),
            filenames=("model.plan", "model.onnx"),
            fields=(
                "input.is_shape_tensor",
                "instance_group.profile",
                "instance_group.secondary_devices",
                "optimization.execution_accelerators",
                *GPU_FIELDS,
                "output.is_shape_tensor",
            ),
        )
    ]
