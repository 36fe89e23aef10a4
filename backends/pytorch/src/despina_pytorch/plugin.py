"""Registers the backend, without importing PyTorch."""

from despina.backend.cuda import GPU_FIELDS
from despina.plugins import BackendSpec, hookimpl


@hookimpl
def despina_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            "pytorch",
            "despina_pytorch.model:TorchModel",
            platforms=("pytorch_libtorch", "torch_aoti"),
            # With model.py last, a version that holds nothing else belongs to the Python backend.
            filenames=("model.pt", "model.pt2", "model.py"),
            hosting="despina_pytorch.hosting:hosting",
            fields=("runtime", "model_operations", *GPU_FIELDS),
            settings=(),
        )
    ]
