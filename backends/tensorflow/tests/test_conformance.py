import pytest
from support.loader import normal, tensors
from support.tensorflow_models import frozen, saved_model, spec, tf, traced

from despina.testing import Conformance, SampleModel


class TestSavedModel(Conformance):
    backend = "tensorflow"

    def server(self, repository, *flags):
        # The cases that are not about hosting then import TensorFlow once.
        return super().server(repository, *flags, "--hosting=thread")

    def files(self, function, **inputs):
        return saved_model(traced(function, **inputs))

    def sample(self, function, config, requests, **inputs):
        def reference(arrays):
            return {name: tensor.numpy() for name, tensor in function(**arrays).items()}

        return SampleModel(self.files(function, **inputs), config, requests, reference)

    def model(self, folder):
        def scorer(x, bias):
            score = tf.matmul(x, normal(3, 2)) + bias
            return {"score": score, "best": tf.argmax(score, 1)[:, None]}

        config = "max_batch_size: 8" + tensors("input", "x", dims=[3]) + tensors("input", "bias")
        config += tensors("output", "score") + tensors("output", "best", datatype="INT64", dims=[1])
        requests = [{"x": normal(rows, 3), "bias": normal(rows, 2)} for rows in (3, 1, 2)]
        return self.sample(scorer, config, requests, x=spec(None, 3), bias=spec(None, 2))

    def multi_output_model(self, folder):
        return self.model(folder)

    def datatype_model(self, folder, datatype, values):
        dtype = {"BYTES": "string", "BF16": "bfloat16"}.get(datatype, values.dtype)
        kind = {"datatype": datatype.replace("BYTES", "STRING"), "dims": [4]}
        config = "max_batch_size: 2" + tensors("input", "x", **kind) + tensors("output", "y", **kind)
        files = self.files(lambda x: {"y": x[:, ::-1]}, x=spec(None, 4, dtype=dtype))
        return SampleModel(files, config, [{"x": values}], lambda inputs: {"y": inputs["x"][:, ::-1]}, tolerance=0)

    def variable_shape_model(self, folder):
        config = "max_batch_size: 4" + tensors("input", "x", dims=[-1, -1]) + tensors("output", "y", dims=[-1, -1])
        requests = [{"x": normal(*shape)} for shape in [(1, 2, 3), (2, 40, 50), (1, 1, 1)]]
        return self.sample(lambda x: {"y": tf.transpose(x, [0, 2, 1])}, config, requests, x=spec(None, None, None))


class TestGraphDef(TestSavedModel):
    def files(self, function, **inputs):
        return frozen(function, **inputs)


@pytest.mark.gpu
class TestSavedModelOnGpu(TestSavedModel):
    kind = "KIND_GPU"


@pytest.mark.gpu
class TestGraphDefOnGpu(TestGraphDef):
    kind = "KIND_GPU"
