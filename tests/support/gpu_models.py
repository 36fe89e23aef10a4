"""Small models for tests of the server on GPUs, on whichever runtime the machine has, so that any will do."""

from support.gpu_requirements import lack
from support.tensorrt_models import DOUBLE, graph

from despina.testing import write_model

_ONNX = {
    "double": DOUBLE,
    "add_up": graph(
        "g (float[N, 3] x, float[N, 3] old) => (float[N, 3] y, float[N, 3] new) { new = Add(x, old) y = Neg(new) }"
    ),
}


def backend_for(hardware):
    """TensorRT, which the doubles simulate. A real machine that lacks it uses PyTorch, or else ONNX Runtime."""
    if hardware == "doubles":
        return "tensorrt"
    return next((name for name in ("tensorrt", "pytorch", "onnxruntime") if not lack(name)), "tensorrt")


def write_gpu_model(backend, repository, name, config, kind="double"):
    files = _torchscript(kind) if backend == "pytorch" else {"1/model.onnx": _ONNX[kind]}
    write_model(repository, name, f'backend: "{backend}" {config}', files)


def _torchscript(kind):
    import torch
    from support.torch_models import scripted

    class Double(torch.nn.Module):
        def forward(self, x):
            return {"y": x + x}

    class AddUp(torch.nn.Module):
        def forward(self, x, old):
            return {"y": -(x + old), "new": x + old}

    return scripted({"double": Double, "add_up": AddUp}[kind]())
