"""Small models for tests of the server on GPUs, on whichever runtime the machine has, so that any will do."""

import io
import warnings

from support.gpu_requirements import lack
from support.tensorrt_models import DOUBLE, graph

from despina.testing import write_model

_ONNX = {
    "double": DOUBLE,
    "add_up": graph(
        "g (float[N, 3] x, float[N, 3] old) => (float[N, 3] y, float[N, 3] new) { new = Add(x, old) y = Neg(new) }"
    ),
}
_TORCHSCRIPT = {
    "double": "def forward(self, x):\n  return {'y': x + x}\n",
    "add_up": "def forward(self, x, old):\n  return {'y': -(x + old), 'new': x + old}\n",
}


def backend_for(hardware):
    """TensorRT, which the doubles simulate. A real machine that lacks it uses PyTorch, or else ONNX Runtime."""
    if hardware == "doubles":
        return "tensorrt"
    return next((name for name in ("tensorrt", "pytorch", "onnxruntime") if not lack(name)), "tensorrt")


def write_gpu_model(backend, repository, name, config, kind="double"):
    files = {"1/model.pt": _scripted(_TORCHSCRIPT[kind])} if backend == "pytorch" else {"1/model.onnx": _ONNX[kind]}
    write_model(repository, name, f'backend: "{backend}" {config}', files)


def _scripted(source):
    import torch

    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(torch.nn.Module())
        module.define(source)
        torch.jit.save(module, buffer)
    return buffer.getvalue()
