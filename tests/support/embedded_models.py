"""The models that the in-process interfaces are tested on. Real Triton can serve all but `onnx`."""

import numpy as np
from support import onnx_models
from support.protocol_models import COUNT

from despina.testing import write_model

ON_CPU = "instance_group { count: 1 kind: KIND_CPU }"

DOUBLE = """
import json, os, pathlib, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        orders = json.loads(request.parameters())
        if "hold" in orders:
            pathlib.Path(orders["hold"]).touch()
            while not request.is_cancelled():
                time.sleep(0.005)
            return pb.InferenceResponse(error=pb.TritonError("cancelled as asked", pb.TritonError.CANCELLED))
        if "exit" in orders:
            os._exit(1)
        if "fail" in orders:
            return pb.InferenceResponse(error=pb.TritonError("failed as asked", pb.TritonError.UNSUPPORTED))
        seen = [json.dumps([request.request_id(), request.correlation_id(), request.flags(), orders], sort_keys=True)]
        if (text := pb.get_input_tensor_by_name(request, "text")) is not None:
            seen += [item.upper() for item in text.as_numpy().flat]
        y = pb.get_input_tensor_by_name(request, "x").as_numpy() * 2
        return pb.InferenceResponse([pb.Tensor("y", y), pb.Tensor("seen", np.array(seen, object))])
"""

DOUBLE_TENSORS = """
    backend: "python"
    input { name: "x" data_type: TYPE_FP32 dims: -1 }
    input { name: "text" data_type: TYPE_STRING dims: -1 optional: true }
    output { name: "y" data_type: TYPE_FP32 dims: -1 label_filename: "labels.txt" }
    output { name: "seen" data_type: TYPE_STRING dims: -1 }
"""


def write_double(root, name="double", more=""):
    """`y` is twice `x`, and `seen` tells what else the request had. Its parameters can make it fail, exit or wait."""
    return write_model(root, name, DOUBLE_TENSORS + ON_CPU + more, {"1/model.py": DOUBLE, "labels.txt": "zero\none\n"})


def write_count(root):
    """A decoupled model that counts up to its input."""
    config = """
        backend: "python"
        input { name: "count" data_type: TYPE_INT32 dims: 1 }
        output { name: "number" data_type: TYPE_INT32 dims: 1 }
        model_transaction_policy { decoupled: true }
    """
    return write_model(root, "count", config + ON_CPU, {"1/model.py": COUNT})


def write_onnx(root, name="onnx", datatype="FP32"):
    """It returns its input. The config is whole, as the C API wants by default."""
    tensor = f'{{{{ name: "{{}}" data_type: TYPE_{datatype} dims: 4 }}}}'
    config = f'backend: "onnxruntime" max_batch_size: 8 input {tensor.format("x")} output {tensor.format("y")} '
    files = onnx_models.onnx_file(onnx_models.identity(datatype, [None, 4]))
    return write_model(root, name, config + "dynamic_batching {} " + ON_CPU, files)


def load_arguments(folder):
    """Those of the programs in benchmarks/embedding, for `onnx`."""
    write_onnx(folder / "alone")
    np.repeat(np.arange(400, dtype=np.float32).reshape(100, 1, 4), 2, axis=1).tofile(folder / "samples")
    return [folder / "alone", "none", "onnx", folder / "samples", "4", "64"]
