from support.loader import normal, tensors
from support.openvino_models import ir, network, ops, ov, parameter

from despina.testing import Conformance, SampleModel


def sample(model, config, requests):
    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def reference(inputs):
        return {port.any_name: array for port, array in compiled(inputs).items()}

    return SampleModel(ir(model), config, requests, reference)


class TestOpenVino(Conformance):
    backend = "openvino"

    def server(self, repository, *flags):
        # The cases that are not about hosting then import OpenVINO once.
        return super().server(repository, *flags, "--hosting=thread")

    def model(self, folder):
        x, bias = parameter("x", [-1, 3]), parameter("bias", [-1, 2])
        score = ops.add(ops.matmul(x, normal(3, 2), False, False), bias)
        config = "max_batch_size: 8" + tensors("input", "x", dims=[3]) + tensors("input", "bias")
        requests = [{"x": normal(rows, 3), "bias": normal(rows, 2)} for rows in (1, 3, 2)]
        model = network([x, bias], score=score, share=ops.softmax(score, 1))
        return sample(model, config + tensors("output", "score", "share"), requests)

    def multi_output_model(self, folder):
        return self.model(folder)

    def datatype_model(self, folder, datatype, values):
        short = datatype.replace("UINT", "U").replace("INT", "I").replace("FP", "F").lower()
        x = parameter("x", [-1, 4], {"bool": "boolean", "bytes": "string"}.get(short, short))
        kind = {"datatype": datatype.replace("BYTES", "STRING"), "dims": [4]}
        config = "max_batch_size: 2" + tensors("input", "x", **kind) + tensors("output", "y", **kind)
        return SampleModel(
            ir(network([x], y=x)), config, [{"x": values}], lambda inputs: {"y": inputs["x"]}, tolerance=0
        )

    def variable_shape_model(self, folder):
        x = parameter("x", [-1, -1, -1])
        config = "max_batch_size: 4" + tensors("input", "x", dims=[-1, -1]) + tensors("output", "y", dims=[-1, -1])
        requests = [{"x": normal(*shape)} for shape in [(1, 2, 3), (2, 40, 50), (1, 1, 1)]]
        return sample(network([x], y=ops.transpose(x, [0, 2, 1])), config, requests)
